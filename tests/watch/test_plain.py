"""A function that is not jitted keeps all its effects, and diagnosis takes none of them back."""

import collections
import dataclasses
import functools
import random
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard
from tests.helpers import (
    BAD,
    GOOD,
    assert_blames_culprit,
    assert_same_bits,
    failure,
    logarithm,
    named,
)


@dataclasses.dataclass
class Metrics:
    loss: object


class Trainer:
    def __init__(self):
        self.weights, self.losses, self.recent = jnp.ones(2), [], collections.deque(maxlen=2)

    def step(self, state, batches):
        loss = logarithm(next(batches)).sum()
        self.weights = self.weights - loss
        self.losses.append({"loss": loss})
        self.recent.append(loss)
        state["w"] = state["w"] * loss
        state["seen"] += np.float64(0.1)
        return state, Metrics(loss), "text"


@pytest.mark.parametrize("at", [(), "inputs", "ops"])
def test_every_effect_of_a_healthy_call_is_the_bare_ones(at):
    def train(wrap):
        trainer, state = Trainer(), {"w": jnp.ones(2), "seen": np.zeros(2)}
        step, batches, seen = wrap(trainer.step), iter([GOOD, GOOD * 2, GOOD * 3]), state["seen"]
        for _ in range(3):
            returned, metrics, text = step(state, batches)
        assert text == "text"
        return (
            state,
            seen,
            returned,
            metrics.loss,
            trainer.weights,
            trainer.losses,
            [*trainer.recent],
        )

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same_bits(train(nanguard.watch(at=at)), train(lambda f: f))


def test_at_refuses_a_function_that_needs_real_values_and_leaves_no_tracer():
    seen = []

    def step(x):
        seen.append(x * 2)
        return float(x.sum())

    with pytest.raises(nanguard.NanguardError, match="at= needs to trace"):
        nanguard.watch(step, at="ops")(jnp.ones(2))
    assert seen == []
    assert nanguard.watch(step, at="inputs")(jnp.ones(2)) == 2


def test_diagnosis_takes_out_its_tracers_and_nothing_else():
    log, counts = [], {"other thread": 0}

    def other_thread():
        counts["other thread"] += 1
        log.append("line")

    def step(x):
        log.append(loss := logarithm(x))
        (thread := threading.Thread(target=other_thread)).start()
        thread.join()
        return loss

    assert_blames_culprit(failure(nanguard.watch(step), BAD).report)
    assert counts == {"other thread": 2}
    assert [isinstance(x, str) for x in log] == [False, True, True]


CONSUMERS = {
    "jit": jax.jit(lambda state: logarithm(state["w"]), donate_argnums=0),
    "pmap": jax.pmap(lambda state: logarithm(state["w"]), donate_argnums=0),
    "plain": lambda state: CONSUMERS["jit"](state),
    "in place": lambda state: state.update(w=logarithm(state["w"])),
    "ref": jax.jit(lambda state: state["ref"].set(logarithm(state["w"]))),
}


@pytest.mark.parametrize("fn", CONSUMERS.values(), ids=CONSUMERS)
def test_diagnose_leaves_the_arguments_as_they_were(fn):
    state = {"w": jax.pmap(lambda x: x)(BAD), "ref": jax.new_ref(jnp.asarray(GOOD))}
    if fn not in (CONSUMERS["ref"], CONSUMERS["in place"]):
        state["ref"] = jnp.asarray(GOOD)
    elif fn is CONSUMERS["ref"]:
        state["w"] = jnp.asarray(BAD)
    assert_blames_culprit(nanguard.diagnose(fn, state))
    assert_same_bits([state["w"], state["ref"][...]], [BAD, GOOD])


def test_diagnose_leaves_other_failures_waiting():
    late = nanguard.watch(jax.jit(logarithm), lag=1, name="late")
    late(BAD)
    assert nanguard.diagnose(lambda x: late(x), GOOD) is None
    assert failure(nanguard.sync).report.function == "late"

    mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    check = jax.shard_map(
        nanguard.check_finite, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")
    )
    jax.block_until_ready(jax.jit(check)(GOOD * np.nan))
    jax.effects_barrier()
    assert nanguard.diagnose(jax.jit(logarithm), GOOD) is None
    assert nanguard.diagnose(logarithm, GOOD) is None
    failure(nanguard.sync)


def test_a_sync_under_diagnose_leaves_other_failures_waiting():
    nanguard.watch(jax.jit(logarithm), lag=1, name="late")(BAD)
    assert nanguard.diagnose(lambda x: nanguard.sync() or x, GOOD) is None
    assert failure(nanguard.sync).report.function == "late"


def test_diagnose_leaves_an_inner_watch_its_policy():
    inner = nanguard.watch(lambda w, x: w + logarithm(x), on_error="skip", state={"w": "return"})
    step = jax.jit(lambda w, x: inner(w, x))
    assert nanguard.diagnose(step, GOOD, GOOD) is None
    assert_same_bits(step(GOOD, BAD), GOOD)


def test_a_step_that_fetches_its_own_batch_is_not_replayed():
    batches, reports = iter([GOOD, BAD, GOOD * 2]), []
    step = nanguard.watch(lambda: logarithm(next(batches)), on_error=reports.append)
    assert_same_bits([step() for _ in range(3)][-1], logarithm(GOOD * 2))
    assert reports[0].origin is None
    assert "iterator" in reports[0].reason


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_step_that_draws_on_the_host_is_not_replayed_with_other_numbers(make):
    generator = make(0)
    report = failure(nanguard.watch(lambda x: logarithm(x * generator.random())), BAD).report
    assert (report.origin, "random numbers" in report.reason) == (None, True)
    report = failure(nanguard.watch(lambda x: generator and logarithm(x)), BAD).report
    assert_blames_culprit(report)


def test_a_float64_that_numpy_may_have_scaled_is_not_blamed():
    step = nanguard.watch(lambda grams: logarithm(jnp.asarray(grams / 2e38) - 6))
    report = failure(step, np.array([1e39, 2e39])).report
    assert report.origin is None
    assert "grams holds numbers that are too large" in report.reason
    assert_blames_culprit(failure(step, np.array([1e38, 2e38])).report)


@pytest.mark.parametrize("fn", [lambda x: Metrics(x + 1), lambda x: (y for y in x)])
def test_a_result_that_cannot_be_looked_into_is_named_once(fn, events):
    step = nanguard.watch(fn)
    step(jnp.ones(2)), step(jnp.ones(2))
    warned = [(event["kind"], event["leaves"]) for event in named(events, "warning")]
    assert warned == [("unchecked", ["return"])]


def test_at_refuses_a_function_that_stores_arrays_out_of_reach():
    table = functools.cache(lambda n: jnp.arange(n) * 1.0)
    with pytest.raises(nanguard.NanguardError, match="cannot reach them"):
        nanguard.watch(lambda x: x * table(4), at="ops")(GOOD)
