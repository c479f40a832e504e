"""A skip that is decided inside the compiled step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nanguard
from nanguard._diagnosis.origin import search
from nanguard._runners import tape
from tests import training
from tests.helpers import (
    BAD,
    GOOD,
    assert_blames_culprit,
    assert_same_bits,
    failure,
    logarithm,
    mesh,
    named,
)

pytestmark = pytest.mark.slow

lags = pytest.mark.parametrize("lag", [0, 1, 3])
donation = pytest.mark.parametrize("donate", [(), 0])


@pytest.fixture(autouse=True)
def stays_fused(events):
    yield
    assert not [event["message"] for event in events if event.get("kind") == "not_fused"]


def add(state, x):
    return {"w": state["w"] + logarithm(x).sum(), "count": state["count"] + 1}, x.sum()


def zeros(size=3):
    return {"w": jnp.zeros(size), "count": jnp.zeros((), int)}


@lags
@donation
def test_no_bad_state_reaches_the_caller_and_the_origin_is_named(lag, donate, events):
    bare = jax.jit(training.step, donate_argnums=donate)
    step = nanguard.watch(bare, on_error="skip", lag=lag)
    state, expected = training.new_state(), training.new_state()
    for number in range(8):
        state, loss = step(state, training.batch(number, poisoned := number in (2, 3, 6)))
        if not poisoned:
            expected, _ = bare(expected, training.batch(number))
        assert np.isfinite(loss) != poisoned
        assert_same_bits([state["params"], state["opt"]], [expected["params"], expected["opt"]])
    nanguard.sync()
    assert_same_bits(state["key"], training.train(bare, 8)["key"])
    report = nanguard.Report.from_dict(*named(events, "skipped"))
    assert_blames_culprit(report)
    assert report.step == 2
    assert "return[0]['params']['w']" in [array.path for array in report.arrays]
    assert [step for event in named(events, "repeated") for step in event["steps"]] == [3, 6]


OPTIMISERS = {
    "adamw, clipped": optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(1e-2)),
    "momentum": optax.sgd(optax.cosine_decay_schedule(0.01, 50), 0.9, nesterov=True),
    "adafactor": optax.adafactor(1e-2, min_dim_size_to_factor=2),
    "lamb": optax.lamb(1e-2),
    "accumulated": optax.MultiSteps(optax.adam(1e-2), 2),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("optimiser", OPTIMISERS.values(), ids=OPTIMISERS)
def test_healthy_steps_are_the_bare_ones(optimiser, dtype):
    @jax.jit(donate_argnums=0)
    def bare(state, batch):
        updates, moments = optimiser.update(
            jax.grad(training.loss)(state[0], batch), state[1], state[0]
        )
        return optax.apply_updates(state[0], updates), moments

    def train(step):
        params = {"w": jnp.asarray(np.random.default_rng(0).normal(size=(4, 5000)), dtype)}
        state = params, jax.tree.map(jnp.copy, optimiser.init(params))
        for number in range(12):
            state = step(state, training.batch(number))
        return state

    watched, expected = train(nanguard.watch(bare, on_error="skip", lag=1)), train(bare)
    if jax.default_backend() == "cpu" and jax.__version_info__ >= (0, 12):
        assert_same_bits(watched, expected)
    for a, b in zip(jax.tree.leaves(watched), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(
            np.float32(a), np.float32(b), rtol=1e-2 if dtype == "bfloat16" else 1e-4, atol=1e-6
        )


@lags
def test_a_repeated_skip_runs_nothing_again(lag, monkeypatch):
    monkeypatch.setattr(tape, "_WORK_PER_SNAPSHOT", 1e9)
    runs = []

    def counted(state, x):
        return add(state, jax.pure_callback(lambda x: runs.append(1) or x, x, x))

    step = nanguard.watch(jax.jit(counted, donate_argnums=0), on_error="skip", lag=lag)
    state, _ = step(zeros(), BAD)
    nanguard.sync()
    runs.clear()
    for x in (GOOD, BAD, GOOD, BAD, BAD):
        state, _ = step(state, x)
    nanguard.sync()
    assert (int(state["count"]), len(runs)) == (2, 5)


@lags
def test_never_three_states_on_the_device(lag, monkeypatch):
    size, most, run = 100_003, [], search.Search.run

    def count():
        states = [x for x in jax.live_arrays() if x.size == size]
        most.append(
            len({x.unsafe_buffer_pointer() for x in states if x.sharding.memory_kind == "device"})
        )

    monkeypatch.setattr(search.Search, "run", lambda *a, **k: count() or run(*a, **k))
    step = nanguard.watch(jax.jit(add, donate_argnums=0), on_error="skip", lag=lag)
    state = zeros(size)
    for x in (GOOD, GOOD, BAD, GOOD, GOOD, GOOD, GOOD):
        state, _ = step(state, x)
        count()
    assert (len(most), max(most), most[-1]) == (8, 2 if lag else 1, 1)


def test_a_late_skip_keeps_no_old_state_alive():
    step, state = nanguard.watch(jax.jit(add), on_error="skip", lag=3), zeros(100_003)
    for _ in range(5):
        state, _ = step(state, GOOD)
    alive = [x for x in jax.live_arrays() if x.size == 100_003]
    assert sum(x.sharding.memory_kind == "device" for x in alive) == 1


@lags
@donation
def test_max_skips_raises_with_the_good_state(lag, donate):
    step = nanguard.watch(
        jax.jit(training.step, donate_argnums=donate), on_error="skip", lag=lag, max_skips=2
    )
    error = failure(training.train, step, 12, poisoned={3, 4, 5})
    assert error.report.step == 5
    assert_same_bits(error.inputs[0][0]["opt"], training.train(jax.jit(training.step), 3)["opt"])
    assert_same_bits(error.inputs[0][0]["key"], training.train(jax.jit(training.step), 5)["key"])


@donation
def test_a_state_that_came_in_bad_is_not_called_skipped(donate, events):
    step = nanguard.watch(jax.jit(add, donate_argnums=donate), on_error="skip")
    error = failure(step, zeros() | {"w": jnp.asarray(BAD) * jnp.nan}, GOOD)
    assert error.__notes__ == ["Not skipped: the state that came in was bad already."]
    assert not named(events, "skipped")


@lags
@pytest.mark.parametrize("memory", ["device", "pinned_host"])
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@donation
def test_a_sharded_state_stays_where_it_was(donate, lag, kind, memory):
    sharding = jax.NamedSharding(mesh(kind), jax.P("data"), memory_kind=memory)

    @jax.jit(donate_argnums=donate, out_shardings=sharding)
    def bare(w, x):
        return jax.device_put(w, jax.memory.Space.Device) + logarithm(x).sum()

    step = nanguard.watch(bare, on_error="skip", lag=lag)
    w = step(step(jax.device_put(np.zeros(8, np.float32), sharding), GOOD), BAD)
    nanguard.sync()
    assert w.sharding == sharding
    assert_same_bits(w, bare(jax.device_put(np.zeros(8, np.float32), sharding), GOOD))
    assert_blames_culprit(step.last_report)


@lags
def test_a_boundary_skips_too(lag):
    def laundered(w, x):
        return w + 1 + jnp.argmax(logarithm(x))

    step = nanguard.watch(jax.jit(laundered, donate_argnums=0), on_error="skip", lag=lag, at="ops")
    assert step(step(jnp.zeros(2), BAD), GOOD).tolist() == [4, 4]


@lags
def test_under_the_switch_an_inf_on_purpose_costs_no_step(lag, events):
    with nanguard.enable(on_error="skip", lag=lag):
        step, w = jax.jit(lambda w: (w + 1, jnp.full(5, -jnp.inf)), donate_argnums=0), jnp.zeros(2)
        for _ in range(5):
            w, _ = step(w)
    nanguard.sync()
    assert w.tolist() == [5, 5]
    assert not named(events, "skipped")


def test_a_plain_step_waits_and_says_so(events):
    state, _ = nanguard.watch(add, on_error="skip", lag=2)(zeros(), BAD)
    assert_same_bits(state, zeros())
    assert [event["kind"] for event in named(events, "warning")] == ["waiting"]


@donation
def test_the_choice_that_accelerators_use(donate, as_on_an_accelerator):
    bare = jax.jit(lambda state, x: add(state, x), donate_argnums=donate)
    step = nanguard.watch(bare, on_error="skip", lag=1)
    assert_same_bits(step(step(zeros(), GOOD)[0], BAD)[0], bare(zeros(), GOOD)[0])


@lags
def test_constants_among_the_results_and_the_state(lag):
    bare = jax.jit(lambda s, x: (add(s, x)[0] | {"count": 7}, 1, True), donate_argnums=0)
    assert_same_bits(
        nanguard.watch(bare, on_error="skip", lag=lag)(zeros(), GOOD), bare(zeros(), GOOD)
    )
    state, *_ = nanguard.watch(bare, on_error="skip", lag=lag)(zeros(), BAD)
    assert_same_bits(state, zeros())


def test_under_the_switch_a_spike_in_an_evaluation_is_logged_and_ends_no_run(events):
    with nanguard.enable(on_error="skip", spikes="loss", diagnose_timeout=0):
        evaluate = jax.jit(lambda w, x: {"loss": jnp.mean(w * x)})
        losses = [evaluate(jnp.full(4, w), GOOD)["loss"] for w in [1.0] * 40 + [100.0]]
    assert losses[-1] == 100 * losses[0]
    assert [x["verdict"] for x in events if x["event"] == "nanguard.failure"] == ["spike"]


@lags
def test_under_the_switch_gradients_are_not_taken_for_state(lag):
    def train():
        grad, w = jax.jit(jax.grad(lambda w, x: w.sum() * logarithm(x).sum())), jnp.ones(2)
        for x in (GOOD, GOOD, GOOD, BAD):
            w -= grad(w, x)
        nanguard.sync()

    with nanguard.enable(on_error="skip", lag=lag):
        assert "has no state" in failure(train).__notes__[0]
