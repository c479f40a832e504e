"""Baselines, snapshots, histories and counts belong to a run, and follow its state."""

import gc
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nanguard
from nanguard._runs import snapshots
from tests.helpers import assert_same_bits, failure, named
from tests.watch import runs

pytestmark = pytest.mark.slow

BARE = jax.jit(runs.step)
_shrink = jax.jit(lambda state: state | {"w": 0.9999 * state["w"]})
BETWEEN = {
    "nothing": lambda state: state,
    "another jit": _shrink,
    "another donating jit": jax.jit(_shrink, donate_argnums=0),
    "the host": lambda state: jax.tree.map(np.array, state),
    "an edit": lambda state: state | {"w": state["w"] * 0.9999},
}
between = pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
lags = pytest.mark.parametrize("lag", [0, 1])


def rolling_back(route="donating", **options):
    options = {"on_error": "rollback", "spikes": "return[1]", "diagnose_timeout": 0} | options
    return runs.watched(route, **options)


def mirrored(number, sign, **faults):
    """For `sign=-1` the best weights have the other sign, and the loss is far higher."""
    batch = runs.batch(number, **faults)
    return batch | {"y": batch["y"] * (1 if sign > 0 else -10)}


def copied(state):
    return jax.tree.map(jnp.copy, state)


def rollbacks(events):
    return [(event["step"], event["to_step"]) for event in named(events, "rolled_back")]


@between
@lags
def test_twins_are_each_rolled_back_to_their_own_weights(between, lag, events):
    step, states = rolling_back(lag=lag), {1: runs.new_state(), -1: runs.new_state()}
    for number in range(120):
        for sign in states:
            rate = runs.HOT if (number, sign) == (100, -1) else runs.CALM
            states[sign] = between(step(states[sign], mirrored(number, sign), rate)[0])
    nanguard.sync()
    ((failed, back_to),) = rollbacks(events)
    assert failed == 203 and back_to % 2 == 1 and back_to > 100
    assert states[1]["count"] == 120 > states[-1]["count"]
    np.testing.assert_allclose(states[-1]["w"], -10 * runs.TRUE_WEIGHTS, atol=0.5)


@between
@pytest.mark.parametrize("is_pretrained", [False, True])
def test_the_next_fold_starts_afresh(between, is_pretrained, events):
    step = rolling_back("jit", max_skips=3)
    start = runs.train(BARE, 25 * is_pretrained)
    for fold in range(3):
        state = start
        for number in range(70):
            rate = runs.HOT if (fold, number) == (2, 40) else runs.CALM
            state = between(step(state, runs.batch(number), rate)[0])
        assert len(step.history["return[1]"]["values"]) == 70
    assert rollbacks(events) == [(140 + 41, 140 + 32)]


def test_a_cell_that_is_run_again_from_the_middle_gets_no_snapshot_of_the_first_time(events):
    step = rolling_back("jit", spikes=())
    middle = runs.train(step, 40)
    runs.train(step, 100, state=middle)
    runs.train(step, 14, state=middle, hot=range(1, 14))
    assert [back_to for _, back_to in rollbacks(events)] == [140]


def test_two_branches_from_one_state_are_two_runs(events):
    step = rolling_back("jit", spikes=())
    states = dict.fromkeys((1, -1), runs.train(step, 70))
    for number in range(40):
        for sign in states:
            rate = runs.HOT if sign == -1 and 20 <= number < 31 else runs.CALM
            states[sign], _ = step(states[sign], mirrored(number, sign), rate)
    ((_, back_to),) = rollbacks(events)
    assert back_to < 70 or back_to % 2 == 1  # from before they parted, or one of its own calls


def test_a_head_that_the_loop_has_replaced_is_not_taken_back():
    def update(state, x, rate):
        loss, grads = jax.value_and_grad(lambda s: jnp.mean((x @ s[0] @ s[1] - x[:, 0]) ** 2))(
            state
        )
        return jax.tree.map(lambda w, g: w - rate * g, state, grads), loss

    step, state = nanguard.watch(jax.jit(update), on_error="rollback"), [jnp.eye(4), jnp.ones(4)]
    for number in range(80):
        state, _ = step(state, runs.batch(number)["x"], 0.01)
    state[1] = jnp.full(4, 100.0)
    state, _ = step(state, runs.batch(0)["x"] * 1e17, 0.0)
    assert state[1].tolist() == [100] * 4


