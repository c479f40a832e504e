"""A signal's handler runs once, and soon, and finds the loop's state alive."""

import asyncio
import contextlib
import ctypes
import functools
import inspect
import os
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard
from nanguard import _signals
from nanguard._arrays import screening
from nanguard._diagnosis.origin import search
from nanguard._runners import tape
from tests.helpers import BAD, GOOD, assert_blames_culprit, failure, logarithm, named, sharded


def add(w, x):
    return w + 1 + 0 * logarithm(x).sum()


DONATING = jax.jit(add, donate_argnums=0)
STEPS = {"jit": jax.jit(add), "donating": DONATING, "plain": lambda w, x: DONATING(w, x)}
PLACES = {
    "wait": (screening, "read"),
    "rewind": (tape.Entry, "leaves"),
    "diagnosis": (search.Search, "run"),
}


class Preempted(Exception):
    pass


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        assert signal.signal(number, before) is handler


@pytest.fixture(autouse=True)
def python_handles_sigint(monkeypatch):
    monkeypatch.setattr(_signals, "_DELAY", 0.5)  # so that a busy machine changes nothing
    with handling(signal.SIGINT, signal.default_int_handler):
        yield


def signal_next(patch, owner, name, number=signal.SIGINT):
    """The signal arrives in the next call of that function."""
    real = getattr(owner, name)

    def signalled(*args, **kwargs):
        patch.setattr(owner, name, real)
        signal.raise_signal(number)
        return real(*args, **kwargs)

    patch.setattr(owner, name, signalled)


@pytest.mark.slow
@pytest.mark.parametrize("ending", [None, Preempted, SystemExit, KeyboardInterrupt])
@pytest.mark.parametrize("policy", ["raise", "skip", "rollback"])
@pytest.mark.parametrize(
    ("kind", "place", "lag"),
    [
        *(("donating", place, lag) for place in PLACES for lag in (0, 1)),
        *[("jit", "diagnosis", 0), ("plain", "wait", 0), ("plain", "diagnosis", 0)],
    ],
)
def test_a_handler_finds_the_last_good_state(kind, place, lag, policy, ending, monkeypatch, events):
    step, saved = nanguard.watch(STEPS[kind], on_error=policy, lag=lag), []

    def save(*_):
        saved.append(w.tolist())
        if ending:
            raise ending

    w = step(step(jnp.zeros(2), GOOD), GOOD)
    nanguard.sync()
    endings = (ending or (), nanguard.NumericalInstabilityException)
    with handling(signal.SIGTERM, save), contextlib.suppress(*endings):
        if lag:
            w = step(w, BAD)
        signal_next(monkeypatch, *PLACES[place], signal.SIGTERM)
        for x in [BAD, GOOD, GOOD][lag:]:
            w = step(w, x)
        assert not (ending and saved)
    if place == "rewind" and not saved:
        assert (policy, lag) == ("skip", 0)  # the step hands its state back by itself
    else:
        assert saved in ([[2, 2]], [[3, 3]] if lag and policy == "skip" else None)
        assert np.isfinite(w).all()
    reports = [event for event in events if "origin" in event]
    assert len(reports) == 1 and (ending or reports[0]["origin"])


@pytest.mark.parametrize("kind", ["donating", "plain", "ahead of time"])
def test_real_signals_at_any_time_find_a_state_that_the_bare_loop_would_hold(kind):
    def slow(w, x):
        return w + 1 + 0 * jax.lax.fori_loop(0, 20, lambda _, x: jnp.tanh(x @ x), x).sum()

    w, x, bare = jnp.zeros(2), jnp.ones((200, 200)), jax.jit(slow, donate_argnums=0)
    steps = {"donating": bare, "plain": lambda w, x: bare(w, x)}
    step = nanguard.watch(steps.get(kind) or bare.lower(w, x).compile())
    found = []

    def look(_, frame):
        found.append(frame.f_code.co_name if w.is_deleted() else "alive")

    with handling(signal.SIGUSR1, look):
        for count in range(10):
            threading.Timer(0.01 + count / 999, os.kill, [os.getpid(), signal.SIGUSR1]).start()
            while len(found) == count:
                w = step(w, x)
    # One may come between the return and its assignment; or, as it does bare, in a plain function.
    on_the_way_out = {"release", "_run", "__call__", inspect.currentframe().f_code.co_name}
    assert len(found) == 10 and "alive" in found and "read" not in found
    assert kind == "plain" or set(found) <= {"alive", *on_the_way_out}


def test_a_held_signal_comes_by_itself_if_no_call_follows(monkeypatch):
    step = nanguard.watch(DONATING)
    w = step(jnp.zeros(2), GOOD)
    with pytest.raises(KeyboardInterrupt):
        signal_next(monkeypatch, screening, "read")
        w = step(w, GOOD)
        time.sleep(60)
    assert w.tolist() == [2, 2]


