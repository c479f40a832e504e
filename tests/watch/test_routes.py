"""Each option, on each route that a function can take to the guard, means the same."""

import functools
import logging
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard
from tests.helpers import BAD, GOOD, assert_blames_culprit, failure, logarithm, named
from tests.test_checks import real_exception


def without_jit(fn):
    return jax.disable_jit()(fn)


def once(fn):
    """As the body of a scan of length one."""
    return jax.jit(lambda w, x: jax.lax.scan(lambda w, x: (fn(w, x), None), w, x[None])[0])


def through_jit(fn):
    return functools.wraps(fn)(lambda w, x, jitted=jax.jit(fn): jitted(w, x))  # noqa: B008


ROUTES = {
    "watch(jit)": lambda watch, f: watch(jax.jit(f)),
    "watch(plain)": lambda watch, f: watch(f),
    "watch(plain(jit))": lambda watch, f: watch(through_jit(f)),
    "disable_jit": lambda watch, f: without_jit(watch(jax.jit(f))),
    "jit(watch)": lambda watch, f: jax.jit(watch(f)),
    "scan(watch(jit))": lambda watch, f: once(watch(jax.jit(f))),
}
STATE = np.float32([5, 6])


@pytest.fixture(params=ROUTES)
def guarded(request):
    """Gives a function of `(w, x)` that has finished, and been looked at, when it returns."""

    def build(fn, **options):
        step = ROUTES[request.param](nanguard.watch(**options), fn)

        def call(x):
            result = jax.block_until_ready(step(jnp.asarray(STATE), jnp.asarray(x)))
            nanguard.sync()
            return result

        return call

    return build


def update(w, x):
    return w + logarithm(x).sum()


def laundered(w, x):
    return w + jnp.argmax(logarithm(x))


def checked(w, x):
    return w + jnp.argmax(nanguard.check_finite(logarithm(x), "logits"))


def checked_under_grad(w, x):
    return jax.grad(lambda w: checked(w, x).sum())(w)


def asserted(w, x):
    nanguard.check(x > 0, "positive", x=x)
    return w + 1


def masked(w, x):
    return jnp.where(x[2] > 0, w, -jnp.inf)


# The options, the function, and what the failure's report and exception must show.
RAISING = {
    "default": ({}, update, lambda e: e.inputs[0][1][2] == -3),
    "name": ({"name": "mine"}, update, lambda e: e.report.function == "mine"),
    "step": ({"step": lambda w, x: w[0].astype(int)}, update, lambda e: e.report.step == 5),
    "fixed step": ({"step": lambda w, x: 7}, update, lambda e: e.report.step == 7),
    "lag": ({"lag": 2}, update, lambda e: e.inputs[0][1][2] == -3),
    "keep_inputs": ({"keep_inputs": True}, update, lambda e: e.inputs[0][1][2] == -3),
    "debug": ({"on_error": "debug"}, update, lambda e: e.report.arrays[0].path == "return"),
    "history": ({"history": 4}, update, lambda e: e.report.history["return"]["steps"] == [0, 1]),
    "at=ops": ({"at": "ops"}, laundered, lambda e: e.report.context == "at='ops'"),
    "at=op": ({"at": "op:log"}, laundered, lambda e: e.report.arrays[0].first_bad == (2,)),
    "check": ({"name": "mine"}, checked, lambda e: e.report.context == "logits"),
    "check under grad": ({}, checked_under_grad, lambda e: e.report.context == "logits"),
    "check and at": ({"at": "inputs"}, checked, lambda e: e.report.context == "logits"),
    "allow_inf": ({"allow_inf": True}, update, lambda e: e.report.arrays[0].nan == 2),
    "max_skips": ({"on_error": "skip", "max_skips": 0}, update, lambda e: e.__notes__),
}


@pytest.mark.parametrize(("options", "fn", "holds"), RAISING.values(), ids=RAISING)
def test_a_failure_is_raised_and_logged_once(guarded, options, fn, holds, events):
    step = guarded(fn, **options)
    assert np.isfinite(step(GOOD)).all()
    error = real_exception(step, BAD)
    assert_blames_culprit(error.report)
    assert holds(error)
    assert [event["function"] for event in named(events, "failure")] == [error.report.function]
    assert (len(named(events, "started")), named(events, "warning")) == (1, [])


@pytest.mark.parametrize(
    ("options", "fn"),
    [({}, update), ({"at": "ops"}, laundered), ({}, checked), ({}, checked_under_grad)],
    ids=["result", "boundary", "check", "check under grad"],
)
@pytest.mark.parametrize("policy", ["warn", "skip", "function"])
def test_the_run_goes_on(guarded, options, fn, policy, events):
    reports = []
    result = guarded(fn, on_error=reports.append if policy == "function" else policy, **options)(
        BAD
    )
    (event,) = named(events, "skipped" if policy == "skip" else "failure")
    assert_blames_culprit(nanguard.Report.from_dict(event))
    assert len(reports) == (policy == "function")
    assert np.array_equal(result, STATE) == (policy == "skip")


