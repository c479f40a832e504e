"""What comes back after a failure is the call's real input, whatever the caller did meanwhile."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.experimental.layout import Format, Layout

import nanguard
from nanguard._runners import tape
from nanguard._runners.saved import Saved
from tests.helpers import BAD, GOOD, assert_blames_culprit, assert_same_bits, failure, logarithm

lags = pytest.mark.parametrize("lag", [0, 1, 3])
donation = pytest.mark.parametrize("donate", [(), 0])
consume = jax.jit(lambda x: x + 0, donate_argnums=0)


@pytest.fixture(autouse=True)
def rare_snapshots(monkeypatch):
    monkeypatch.setattr(tape, "_WORK_PER_SNAPSHOT", 1e9)


def add(w, x):
    return w + logarithm(x).sum()


def until_failure(loop):
    return failure(lambda: (loop(), nanguard.sync()))


def after(*batches):
    w = jnp.zeros(2)
    for x in batches:
        w = jax.jit(add)(w, x)
    return w


@lags
@donation
@pytest.mark.parametrize("hand_over", [np.asarray, jax.device_put])
def test_a_loader_refills_its_buffer(lag, donate, hand_over):
    memory = np.empty(64, np.float32)
    buffer = memory[(-memory.ctypes.data % 64) // 4 :][:4]  # aligned, so that JAX may share it
    step, batches = nanguard.watch(jax.jit(add, donate_argnums=donate), lag=lag), [GOOD, GOOD * 2]

    def loop():
        w = jnp.zeros(2)
        for batch in (*batches, BAD, GOOD):
            buffer[:] = batch
            w = jax.block_until_ready(step(w, hand_over(buffer)))

    assert_same_bits(until_failure(loop).inputs[0], (after(*batches), BAD))


@lags
@donation
def test_another_step_donates_the_arguments(lag, donate):
    step = nanguard.watch(jax.jit(add, donate_argnums=donate), lag=lag)

    def loop():
        w = jnp.zeros(2)
        for batch in (GOOD, GOOD, BAD, GOOD):
            old, w = w, step(w, x := jnp.array(batch))
            consume(x), old.is_deleted() or consume(old)

    error = until_failure(loop)
    assert_same_bits(error.inputs[0], (after(GOOD, GOOD), BAD))
    assert_blames_culprit(error.report)


@donation
def test_the_caller_edits_what_it_passed_and_got(donate):
    def update(state, batch):
        return {"w": state["w"] + 1}, {"loss": logarithm(batch["x"]).sum(), "mean": state["w"]}

    step, batch = nanguard.watch(jax.jit(update, donate_argnums=donate), lag=1), {}

    def loop():
        state = {"w": jnp.zeros(2)}
        for batch["x"] in (GOOD, BAD, GOOD):
            state, metrics = step(state, batch)
            metrics["a_loss"] = str(metrics.pop("loss"))

    error = until_failure(loop)
    assert [array.path for array in error.report.arrays] == ["return[1]['loss']"]
    assert_same_bits(error.inputs[0], ({"w": jnp.ones(2)}, {"x": BAD}))


def test_a_plain_step_that_starts_to_donate_late():
    donating = jax.jit(add, donate_argnums=0)
    calls = itertools.count().__next__
    step, w = nanguard.watch(lambda w, x: (add if calls() < 4 else donating)(w, x)), jnp.zeros(2)
    for _ in range(6):
        w = step(w, GOOD)
    expected = np.array(w)
    assert_same_bits(failure(step, w, BAD).inputs[0][0], expected)


def test_a_rewind_neither_traces_nor_compiles(caplog):
    rate = [1.0]

    @nanguard.watch
    @jax.jit(donate_argnums=0)
    def step(w, x):
        return w * rate.pop() + logarithm(x).sum()

    with jax.numpy_rank_promotion("raise"):  # diagnosis suspends this, and it is in jit's cache key
        w = step(step(jnp.zeros(2), GOOD), GOOD)
        expected = np.array(w)
        with jax.log_compiles():
            error = failure(step, w, BAD)
    assert_same_bits(error.inputs[0][0], expected)
    assert "Compiling jit(step)" not in caplog.text


@pytest.mark.parametrize("drifts", ["w", "count"])
def test_last_bit_drift_is_told_and_the_hardware_is_not_blamed(drifts):
    calls = itertools.count()

    def noisy(x):
        bits = np.array(x).view(np.int32)
        bits[-1] += next(calls) >= 4
        return bits.view(x.dtype)

    @nanguard.watch
    @jax.jit(donate_argnums=0)
    def step(state, edge):
        loss = jnp.log(state["w"][-1] - edge)
        return state | {drifts: jax.pure_callback(noisy, state[drifts], state[drifts])}, loss

    state = {"w": jnp.ones(100_000), "count": jnp.zeros(3, int)}
    for _ in range(3):
        state, _ = step(state, 0.0)
    error = failure(step, state, 1.0)
    assert error.report.verdict != "not_reproducible"
    assert "slightly different" in error.report.hint
    assert "Not the exact last good state" in error.__notes__[0]


def placed(kind):
    devices = np.array(jax.devices()[:4])
    mesh, x = jax.sharding.Mesh(devices, "d"), jnp.arange(24.0).reshape(4, 6)
    one = jax.sharding.make_single_device_sharding(devices[-1])
    return {
        "uncommitted": lambda: x,
        "weak": lambda: jnp.full((4, 6), 1.5),
        "key": lambda: jax.random.split(jax.random.key(0), 4),
        "bfloat16": lambda: x.astype(jnp.bfloat16),
        "committed": lambda: jax.device_put(x, one),
        "column major": lambda: jax.device_put(x, Format(Layout((1, 0)), one)),
        "host": lambda: jax.device_put(x, one.with_memory_kind("pinned_host")),
        "sharded": lambda: jax.device_put(x, jax.NamedSharding(mesh, jax.P("d"))),
        "replicated": lambda: jax.device_put(x, jax.NamedSharding(mesh, jax.P())),
        "sharded key": lambda: jax.device_put(placed("key"), jax.NamedSharding(mesh, jax.P("d"))),
        "sharded host": lambda: jax.device_put(
            x, jax.NamedSharding(mesh, jax.P("d"), memory_kind="pinned_host")
        ),
    }[kind]()


@pytest.mark.parametrize("is_ready", [True, False])
@pytest.mark.parametrize(
    "kind",
    "uncommitted,weak,key,bfloat16,committed,column major,host,sharded,replicated,sharded key,"  # noqa: SIM905
    "sharded host".split(","),
)
def test_a_leaf_comes_back_as_it_was(kind, is_ready, monkeypatch):
    if not is_ready:  # as on an accelerator
        monkeypatch.setattr("nanguard._runners.saved._on_cpu", lambda _: False)
    original, expected = placed(kind), placed(kind)
    with jax.transfer_guard("disallow"):
        saved = Saved(original)
    original.delete()
    restored = saved.restore(may_share=True)
    assert_same_bits(restored, expected)
    assert (jax.typeof(restored), restored.committed) == (jax.typeof(expected), expected.committed)
    assert restored.sharding == expected.sharding
    assert "key" in kind or restored.format == expected.format


@lags
def test_a_step_that_cannot_run_again(lag):
    seen = []

    def logging(w, x):
        io_callback(lambda x: seen.append(x), None, x[0])
        return add(w, x)

    step = nanguard.watch(jax.jit(logging, donate_argnums=0), lag=lag)
    error = until_failure(lambda: step(step(step(step(after(), GOOD), GOOD), BAD), GOOD))
    jax.effects_barrier()
    assert_same_bits(error.inputs[0][0], after(GOOD, GOOD))
    assert_blames_culprit(error.report)
    assert len(seen) == (4 if lag else 3)


@lags
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f])
def test_a_ref_holds_the_last_good_state_when_the_exception_leaves(lag, wrap):
    def update(ref, x):
        ref[...] = add(ref[...], x)

    step, ref = nanguard.watch(wrap(update), lag=lag), jax.new_ref(jnp.zeros(2))
    error = until_failure(lambda: [step(ref, x) for x in (GOOD, GOOD * 0, BAD)])
    assert_same_bits(ref[...], after(GOOD))
    assert [(a.path, a.nan, a.neginf) for a in error.report.arrays] == [("ref", 0, 2)]


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.parametrize("between", [lambda w: w, consume], ids=["chained", "another step"])
def test_the_host_holds_one_snapshot(lag, between, monkeypatch):
    # One is always due. Between two, a state that another step returns is copied as a batch is.
    monkeypatch.setattr(tape, "_WORK_PER_SNAPSHOT", -1)
    monkeypatch.setattr(tape, "_LEAST_BATCH_BYTES", 0)
    alive, most = set(), []

    class Counted(Saved):
        def __init__(self, leaf, **options):
            super().__init__(leaf, **options)
            alive.add(id(self))
            most.append(len(alive))

        def __del__(self):
            alive.discard(id(self))

    monkeypatch.setattr(tape, "Saved", Counted)
    step, w = nanguard.watch(jax.jit(lambda w: w + 1, donate_argnums=0), lag=lag), jnp.ones(999)
    for _ in range(30):
        w = between(step(w))
    assert max(most) == 1 < len(most)
