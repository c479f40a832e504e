"""Reading late: the variable, the advice to use it, and threads."""

import threading
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest

import nanguard
from nanguard._arrays import screening
from nanguard._watch import settling, waiting
from tests.helpers import BAD, GOOD, failure, logarithm, named

LEAST_LOSS = waiting._LEAST_LOSS  # before a fixture raises it


def test_the_variable_makes_the_switch_read_late(monkeypatch):
    monkeypatch.setenv("NANGUARD_LAG", ' "2" ')
    with nanguard.enable():
        step = jax.jit(lambda x: logarithm(x))
        step(GOOD), step(BAD), step(GOOD)
        assert failure(step, GOOD).report.step == 1
    failure(nanguard.watch(jax.jit(logarithm), lag=0), BAD)


@pytest.mark.parametrize(
    ("device", "host", "options", "share"),
    [
        (0.02, 0.02, {}, "50%"),
        (0.02, 0.08, {}, "20%"),
        (0.1, 0.005, {}, None),
        (0.005, 0.1, {}, None),
        (0.02, 0.02, {"lag": 1}, None),
    ],
)
def test_a_costly_wait_is_told_once(device, host, options, share, events, monkeypatch):
    monkeypatch.setattr(waiting, "_LEAST_LOSS", LEAST_LOSS)
    now, passes = [1e9], screening.Poller.read

    def wait(*args):
        now[0] += device
        return passes(*args)

    for module in (settling, waiting):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(waiting, "_clock", waiting._ThreadClock())
    monkeypatch.setattr(screening.Poller, "read", wait)
    step = nanguard.watch(jax.jit(logarithm), **options)
    for _ in range(200):
        now[0] += host
        step(GOOD)
    said = [event["message"] for event in named(events, "warning")]
    assert [share in text and "lag=1" in text for text in said] == [True] * bool(share)


@pytest.mark.parametrize("lag", [0, 2])
def test_a_failure_goes_to_the_thread_whose_step_it_was(lag):
    step = jax.jit(lambda w, x: w + 1 + 0 * logarithm(x).sum(), donate_argnums=0)
    step, in_step = nanguard.watch(step, lag=lag), threading.Barrier(3, timeout=60)

    def train(start):
        w = jnp.full(2, start)
        try:
            for number in range(5):
                in_step.wait()
                w = step(w, BAD if (start, number) == (100, 4) else GOOD)
            nanguard.sync()
        except nanguard.NumericalInstabilityException as error:
            return "failed", error.inputs[0][0][0]
        return "done", w[0]

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(train, [0.0, 100.0, 200.0]))
    assert results == [("done", 5), ("failed", 104), ("done", 205)]


def test_sync_reads_what_a_thread_has_left():
    step = nanguard.watch(jax.jit(logarithm), lag=1)
    for x in (BAD, GOOD):
        (thread := threading.Thread(target=step, args=[x])).start()
        thread.join()
    assert failure(nanguard.sync).report.step == 0


@pytest.mark.parametrize("lag", [1, 3])
@pytest.mark.parametrize("guilty", [0, 1])
def test_of_two_steps_on_one_state_only_the_first_to_fail_raises(lag, guilty):
    @jax.jit
    def update(ref, x):
        ref[...] += 1 + 0 * logarithm(x).sum()

    steps = [nanguard.watch(update, lag=lag, name=str(i)) for i in (0, 1)]
    ref = jax.new_ref(jnp.zeros(()))

    def train():
        for number in range(6):
            steps[number % 2](ref, BAD if number == 2 + guilty else GOOD)
        nanguard.sync()

    assert failure(train).report.function == str(guilty)
    nanguard.sync()
    assert ref[...] == 2 + guilty
