import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard
from tests.helpers import assert_same_bits, failure, named, sharded
from tests.watch import runs

pytestmark = pytest.mark.slow

routes = pytest.mark.parametrize("route", runs.ROUTES)
lags = pytest.mark.parametrize("lag", [0, 2])


def watched(route="jit", **options):
    return runs.watched(route, on_error="rollback", **options)


@routes
@lags
def test_the_run_goes_on_from_before_the_onset_with_the_next_batch(route, lag, events):
    state = runs.train(watched(route, lag=lag), 150, hot=range(100, 112))
    (event,) = named(events, "rolled_back")
    assert (event["to_step"], event["cause"], event["onset"]) == (64, "divergence", 101)
    undone = range(64, event["step"] + lag + 1)
    assert_same_bits(state, runs.train(jax.jit(runs.step), 150, left_out=undone))


@lags
@pytest.mark.parametrize("by", [300.0, np.nan])
@pytest.mark.parametrize("route", ["donating", "ahead of time"])
def test_a_bad_batch_costs_only_its_own_step(route, by, lag, events):
    step = watched(route, lag=lag, spikes="return[1]")
    state = runs.train(step, 150, scaled={100: [3]}, by=by)
    assert named(events, "rolled_back")[0]["to_step"] == 100
    assert_same_bits(state, runs.train(jax.jit(runs.step), 150, left_out=range(100, 101 + lag)))


@pytest.mark.parametrize("spikes", [(), "return[1]"])
def test_weights_that_one_step_ruined_are_not_handed_back(spikes):
    step = watched(spikes=spikes)
    state = runs.train(step, 100)
    state, _ = step({**state, "w": state["w"] * 1e25}, runs.batch(0), runs.CALM)
    assert_same_bits(state, runs.train(jax.jit(runs.step), 64))


@pytest.mark.parametrize("spikes", [(), "return[1]"])
def test_it_raises_when_rollbacks_bring_no_progress(spikes, events):
    error = failure(runs.train, watched(max_skips=3, spikes=spikes), 999, hot=range(100, 999))
    assert len(named(events, "rolled_back")) == 3
    assert error.__notes__ == ["Not rolled back: max_skips=3 rollbacks have brought no progress."]
    assert error.stable[0] <= 100


def test_rollbacks_with_progress_between_them_go_on(events):
    hot = [number for number in range(900) if number % 200 > 185]
    runs.train(watched(max_skips=2), 900, hot=hot)
    assert len(named(events, "rolled_back")) >= 4


def test_a_burst_of_faults_keeps_going_back_to_one_state(events):
    runs.train(watched(spikes="return[1]"), 160, hot=range(140, 148))
    assert [event["to_step"] for event in named(events, "rolled_back")] == [128] * 4


def test_the_first_call_is_taken_back_unless_its_state_is_bad():
    assert runs.train(watched(), 9, scaled={0: [0], 1: [0]}, by=np.nan)["count"] == 7
    state = {**runs.new_state(), "w": jnp.full(4, np.nan)}
    assert "bad too" in failure(runs.train, watched(), 1, state=state).__notes__[0]


def test_a_failure_that_only_sync_finds_is_raised():
    error = failure(runs.train, watched(lag=2), 100, scaled={99: [0]}, by=np.nan)
    assert "after the last call" in error.__notes__[0] and error.stable[0] == 64


@lags
def test_refs_and_shardings_come_back_and_keys_move_on(lag):
    @nanguard.watch(on_error="rollback", lag=lag)
    @jax.jit(donate_argnums=1)
    def step(count, state, factor):
        count[...] += 1
        return {"w": state["w"] * factor + 1, "key": jax.random.fold_in(state["key"], 0)}

    count, key = jax.new_ref(sharded(jnp.zeros(4))), jax.random.key(0)
    state = {"w": sharded(jnp.zeros(8)), "key": jnp.copy(key)}
    for number in range(26 + lag):
        state, key = step(count, state, np.nan if number == 25 else 1.0), jax.random.fold_in(key, 0)
    assert count[...][0] == state["w"][0] == 16
    assert state["w"].sharding.spec == jax.P("data") and state["key"] == key
