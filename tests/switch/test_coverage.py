"""What the switch guards besides the user's own jits, and what it says of the rest."""

import importlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard
from nanguard._switch import patching
from tests.helpers import BAD, GOOD, assert_blames_culprit, failure, logarithm, named, run

LIBRARY = """
import collections
from functools import partial
import jax.numpy as jnp
from jax import grad, jit, lax

StepInfo = collections.namedtuple("StepInfo", "energy")

@jit
def helper(x):
    return jnp.log(x)

@partial(jit, static_argnums=0)
def apply(fn, x):
    return fn(x)

def train(x):
    return jit(lambda w: w - grad(lambda w: jnp.sqrt(w).sum())(w))(x)

def repeat(fn, x):
    return lax.scan(lambda x, _: (fn(x), None), x, length=1)[0]

def own_loop(x):
    return repeat(jnp.log, x)

def start(fn, x):
    return grad(fn)(x)

def try_starts(fn, points):
    return next(x for x in points if jnp.isfinite(grad(fn)(x)).all())

def own_slope(x):
    return grad(lambda x: jnp.sqrt(x).sum())(x)

@partial(jit, donate_argnums=0)
def scaled(x):
    return x * 2

@partial(jit, static_argnums=0)
def record(fn, x, buffer, i):
    return fn(x), buffer.at[i].set(x)

def ask(mean, best):
    return mean + 1, best

def potentials(weights):
    return jnp.log(weights) + 1

def propose(x, offset):
    energy = jnp.log(x + offset).sum()
    return jnp.where(jnp.isnan(energy), x, x + 1), StepInfo(energy)
"""


@pytest.fixture(params=["before", "after"])
def library(request, tmp_path, monkeypatch):
    """An installed package, imported before or after the switch is thrown."""
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "trainer.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(patching, "unguarded", set())
    monkeypatch.setattr("nanguard._watch.guard.started", set())
    if request.param == "before":
        importlib.import_module("trainer")
    nanguard.enable()
    yield importlib.import_module("trainer")
    del sys.modules["trainer"]


def test_a_librarys_jit_or_scan_is_guarded_if_it_runs_the_users_code_or_trains(library):
    assert_blames_culprit(failure(library.apply, logarithm, BAD).report)
    assert_blames_culprit(failure(library.repeat, logarithm, BAD).report)
    assert failure(library.train, 0 * GOOD).report.cause == "singular_derivative"


def test_a_librarys_own_helper_is_let_be_and_listed_with_a_setting_that_works(library, monkeypatch):
    assert np.isnan(library.helper(BAD)).any()
    assert np.isnan(library.own_loop(BAD)).any()
    said = patching.what_ran_unguarded()
    assert "gradient: helper." in said
    monkeypatch.setenv("NANGUARD_ONLY", said.partition("NANGUARD_ONLY=")[2].removesuffix("."))
    nanguard.enable()
    assert failure(library.helper, BAD).report.origin.primitive == "log"


def library_nans(events):
    return [event for event in named(events, "warning") if event["kind"] == "library_nan"]


@pytest.mark.parametrize("name", ["helper", "own_loop", "own_slope"])
def test_a_nan_that_a_librarys_own_function_makes_gets_one_warning(library, name, events):
    call = getattr(library, name)
    call(GOOD), call(GOOD * np.nan)
    assert not library_nans(events)
    for _ in range(20):
        assert np.isnan(call(BAD)).any()
    (warning,) = library_nans(events)
    assert nanguard.Report.from_dict(warning).cause == "outside_domain"
    assert not named(events, "failure") + named(events, "started")


def test_a_librarys_inf_gets_no_warning(library, events):
    assert np.isinf(library.helper(0 * GOOD)).all()
    assert not named(events, "warning")


@pytest.mark.parametrize("way", [lambda x: x, np.asarray, "scaled"], ids=["same", "copy", "chain"])
@pytest.mark.parametrize("donated", [(), (0,)], ids=["kept", "donated"])
def test_a_bad_argument_is_led_back_to_the_library_that_made_it(library, way, donated):
    library.helper(-GOOD)  # an earlier one takes the warning
    made = library.helper(jnp.asarray(BAD))  # culprit
    given = (getattr(library, way) if way == "scaled" else way)(made)
    report = failure(jax.jit(lambda x: x + 1, donate_argnums=donated), given).report
    assert (report.cause, report.origin.values) == ("outside_domain", (-3.0,)), str(report)
    assert "x came from an earlier call of" in report.hint
    assert_blames_culprit(report)
    assert report.origin.inside.function == "helper"


