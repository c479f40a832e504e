import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard
from nanguard._runs.spikes import Baseline
from tests.helpers import assert_same_bits, failure, mesh, named
from tests.watch import runs

pytestmark = pytest.mark.slow

routes = pytest.mark.parametrize("route", runs.ROUTES)
lags = pytest.mark.parametrize("lag", [0, 2])


def watched(route="jit", **options):
    return runs.watched(route, spikes="return[1]", **options)


@routes
@lags
def test_a_spike_raises_and_its_rows_are_named(route, lag):
    error = failure(runs.train, watched(route, lag=lag), 99, scaled={70: [5, 41]})
    report = error.report
    assert (report.step, report.verdict, report.cause, report.origin) == (
        70,
        "spike",
        "spike",
        None,
    )
    assert "no spike without batch rows 5 and 41" in str(report)
    assert str(report).startswith("Spike in ")
    assert_same_bits(error.inputs[0][0], runs.train(jax.jit(runs.step), 70))


@routes
@lags
def test_skipped_spikes_leave_the_run_as_if_those_batches_never_came(route, lag, events):
    bad = {70: [5], 71: [6], 90: [7]}
    state = runs.train(watched(route, lag=lag, on_error="skip"), 99, scaled=bad)
    expected = runs.train(jax.jit(runs.step), 99, left_out=bad)
    np.testing.assert_allclose(state["w"], expected["w"], rtol=1e-5)
    assert state["count"] == 96
    assert [event["step"] for event in named(events, "skipped")] == [70, 90]
    assert named(events, "repeated")[0]["steps"] == [71]


def test_no_rows_are_named_when_all_have_risen_a_little():
    step, x = (
        nanguard.watch(jax.jit(jnp.mean), spikes="return"),
        np.random.default_rng(0).exponential(size=(64, 1)),
    )
    for _ in range(30):
        step(x)
    assert failure(step, x * 1.6).report.what_ifs == ()


def test_a_donating_pmap_skips_a_spike():
    step = jax.pmap(lambda w, x: (w + 1, jax.lax.pmean(x.sum(), "i")), "i", donate_argnums=0)
    step, w = nanguard.watch(step, spikes="return[1]", on_error="skip"), np.zeros((4, 3))
    for number in range(40):
        w, _ = step(w, np.float32([[1, 1]] * 3 + [[1, 99 if number == 30 else 1]]))
    assert (np.asarray(w) == 39).all()


def test_no_rows_are_named_when_the_weights_are_at_fault():
    report = failure(runs.train, watched(), 99, hot=[70]).report
    assert (report.step, report.what_ifs, report.hint) == (71, (), None)


@lags
@pytest.mark.parametrize("policy", ["skip", "rollback", "warn"])
@pytest.mark.parametrize("every", [1, 3], ids=["all batches", "a third of them"])
def test_a_new_level_is_not_skipped_for_ever(policy, every, lag, events):
    step = jax.jit(lambda count, loss: (count + 1, loss * jnp.ones(())), donate_argnums=0)
    step, count = nanguard.watch(step, spikes="return[1]", on_error=policy, lag=lag), jnp.zeros(2)
    for number in range(300):
        count, _ = step(count, 9.0 if number >= 100 and number % every == 0 else 1.0)
    nanguard.sync()
    assert count[0] >= 300 - 10 * (1 + lag)
    assert [event["kind"] for event in named(events, "warning")] == ["new_level"]


def alarms(values):
    baseline, found = Baseline(), []
    for number, value in enumerate(values):
        if value > min(baseline.limits.highest, default=np.inf):
            found.append(number)
            baseline.add_spike([value], 10)
        elif baseline.add([value], (number, number)):
            found.append("rising")
    return found


T = np.arange(3000)
HEALTHY = {
    "skewed": lambda r: r.lognormal(0, 1, len(T)) + 30 * np.exp(-T / 30),
    "one example at a time": lambda r: r.normal(size=len(T)) ** 2,
    "negative": lambda r: 2000 * np.exp(-T / 300) - 1000 + r.normal(0, 20, len(T)),
    "reaching zero": lambda r: (r.normal(size=len(T)) - T / 1000).clip(0),
    "drifting": lambda r: np.exp(r.normal(0, 0.05, len(T)).cumsum() + r.normal(0, 0.2, len(T))),
    "crossing zero": lambda r: np.maximum(0.6 - T / 100, -1.5) + r.gamma(2, 0.07, len(T)),
    "constant": lambda r: np.zeros(len(T)),
}


@pytest.mark.parametrize("series", HEALTHY.values(), ids=HEALTHY)
def test_healthy_series_raise_no_alarm(series):
    allowed = {"rising"} if series is HEALTHY["drifting"] else set()  # it does rise for a while
    assert set(alarms(series(np.random.default_rng(0)))) <= allowed


def test_a_quiet_loss_that_doubles_is_caught_each_time():
    values = (1 + 3 * np.exp(-T / 200)) * np.random.default_rng(0).normal(1, 0.03, len(T))
    values[doubled := [40, 300, 302, 310, 2000]] *= 2
    assert alarms(values) == doubled


def test_a_jit_keeps_its_settings():
    def step(w, power, x, *, shift):
        return w + 1, (x**power).mean() + shift

    spread, whole = jax.NamedSharding(mesh(), jax.P("data")), jax.NamedSharding(mesh(), jax.P())
    for settings, kwargs, fn in (
        ({}, {"shift": 1.0}, step),
        ({"in_shardings": (whole, spread)}, {}, lambda w, power, x: step(w, power, x, shift=1)),
    ):
        guarded = jax.jit(fn, static_argnums=1, donate_argnames="w", **settings)
        guarded = nanguard.watch(guarded, spikes="return[1]", on_error="skip", lag=1)
        w = jax.device_put(jnp.zeros(2), whole)
        for number in range(40):
            old, (w, _) = w, guarded(w, 2, np.full(4, 9 if number == 35 else 1.0), **kwargs)
        assert old.is_deleted() and w[0] == 39


def test_a_glob_that_matches_no_scalar_is_refused_or_warned_of(monkeypatch, events):
    with pytest.raises(nanguard.NanguardError, match=r"no scalar float.*Nearest: .*return\[1\]"):
        runs.train(nanguard.watch(jax.jit(runs.step), spikes="return[0]['w']"), 1)
    monkeypatch.setenv("NANGUARD_SPIKES", " '*loss*' ")
    runs.train(nanguard.watch(jax.jit(runs.step)), 20)
    assert "return[1]" in named(events, "warning")[0]["message"]


def test_the_switch_takes_spikes_from_the_environment(monkeypatch):
    monkeypatch.setenv("NANGUARD_SPIKES", "return[1]")
    nanguard.enable()
    assert failure(runs.train, jax.jit(runs.step), 99, scaled={70: [5]}).report.verdict == "spike"


def test_a_loss_that_is_a_python_float():
    step = nanguard.watch(lambda x: float(x), spikes="return")
    for _ in range(30):
        step(1.0)
    assert failure(step, 2.0).report.reason.startswith("return is 2. It has been near 1")


def test_inside_another_trace_it_says_that_it_sees_no_spike(events):
    jax.jit(watched())(runs.new_state(), runs.batch(0), 0.1)
    assert "sees no spike" in named(events, "warning")[0]["message"]