def test_a_ref_that_is_refilled_holds_a_new_run(events):
    @nanguard.watch(on_error="rollback", spikes="return")
    @jax.jit
    def step(ref, batch, rate):
        new, loss = runs.step({"w": ref[...], "bias": 5.0, "count": 0}, batch, rate)
        ref[...] = new["w"]
        return loss

    ref = jax.new_ref(jnp.zeros(4))
    for sign in (1, -1):
        ref[...] = jnp.zeros(4)
        for number in range(80):
            step(ref, mirrored(number, sign), runs.HOT if (number, sign) == (70, -1) else runs.CALM)
    assert rollbacks(events) == [(151, 144)]


def test_a_state_that_cannot_be_followed_gets_no_snapshot():
    step = rolling_back("jit", spikes=())

    def train(state):
        for number in range(130):
            state, _ = step(state, mirrored(number, 1), runs.HOT if number > 99 else runs.CALM)
            state = state | {"w": jnp.roll(state["w"], 1) * 0.6}

    assert "may be another model's" in failure(train, runs.new_state()).__notes__[0]


def test_gradients_are_no_state_so_their_calls_are_one_run():
    grad = nanguard.watch(jax.jit(jax.value_and_grad(runs.loss_of)), spikes="return[0]")

    def train(weights):
        for number in range(200):
            _, grads = grad(weights, runs.batch(number))
            rate = runs.HOT if number == 150 else runs.CALM
            weights = jax.tree.map(lambda w, g: w - rate * g, weights, grads)  # noqa: B023

    report = failure(train, {"w": jnp.zeros(4), "bias": jnp.zeros(())}).report
    assert (report.step, len(report.history["return[0]"]["values"])) == (151, 152)


@lags
@pytest.mark.parametrize("has_state", [True, False])
def test_a_run_may_take_a_new_thread_for_each_step(has_state, lag, events):
    bare = BARE if has_state else jax.jit(lambda *args: (None, runs.step(*args)[1]))
    step = nanguard.watch(bare, spikes="return[1]", on_error="warn", lag=lag * has_state)
    states = [runs.train(BARE, 99)]

    def advance(number):
        states.append(
            step(states[-1], runs.batch(number, [3] * (number == 60)), 0.0)[0] or states[0]
        )

    for number in range(62):
        (thread := threading.Thread(target=advance, args=[number])).start()
        thread.join()
    assert [event["step"] for event in named(events, "failure")] == [60]


@pytest.mark.parametrize("route", ["jit", "donating", "plain"])
@pytest.mark.parametrize(("by", "rate", "back_to"), [(np.nan, runs.CALM, 101), (1, runs.HOT, 64)])
def test_batches_may_change_their_shape(route, by, rate, back_to, events):
    step, state = rolling_back(route), runs.new_state()
    for number in range(104):
        batch = runs.batch(number, [0] * (number == 101), by)
        batch = jax.tree.map(lambda x: x[: 64 - number % 2 * 16], batch)  # noqa: B023
        state, _ = step(state, batch, rate if number == 100 else runs.CALM)
    assert rollbacks(events) == [(101, back_to)]


def either(state, batch, trains):
    new, loss = runs.step(state, batch, runs.CALM)
    if trains is None:
        return state | {"bias": state["bias"] + 1e-6}, loss
    return jax.tree.map(lambda new, old: jnp.where(trains, new, old), new, state), loss


EVALUATIONS = {
    "left as it was": lambda step, state: step(state, runs.batch(0), False)[0],
    "dropped": lambda step, state: step(state, runs.batch(0), True) and state,
    "of a copy": lambda step, state: step(copied(state), runs.batch(0), True) and state,
    "counted": lambda step, state: step(state, runs.batch(0), None)[0],
}


