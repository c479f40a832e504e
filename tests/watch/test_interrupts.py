"""Ctrl-C stops the run, and leaves the caller a state that it can save."""

import _thread
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard
from nanguard._arrays import screening
from nanguard._diagnosis import search
from tests.helpers import BAD, GOOD, failure, logarithm, named


def add(w, x):
    return w + 1 + 0 * logarithm(x).sum()


DONATING = jax.jit(add, donate_argnums=0)
STEPS = {"jit": jax.jit(add), "donating": DONATING, "plain": lambda w, x: DONATING(w, x)}


@pytest.fixture(autouse=True)
def python_handles_sigint():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def interrupt_next(patch, owner, name):
    """Ctrl-C arrives in the next call of that function."""
    real = getattr(owner, name)

    def interrupted(*args, **kwargs):
        patch.setattr(owner, name, real)
        signal.raise_signal(signal.SIGINT)

    patch.setattr(owner, name, interrupted)


@pytest.mark.parametrize(
    "where", [(screening, "read"), (search.Search, "run")], ids=["wait", "diagnosis"]
)
@pytest.mark.parametrize("then", ["next step", "sleep"])
@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("kind", STEPS)
def test_the_state_survives_a_skipped_step(kind, lag, then, where, monkeypatch):
    step = nanguard.watch(STEPS[kind], on_error="skip", lag=lag)
    w, done = step(jnp.zeros(2), GOOD), 1
    with pytest.raises(KeyboardInterrupt):
        interrupt_next(monkeypatch, *where)
        for x in (BAD, GOOD, GOOD, GOOD):
            w = step(w, x)
            done += x is GOOD
            time.sleep(0.1 if then == "sleep" else 0)
    assert w.tolist() == [done, done] < [3, 3]


def test_a_call_whose_wait_was_interrupted_is_still_checked(monkeypatch):
    step = nanguard.watch(DONATING)
    w = step(jnp.zeros(2), GOOD)
    with pytest.raises(KeyboardInterrupt):
        interrupt_next(monkeypatch, screening, "read")
        w = step(w, BAD)
        time.sleep(5)
    assert np.isnan(w).all()  # as the bare step leaves it
    assert failure(nanguard.sync).inputs[0][0].tolist() == [1, 1]


def test_an_interrupted_diagnosis_is_logged_and_stops_a_run_that_only_warns(monkeypatch, events):
    interrupt_next(monkeypatch, search.Search, "run")
    with pytest.raises(KeyboardInterrupt):
        nanguard.watch(STEPS["jit"], on_error="warn")(jnp.zeros(2), BAD)
    assert "interrupted" in named(events, "failure")[0]["reason"]


def test_a_loop_that_catches_the_exception_stops_too(monkeypatch):
    step = nanguard.watch(DONATING)
    interrupt_next(monkeypatch, search.Search, "run")
    (w, _), _ = failure(step, jnp.zeros(2), BAD).inputs
    with pytest.raises(KeyboardInterrupt):
        step(w, GOOD)
    assert step(w, GOOD).tolist() == [1, 1]


def test_an_interrupt_during_the_dispatch():
    step = nanguard.watch(DONATING)
    w = step(jnp.zeros(2), GOOD)
    (runner,) = step._guard._runners.values()

    def dispatch(*args, compiled=runner.compiled):
        outputs = compiled(*args)
        # The signal is sent as this frame is dropped, so that it is raised only in the caller.
        _ = type("Signal", (), {"__del__": _thread.interrupt_main})()
        return outputs

    runner.compiled = dispatch
    with pytest.raises(KeyboardInterrupt):
        w = step(w, GOOD)
        time.sleep(5)
    assert w.tolist() == [2, 2]
