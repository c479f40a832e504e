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
    assert count[...][0] == state["w"][0] == 25
    assert state["w"].sharding.spec == jax.P("data") and state["key"] == key


def gaussian(log_std, x):
    """Its loss falls from 1, through 0, to about -4."""
    loss, grad = jax.value_and_grad(lambda s: jnp.mean((x * jnp.exp(-s)) ** 2 / 2 + s))(log_std)
    return log_std - 0.02 * grad, loss


def test_a_loss_that_falls_below_zero_has_not_run_away(events):
    step, log_std = nanguard.watch(jax.jit(gaussian), on_error="rollback"), jnp.ones(2)
    for number in range(801):
        log_std, _ = step(
            log_std, runs.batch(number, [0] * (number == 800), np.nan)["x"][:, :2] / 99
        )
    (event,) = named(events, "rolled_back")
    assert (event["to_step"], event["history"]["return[1]"]["growing_since"]) == (800, None)


@routes
@pytest.mark.parametrize("since", [2, 30])
def test_a_nan_batch_after_a_change_of_data_costs_one_step(route, since, events):
    step, state = watched(route), runs.new_state()
    for number in range(121):
        batch = runs.batch(number, [0] * (number == 120), np.nan)
        batch["y"] *= -30 if number >= 120 - since else 1
        state, _ = step(state, batch, runs.CALM)
    assert [event["to_step"] for event in named(events, "rolled_back")] == [120]


def test_a_snapshot_that_had_diverged_already_is_passed_over(events):
    runs.train(watched(), 150, hot=range(125, 137))
    assert [event["to_step"] for event in named(events, "rolled_back")] == [64]


def test_a_snapshot_whose_loss_rose_with_its_data_is_not_passed_over(events):
    step, state = watched(), runs.new_state()
    for number in range(150):
        batch = runs.batch(number)
        batch["y"] *= 1.2 ** min(max(number - 100, 0), 32)
        state, _ = step(state, batch, runs.HOT if 132 <= number < 142 else 0.3)
    assert [event["to_step"] for event in named(events, "rolled_back")] == [128]


def test_a_step_that_cannot_be_tried_goes_back_at_its_third_failure_in_a_row(events):
    def step(state, batch, rate):
        state, loss = jax.jit(runs.step)(state, batch, rate)
        return state, float(loss)

    step = nanguard.watch(
        step, on_error="rollback", spikes="return[1]", state={"state": "return[0]"}
    )
    runs.train(step, 120, scaled={80: [0]}, by=np.nan, hot=[100])
    assert [event["to_step"] for event in named(events, "rolled_back")] == [80, 101, 102, 64]
    assert [event["kind"] for event in named(events, "warning")] == ["untested"]