def test_another_nan_is_not_said_to_be_the_librarys(library):
    made = library.helper(-1.0)
    report = failure(jax.jit(lambda x: x + 1), made * 0).report
    assert (report.cause, report.origin.input) == ("bad_input", "x")
    assert "may descend from the NaN that helper returned" in report.hint


def test_a_data_loader_is_not_named_for_a_librarys_state(library):
    step, nan = jax.jit(lambda x: jax.tree.leaves(x)[0].sum()), jnp.asarray(GOOD * np.nan)
    assert "perhaps the data loader" in failure(step, nan).report.hint
    assert "loader" not in failure(step, library.StepInfo(nan)).report.hint


def root(x):
    return jnp.sqrt(x).sum()  # culprit


def test_a_librarys_grad_of_the_users_code_is_guarded_unless_it_tests_the_result(library, events):
    assert_blames_culprit(failure(library.start, root, 0 * GOOD).report)
    assert library.try_starts(root, [BAD, GOOD]) is GOOD
    assert len(library_nans(events)) == 1


def test_a_nan_that_a_library_is_given_and_only_hands_back_is_no_failure(library, events):
    library.record(logarithm, 1.0, GOOD * np.nan, 0)
    assert [event["leaves"] for event in named(events, "warning")] == [["return[1]"]]
    assert_blames_culprit(failure(library.record, logarithm, -1.0, GOOD * np.nan, 1).report)


def test_that_also_holds_if_the_user_has_jitted_the_librarys_function(library):
    assert np.isnan(jax.jit(library.ask)(GOOD, GOOD * np.nan)[1]).all()


def test_an_output_may_be_padded_with_inf_under_other_options():
    nanguard.enable()
    padded = jax.jit(lambda x, n: jnp.pad(x, (0, n), constant_values=jnp.inf), static_argnums=1)
    padded(GOOD, 0)
    assert padded(GOOD, 1)[-1] == np.inf


def test_a_library_may_take_the_log_of_a_weight_that_is_zero(library):
    solve = jax.jit(library.potentials)
    solve(GOOD)
    assert solve(GOOD - 1)[0] == -np.inf
    assert failure(solve, BAD).report.cause == "outside_domain"


def test_a_run_that_was_stopped_is_not_said_to_have_been_unguarded(library):
    failure(library.repeat, logarithm, BAD)
    assert "nothing was guarded" not in patching.what_ran_unguarded()


def test_a_loss_of_inf_is_not_meant_and_does_not_hide_an_overflow():
    reports = []
    nanguard.enable(on_error=reports.append)
    loss = jax.jit(lambda x, n: (jnp.where(jnp.arange(4) < n, x, jnp.inf) ** 2).mean())
    loss(GOOD, 2), loss(GOOD, 4), loss(GOOD * 1e30, 4)
    assert [report.cause for report in reports] == ["bad_constant", "overflow"]
    assert "ALLOW_INF" not in reports[0].hint


def test_a_rejected_proposal_is_no_failure_and_a_bad_state_is(library, events):
    step = jax.jit(library.propose)
    step(GOOD, 0.0)
    np.testing.assert_array_equal(step(GOOD, -9.0)[0], GOOD)
    assert [event["leaves"] for event in named(events, "warning")] == [["return[1]"]]
    assert failure(step, GOOD * np.nan, 0.0).report.arrays[0].path == "return[0]"


EAGER = {
    "scan": lambda x: jax.lax.scan(lambda c, _: (logarithm(c), None), x, length=1)[0],
    "fori_loop": lambda x: jax.lax.fori_loop(0, 1, lambda _, c: logarithm(c), x),
    "while_loop": lambda x: jax.lax.while_loop(lambda c: c[0] == 1, logarithm, x),
    "cond": lambda x: jax.lax.cond(True, logarithm, jnp.negative, x),
    "switch": lambda x: jax.lax.switch(1, [jnp.negative, logarithm], x),
    "switch, by keyword": lambda x: jax.lax.switch(index=0, branches=[logarithm], operand=x),
    "jvp": lambda x: jax.jvp(logarithm, (x,), (x,))[0],
    "map": lambda x: jax.lax.map(logarithm, x),
    "vmap": lambda x: jax.vmap(logarithm)(x),
    "value_and_grad": lambda x: jax.value_and_grad(lambda x: logarithm(x).sum())(x)[0],
}