def test_an_assertion_follows_the_policy(guarded):
    reports = []
    guarded(asserted, on_error=reports.append)(BAD)
    assert [(r.verdict, r.context, r.reason) for r in reports] == [
        ("assertion", "positive", "x = [ 1.  2. -3.  4.]")
    ]


@pytest.mark.parametrize(
    "options", [{"allow_inf": True}, {"allow_inf": "return"}, {"ignore": "return"}], ids=str
)
def test_what_is_allowed_passes(guarded, options):
    assert np.isinf(guarded(masked, **options)(BAD)).all()


def test_a_mask_that_is_allowed_passes_inner_boundaries(guarded):
    step = guarded(lambda w, x: w + jnp.exp(x * 2).sum(), at="ops", allow_inf="x")
    assert np.isfinite(step(GOOD * -np.inf)).all()


def test_inputs_are_a_boundary(guarded):
    error = real_exception(guarded(lambda w, x: w, at="inputs"), GOOD * np.nan)
    assert error.report.origin.input == "x"


def test_bundle_logger_and_timeout(guarded, tmp_path, caplog):
    options = {"bundle_dir": tmp_path, "logger": logging.getLogger("mine"), "diagnose_timeout": 0}
    report = real_exception(guarded(update, **options), BAD).report
    assert "diagnose_timeout" in report.reason
    assert nanguard.load_bundle(*tmp_path.iterdir()).report == report
    assert [record.name for record in caplog.records if "jax" not in record.name] == ["mine"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ignore": "nothing"}, "matches no checked leaf"),
        ({"at": "op:exp"}, "matches nothing"),
        ({"on_error": "skip", "state": {"v": "return"}}, "does not exist"),
    ],
)
def test_an_option_that_does_not_fit_is_refused(guarded, options, message):
    with pytest.raises(nanguard.NanguardError, match=message):
        guarded(update, **options)(GOOD)


def test_a_broken_step_function_costs_only_the_step(guarded):
    step = guarded(update, step=lambda w, x: x.step)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert np.isfinite(step(GOOD)).all()
        assert real_exception(step, BAD).report.step is None


@pytest.mark.parametrize("fn", [laundered, checked])
@pytest.mark.parametrize("options", [{}, {"at": "ops"}, {"at": "inputs"}, {"history": 2}], ids=str)
def test_a_healthy_call_runs_the_users_python_once(guarded, fn, options):
    runs = []
    result = guarded(lambda w, x: runs.append(1) or fn(w, x), **options)(GOOD)
    assert (runs, result.tolist()) == ([1], [8, 9])


@pytest.mark.parametrize(
    ("options", "fn", "outer", "kind"),
    [
        ({"on_error": "warn"}, through_jit(lambda w, x: checked(w, x)), jax.jit, "check_raises"),
        ({"on_error": "warn", "via": "checkify"}, update, jax.jit, "needs_callback"),
        ({"history": 2}, update, jax.vmap, "no_history"),
    ],
)
def test_what_a_trace_cannot_honour_is_said_once(options, fn, outer, kind, events):
    step = outer(nanguard.watch(fn, **options))
    for size in (2, 3):
        jax.block_until_ready(step(GOOD[:size], GOOD[:size]))
    nanguard.sync()
    assert [event["kind"] for event in named(events, "warning")] == [kind]


def test_a_counter_on_the_host_is_not_mistaken_for_the_step():
    counter = [0]
    step = jax.jit(nanguard.watch(logarithm, step=lambda x: counter[0]))
    step(GOOD)
    counter[0] = 1
    assert real_exception(step, BAD).report.step is None


def test_a_failed_check_stops_a_plain_function_where_it_is():
    saved = []

    def step(x):
        try:
            nanguard.check_finite(np.float32("nan"))
        except nanguard.NumericalInstabilityException:
            saved.append("caught")
        saved.append(nanguard.check_finite(jnp.log(x), "weights"))

    watched = nanguard.watch(step)
    watched(GOOD)
    assert failure(watched, BAD).report.context == "weights"
    assert not any(np.isnan(x).any() for x in saved if not isinstance(x, str))


def test_a_check_of_a_known_value_under_grad_follows_the_policy():
    reports = []
    step = nanguard.watch(checked, on_error=reports.append)
    assert jax.grad(lambda w: step(w, BAD).sum())(STATE).tolist() == [1, 1]
    assert_blames_culprit(*reports)