@lags
@pytest.mark.parametrize("policy", ["skip", "rollback"])
@pytest.mark.parametrize("evaluate", EVALUATIONS.values(), ids=EVALUATIONS)
@pytest.mark.parametrize("between", [BETWEEN["nothing"], _shrink], ids=["", "another jit"])
def test_evaluations_do_not_reset_max_skips(between, evaluate, policy, lag):
    step = nanguard.watch(
        jax.jit(either), on_error=policy, lag=lag, max_skips=4, diagnose_timeout=0
    )

    def train(state):
        for number in range(40):
            state, _ = step(state, runs.batch(number, [0] * (number > 9), np.nan), True)
            state = between(state)
            if number % 3 == 0 and not (lag and policy == "rollback" and number > 9):
                state = evaluate(step, state)

    assert "max_skips=4" in failure(train, runs.new_state()).__notes__[0]


@between
def test_a_healthy_twin_does_not_reset_max_skips_and_a_healthy_step_does(between):
    step = nanguard.watch(BARE, on_error="skip", max_skips=3, diagnose_timeout=0)

    def train(is_bad):
        states = {1: runs.new_state(), -1: runs.new_state()}
        for number in range(40):
            for sign in states:
                batch = mirrored(
                    number, sign, scaled=[0] * (sign < 0 and is_bad(number)), by=np.nan
                )
                states[sign] = between(step(states[sign], batch, runs.CALM)[0])

    train(lambda number: number % 4)
    assert "max_skips=3" in failure(train, lambda number: number > 9).__notes__[0]


def test_an_accepted_new_level_does_not_reset_max_skips(events):
    def train(step, state):
        for number in range(400):
            batch = runs.batch(number, range(0, 64, 2) if number >= 200 else (), 2.0)
            state, _ = step(state, batch, runs.CALM if number < 200 else runs.HOT)

    assert "max_skips=10" in failure(train, rolling_back(), runs.new_state()).__notes__[0]
    assert [event["kind"] for event in named(events, "warning")] == ["new_level"]
    assert len(rollbacks(events)) <= 21