@pytest.mark.parametrize("call", EAGER.values(), ids=EAGER)
def test_a_transformation_with_no_jit_is_guarded_and_its_calls_are_counted(call, events):
    bare = call(GOOD)
    nanguard.enable()
    np.testing.assert_array_equal(call(GOOD), bare)
    report = failure(call, BAD).report
    assert_blames_culprit(report)
    assert report.step == len(named(events, "started")) == 1


@pytest.mark.parametrize("is_jitted", [True, False])
def test_an_inf_is_meant_only_if_the_branch_that_ran_passed_it_on(is_jitted):
    nanguard.enable()
    wrap = jax.jit if is_jitted else lambda f: f
    passes = wrap(lambda x: jax.lax.cond(False, lambda x: x * 2, lambda x: x, x))
    computes = wrap(lambda x: jax.lax.cond(True, lambda x: x * 2, lambda x: x, x))
    assert passes(jnp.float32(np.inf)) == np.inf
    assert failure(computes, jnp.float32(np.inf)).report.cause == "bad_input"


@pytest.mark.parametrize(
    "call",
    [
        lambda f: jax.lax.cond(False, jnp.negative, f, GOOD),
        lambda f: jax.lax.switch(1, [jnp.negative, f], GOOD),
        lambda f: jax.lax.map(f, GOOD),
        lambda f: jax.vmap(f)(GOOD),
    ],
)
def test_an_inf_that_is_meant_in_one_lambda_is_not_allowed_in_another(call):
    nanguard.enable()
    assert (call(lambda x: jnp.full_like(x, -np.inf)) == -np.inf).all()
    assert failure(call, lambda x: jnp.exp(100 * x)).report.cause == "overflow"


def test_a_cond_is_named_after_both_branches():
    nanguard.enable()
    report = failure(lambda: jax.lax.cond(False, jnp.negative, logarithm, BAD)).report
    assert report.function == "cond(negative or logarithm)"


@pytest.mark.parametrize(
    "call",
    [
        lambda update: jax.lax.fori_loop(0, 1, lambda *_: update(), None),
        lambda update: jax.lax.cond(True, update, lambda: None),
        lambda update: nanguard.watch(update)(),
    ],
)
def test_a_captured_ref_that_cannot_be_checked_is_named_once(call, events):
    nanguard.enable()
    ref = jax.new_ref(GOOD)

    def update():
        ref[...] = jnp.sqrt(ref[...])

    call(update)
    (warning,) = named(events, "warning")
    assert (warning["kind"], "capture a Ref" in warning["message"]) == ("unchecked", True)


def test_a_ref_that_is_an_operand_is_checked(events):
    nanguard.enable()

    def update(ref):
        ref[...] = jnp.log(ref[...])

    report = failure(lambda: jax.lax.cond(True, update, lambda _: None, jax.new_ref(BAD))).report
    assert "what a Ref held" in report.reason
    assert not named(events, "warning")


def test_an_eager_gradient_is_never_replaced_with_the_weights():
    nanguard.enable(on_error="skip")
    failure(jax.grad(lambda x: jnp.sqrt(x).sum()), BAD)


def test_a_leaf_that_was_finite_may_not_turn_into_a_written_inf():
    nanguard.enable()
    step = jax.jit(lambda x: jnp.where(x > 0, x, jnp.inf))
    step(GOOD)
    assert "NANGUARD_ALLOW_INF" in failure(step, BAD).report.hint


@pytest.mark.slow
def test_tests_in_an_installed_package_count_as_the_users(tmp_path):
    (site := tmp_path / "site-packages").mkdir()
    (site / "their_test.py").write_text(
        "import jax\ndef test():\n    jax.jit(lambda x: x / x)(0.0)\n"
    )
    done = run(
        "-m", "pytest", "--nanguard", "--pyargs", "their_test", cwd=tmp_path, PYTHONPATH=site
    )
    assert "div, at their_test.py:3" in done.stdout
    done = run("-m", "pytest", "--nanguard", "-k", "none", site, cwd=tmp_path)
    assert "nothing was guarded" in done.stdout


def test_a_library_that_pip_put_in_a_folder_of_any_name_is_no_code_of_the_users(
    tmp_path, monkeypatch
):
    (tmp_path / "elsewhere.py").write_text(LIBRARY)
    (info := tmp_path / "elsewhere-1.dist-info").mkdir()
    (info / "RECORD").write_text("elsewhere.py,,\n")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    monkeypatch.setattr(patching, "unguarded", set())
    nanguard.enable()
    assert np.isnan(importlib.import_module("elsewhere").helper(-1.0))
    assert patching.unguarded == {"helper"}
