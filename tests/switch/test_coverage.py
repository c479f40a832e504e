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