def test_a_signal_does_not_wait_for_a_long_step_which_is_checked_later(monkeypatch):
    step = nanguard.watch(DONATING)
    w = step(jnp.zeros(2), GOOD)
    with pytest.raises(KeyboardInterrupt), monkeypatch.context() as patch:
        patch.setattr(screening, "is_ready", lambda screen: False)
        patch.setattr(_signals, "_PATIENCE", 0.01)
        signal_next(patch, screening, "read")
        w = step(w, BAD)
        time.sleep(60)
    assert np.isnan(w).all()  # as the bare step leaves it
    assert failure(nanguard.sync).inputs[0][0].tolist() == [1, 1]


def test_a_signal_does_not_wait_for_a_trace_or_a_plain_function():
    def signalling(w, x):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("it was held back")

    for fn in (jax.jit(signalling, donate_argnums=0), lambda w, x: signalling(DONATING(w, x), x)):
        with pytest.raises(KeyboardInterrupt):
            nanguard.watch(fn)(jnp.zeros(2), GOOD)


def _forgets_its_arguments(number, frame):
    del number, frame
    raise Preempted


def _takes_itself_off(_, number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise Preempted


@pytest.mark.parametrize(
    "handler", [_forgets_its_arguments, functools.partial(_takes_itself_off, 0)]
)
@pytest.mark.parametrize("where", ["step=", "audit", "the log"])
def test_a_handlers_exception_is_never_taken_for_nanguards_own(
    handler, where, monkeypatch, as_released
):
    def preempt(*args):
        signal.raise_signal(signal.SIGTERM)

    before = signal.signal(signal.SIGTERM, handler)
    monkeypatch.setattr("nanguard._events.delivery.send", preempt if where == "the log" else print)
    with pytest.raises(Preempted):
        if where == "audit":
            nanguard.audit(preempt, GOOD)
        nanguard.watch(STEPS["jit"], step=preempt if where == "step=" else None)(GOOD, GOOD)
    signal.signal(signal.SIGTERM, before)


def test_an_interrupted_diagnosis_is_logged_and_stops_a_run_that_only_warns(monkeypatch, events):
    signal_next(monkeypatch, search.Search, "run")
    with pytest.raises(KeyboardInterrupt):
        nanguard.watch(STEPS["jit"], on_error="warn")(jnp.zeros(2), BAD)
    assert "interrupted" in named(events, "failure")[0]["reason"]


def test_a_loop_that_catches_the_exception_stops_too(monkeypatch):
    step = nanguard.watch(DONATING)
    signal_next(monkeypatch, search.Search, "run")
    (w, _), _ = failure(step, jnp.zeros(2), BAD).inputs
    with pytest.raises(KeyboardInterrupt):
        step(w, GOOD)
    assert step(w, GOOD).tolist() == [1, 1]


@pytest.mark.parametrize("lag", [0, 2])
def test_when_the_exception_leaves_the_loops_own_arrays_hold_the_last_good_state(lag):
    @nanguard.watch(lag=lag)
    @jax.jit(donate_argnums=0)
    def step(state, x):
        return {"w": add(state["w"], x), "key": jax.random.fold_in(state["key"], 0)}

    state = {"w": sharded(jnp.zeros(4)), "key": jax.random.key(0)}
    for _ in range(2):  # the second time it goes on from those
        with pytest.raises(nanguard.NumericalInstabilityException) as caught:
            for x in (GOOD, BAD, GOOD, GOOD):
                assert state["w"].addressable_shards
                state = step(state, x)
        assert_blames_culprit(caught.value.report)
    assert state["w"].tolist() == caught.value.inputs[0][0]["w"].tolist() == [2] * 4
    assert state["key"] == functools.reduce(jax.random.fold_in, [0, 0], jax.random.key(0))


def test_a_signal_that_c_code_has_taken_over_stays_its_own():
    with handling(signal.SIGUSR2, print):
        set_in_c = ctypes.PYFUNCTYPE(*[ctypes.c_void_p] * 3)(("PyOS_setsig", ctypes.pythonapi))
        set_in_c(signal.SIGUSR2.value, signal.SIG_IGN.value)
        nanguard.watch(DONATING)(jnp.zeros(2), GOOD)
        assert _signals._c_handler(signal.SIGUSR2) == signal.SIG_IGN


def test_asyncio_hears_of_a_signal_once(monkeypatch):
    async def train():
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, heard.append, 1)
        step = nanguard.watch(DONATING)
        signal_next(monkeypatch, screening, "read", signal.SIGUSR1)
        step(step(jnp.zeros(2), GOOD), GOOD)
        await asyncio.sleep(0.1)

    heard = []
    asyncio.run(train())
    assert heard == [1]