@pytest.mark.parametrize("length", [1, 3, 40])
def test_memory_is_bounded_however_many_runs_come_and_go(length):
    step, finished = rolling_back("jit"), []
    runs.train(step, 3)
    for start in range(400 // length):
        finished.append(
            runs.train(step, length, state=runs.new_state() | {"w": jnp.full(4, 9.0 * start)})
        )
    gc.collect()
    assert sum(type(x) is snapshots.Snapshot for x in gc.get_objects()) <= 16
    assert len(step._guard.runs._tracker._lineages) <= 128


@pytest.mark.parametrize("route", runs.ROUTES)
@pytest.mark.parametrize("path", ["state['count']", "count"])
@pytest.mark.parametrize("first_bad", [0, 5])
def test_a_resumed_run_reports_the_step_in_its_state(route, path, first_bad):
    state = runs.new_state() | {"count": jnp.int32(4000)}
    step = runs.watched(route, step=path, lag=1)
    error = failure(runs.train, step, 9, state=state, scaled={first_bad: [0]}, by=np.nan)
    assert error.report.step == error.report.history["return[1]"]["steps"][-1] == 4000 + first_bad
    assert_same_bits(error.inputs[0][0]["count"], jnp.int32(4000 + first_bad))


def test_a_step_path_that_names_no_single_number_is_refused_or_warned_of(monkeypatch, events):
    with pytest.raises(nanguard.NanguardError, match=r"step='state.count'.*Nearest: state\['count"):
        runs.train(nanguard.watch(BARE, step="state.count"), 1)
    monkeypatch.setenv("NANGUARD_STEP", ' "state" ')
    error = failure(runs.train, nanguard.watch(BARE), 9, scaled={3: [0]}, by=np.nan)
    assert error.report.step == 3
    assert "step='state' matches no single" in named(events, "warning")[0]["message"]


def test_a_step_path_holds_inside_another_trace(events):
    step = nanguard.watch(runs.step, step="count", on_error="warn")
    state = runs.new_state() | {"count": jnp.int32(7)}
    jax.block_until_ready(jax.jit(step)(state, runs.batch(0, [0], np.nan), runs.CALM))
    nanguard.sync()
    assert named(events, "failure")[0]["step"] == 7


def test_models_that_are_much_alike_get_none_of_each_others_weights():
    def update(w, factor):
        return (w + 2) * factor, (w**4).mean()

    step = nanguard.watch(jax.jit(update), on_error="rollback", state={"w": "return[0]"})
    for start in range(9000, 20000, 2000):
        w = jnp.full(5, float(start))
        for factor in (1.0, 1.0, 2.0**40, 1.0):
            w, _ = step(w, factor)
        assert start <= w[0] < start + 9


def test_a_loop_that_moves_its_state_further_than_its_step_does_is_one_run(events):
    step, state = rolling_back("jit"), runs.train(BARE, 99)
    for number in range(110):
        state, _ = step(state, runs.batch(number), runs.HOT * 9 if number == 100 else 1e-6)
        state = state | {"w": state["w"] * 0.9999}
    assert [(failed, back_to > 60) for failed, back_to in rollbacks(events)] == [(101, True)]


@pytest.mark.parametrize("edited", [[1], range(1, 40)], ids=["one leaf", "a target network"])
def test_leaves_that_the_loop_always_replaces_do_not_cost_the_snapshots(edited, events):
    def update(state, batch, rate):
        new, loss = runs.step(state[0], batch, rate)
        return [new, *state[1:]], loss

    step = nanguard.watch(jax.jit(update), on_error="rollback", spikes="return[1]")
    state = [runs.new_state(), *jnp.ones((39, 2))]
    for number in range(102):
        state, _ = step(state, runs.batch(number), runs.HOT if number == 100 else runs.CALM)
        state = [x * 0.5 if i in edited else x for i, x in enumerate(state)]
    assert rollbacks(events) == [(101, 64)]


def test_results_that_the_loop_drops_are_not_kept_alive():
    step = nanguard.watch(jax.jit(lambda w: (w + 1, w.mean())), spikes="return[1]")
    w = step(step(step(jnp.zeros(100_003))[0])[0])[0]
    for _ in range(40):
        step(w)
    assert sum(x.size == 100_003 for x in jax.live_arrays()) <= 2


def test_a_run_that_comes_back_after_a_long_pause_can_pass_through_another_jit():
    step = rolling_back("jit")
    state = runs.train(step, 9)
    runs.train(step, 100)
    runs.train(step, 3, state=_shrink(runs.train(step, 9, state=state)))
    assert len(step.history["return[1]"]["values"]) == 21


@pytest.mark.parametrize("take", [copied, dict], ids=["copied", "shared"])
@pytest.mark.parametrize("turns", [1, 10])
def test_a_model_that_takes_anothers_weights_gets_neither_its_snapshots_nor_its_run(
    take, turns, events
):
    step = rolling_back("jit")
    donor = runs.train(step, 100)
    states = {"taker": take(donor) | {"count": jnp.array(1000)}, "donor": donor}
    for start in range(100, 120, turns):
        for name in states:
            for number in range(start, start + turns):
                batch = runs.batch(number, [0] * ((name, number) == ("donor", 110)))
                rate = runs.HOT if (name, number) == ("taker", 103) else runs.CALM
                states[name], _ = step(states[name], batch, rate)
    assert states["taker"]["count"] >= 1000 and states["donor"]["count"] == 119
    assert len(step.history["return[1]"]["values"]) >= 120
    assert runs.loss_of(states["taker"], runs.batch(0)) < 0.1


def test_a_checkpoint_is_known_by_its_step_however_near_its_weights_are():
    step, checkpoint = rolling_back("jit"), runs.train(BARE, 300)
    runs.train(step, 200, state=copied(checkpoint))
    state = runs.train(step, 5, state=copied(checkpoint), hot=[3])
    assert state["count"] == 300
    checkpoint = jax.device_get(runs.train(step, 100, state=state))
    runs.train(step, 200, state=copied(checkpoint))
    assert runs.train(step, 5, state=copied(checkpoint), hot=[3])["count"] == 400


def test_a_head_that_began_at_zero_is_not_taken_back_once_it_has_been_replaced():
    def update(state, x, scale):
        return [state[0] * 1.001, (1 - state[1] / 2) * scale], x.sum() * state[1].max()

    step, state = nanguard.watch(jax.jit(update), on_error="rollback"), [jnp.eye(4), jnp.zeros(4)]
    for _ in range(70):
        state, _ = step(state, jnp.ones(2), 1.0)
    state, _ = step([state[0], jnp.full(4, 1000.0)], jnp.ones(2), 1e37)
    assert state[1].tolist() == [1000] * 4


@lags
@pytest.mark.parametrize("every", [1, 10])
def test_evaluating_a_copy_does_not_cost_the_run_its_past(every, lag, events):
    step, state = rolling_back(lag=lag), runs.new_state()
    for number in range(110):
        state, _ = step(state, runs.batch(number), runs.HOT if number == 101 else runs.CALM)
        for _ in range(3 * (number % every == 0 and number <= 100)):
            step(copied(state), runs.batch(0), 0.0)
    nanguard.sync()
    assert len(rollbacks(events)) == 1 and state["count"] == 64 + 7 - lag
    assert len(step.history["return[1]"]["values"]) > 100


def _only_the_loss(state, batch, rate):
    new, loss = runs.step(state, batch, runs.CALM)
    return (None if rate is None else new), loss


@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize(
    ("take", "rate"), [(dict, 1.0), (copied, 1.0), (dict, None)], ids=["", "copy", "no state"]
)
def test_a_late_rollback_is_not_lost_with_the_result_of_an_evaluation(take, rate, every, events):
    step = nanguard.watch(jax.jit(_only_the_loss), on_error="rollback", lag=1, diagnose_timeout=0)
    state = runs.new_state()
    for number in range(40):
        state, _ = step(state, runs.batch(number, [0] * (number == 30), np.nan), 1.0)
        for _ in range(2 * (number % every == 0)):
            step(take(state), runs.batch(0), rate)
    nanguard.sync()
    assert_same_bits(state, runs.train(BARE, 40, left_out=(30, 31)))


ADAM = optax.scale_by_adam()


def with_adam(state, batch, rate):
    loss, grads = jax.value_and_grad(runs.loss_of)(state[0], batch)
    updates, moments = ADAM.update(grads, state[1])
    return (jax.tree.map(lambda w, u: w - rate * u, state[0], updates), moments), loss


def adam_state():
    weights = {"w": runs.TRUE_WEIGHTS + jnp.ones(4), "bias": jnp.full((), 4.0, float)}
    return weights, ADAM.init(weights)


def test_two_steps_that_take_turns_on_one_adam_state_are_one_run():
    other, state = jax.jit(with_adam), adam_state()
    step = nanguard.watch(other, spikes="return[1]")
    for number in range(400):
        state, _ = step(state, runs.batch(number), 0.03)
        state, _ = other(state, runs.batch(1000 + number), 0.03)
    assert len(step.history["return[1]"]["values"]) > 200


def test_limits_that_a_run_has_taken_over_outlast_its_rollbacks(events):
    step = nanguard.watch(
        jax.jit(with_adam), spikes="return[1]", on_error="rollback", diagnose_timeout=0
    )
    state = adam_state()
    for number in range(310):
        state, _ = step(state, runs.batch(number), 10.0 if number in (300, 302) else 0.01)
        state = (state[0], ADAM.init(state[0])) if number == 299 else state
    assert rollbacks(events) == [(301, 300), (303, 300)]


def test_a_burst_is_rolled_back_though_another_step_then_moves_the_moments_far(events):
    def update(state, rate):
        return {"w": state["w"] + rate, "moment": state["moment"] * 1.001}, (state["w"] ** 2).sum()

    other = jax.jit(lambda s: {"w": s["w"] * 0.9999, "moment": s["moment"] * s["w"]})
    step = nanguard.watch(jax.jit(update), spikes="return[1]", on_error="rollback")
    state = {"w": jnp.ones(4), "moment": jnp.ones(4)}
    for number in range(80):
        state = other(step(state, 9.0 if number == 70 else 1e-4)[0])
    assert rollbacks(events) == [(71, 64)]


@lags
def test_a_state_that_the_loop_keeps_resetting_keeps_its_limits_and_is_warned_of(lag, events):
    def accumulate(total, batch):
        return total + batch["x"], jnp.mean(batch["x"] ** 2)

    step = nanguard.watch(jax.jit(accumulate), spikes="return[1]", lag=lag, diagnose_timeout=0)

    def train():
        for number in range(110):
            total = jnp.zeros((64, 4)) if number % 4 == 0 else total  # noqa: F821
            total, _ = step(total, runs.batch(number, [0] * (number == 102)))

    assert failure(train).report.step == 102
    assert [x["kind"] for x in named(events, "warning") if x["kind"] != "waiting"] == ["restarts"]


def with_a_rate(state, batch, scale):
    new, loss = runs.step(state, batch, state["rate"] * scale)
    return state | new, loss


def _averaged(state, average):
    return copied(state) | {"w": jnp.copy(average)}


@pytest.mark.parametrize(
    "evaluated",
    [lambda s, _: copied(s), lambda s, _: copied(s) | {"rate": s["rate"] * 0}, _averaged],
    ids=["a copy", "an edited copy", "an average"],
)
@pytest.mark.parametrize(
    ("when", "batches"), [([64], 1), ([80], 12), ([100], 1), ([100], 8), (range(120), 1)], ids=str
)
@lags
def test_an_evaluation_that_the_loop_drops_changes_no_rollback(evaluated, when, batches, lag):
    def train(when):
        jitted = jax.jit(with_a_rate, donate_argnums=0)
        step = nanguard.watch(
            jitted, on_error="rollback", spikes="return[1]", lag=lag, diagnose_timeout=0
        )
        state, average = runs.new_state() | {"rate": jnp.full((), 0.05, "float32")}, jnp.zeros(4)
        for number in range(110):
            state, _ = step(state, runs.batch(number), 800.0 if number == 100 else 1.0)
            average = (average + state["w"]) / 2 if number < 100 else average
            for own in range(batches * (number in when)):
                step(evaluated(state, average), runs.batch(1000 + own), 0.0)
        nanguard.sync()
        return state

    state = train(when)
    assert state["rate"] == np.float32(0.05) and 71 <= state["count"] <= 72
    assert runs.loss_of(state, runs.batch(0)) < 0.02


def test_a_rollback_in_an_evaluation_of_the_state_itself_reaches_the_loop(events):
    step = rolling_back("jit")
    state = runs.train(step, 101, hot=[100])
    step(state, runs.batch(0), 0.0)
    assert step(state, runs.batch(1), runs.CALM)[0]["count"] == 64 and len(rollbacks(events)) == 1


def test_a_short_trial_before_the_real_run_does_not_widen_its_limits(events):
    step = rolling_back("jit")
    runs.train(step, 20)
    runs.train(step, 200, state=runs.new_state(), scaled={190: [0]}, by=4.0)
    assert rollbacks(events) == [(210, 210)]


def test_weights_that_the_loop_clips_after_a_burst_are_still_rolled_back(events):
    step, state = rolling_back("jit"), runs.new_state()
    for number in range(104):
        state, _ = step(state, runs.batch(number), 4000.0 if number == 100 else runs.CALM)
        state = state | {"w": state["w"].clip(-20, 20)}
    assert rollbacks(events) == [(101, 64)]


@pytest.mark.parametrize("dtype", [bool, "int8", "float32"])
def test_a_rollback_does_not_undo_an_edit_of_a_mask(dtype):
    def masked(state, batch, rate):
        return state | runs.step(state, batch, rate)[0], runs.loss_of(state, batch)

    step = nanguard.watch(jax.jit(masked), on_error="rollback", spikes="return[1]")
    state = runs.train(step, 80, state=runs.new_state() | {"mask": jnp.ones(4, dtype)})
    state["mask"] = state["mask"].at[0].set(False)
    state = runs.train(step, 22, state=state, hot=[20])
    assert state["mask"].tolist() == [0, 1, 1, 1] and state["count"] < 100


def test_large_states_that_are_followed_by_two_leaves_keep_their_histories_apart():
    step = nanguard.watch(jax.jit(lambda state: ([x + 1 for x in state], state[9][0])))
    states = [[jnp.full(2, start) for _ in range(20)] for start in (0.0, 1000.0)]
    for which, calls in [(0, 40), (1, 21), (0, 3)]:
        for _ in range(calls):
            states[which], _ = step(states[which])
    states[0][0] += 0  # an edit of one of the two
    step(states[0])
    assert step.history["return[1]"]["values"] == list(range(44))
