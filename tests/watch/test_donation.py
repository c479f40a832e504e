import gc
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard
from nanguard._runners import tape
from tests import training
from tests.helpers import assert_blames_culprit, assert_same_bits, failure, run, script, sharded

BARE = jax.jit(training.step)
DONATING = jax.jit(training.step, donate_argnums=0)


@pytest.fixture(autouse=True)
def rare_snapshots(monkeypatch):
    """So that each test has to rewind through all its steps."""
    monkeypatch.setattr(tape, "_WORK_PER_SNAPSHOT", 1e9)


@pytest.mark.parametrize("lag", [0, 3])
@pytest.mark.parametrize("keep_inputs", ["auto", True])
@pytest.mark.parametrize("bad_step", [0, 7])
def test_the_origin_is_named_and_the_last_good_state_comes_back(lag, keep_inputs, bad_step):
    step = nanguard.watch(DONATING, lag=lag, keep_inputs=keep_inputs)
    error = failure(training.train, step, 20, poisoned={bad_step})
    assert error.report.step == bad_step
    assert_blames_culprit(error.report)
    (state, batch), _ = error.inputs
    assert_same_bits(state, training.train(BARE, bad_step))
    assert_same_bits(batch, training.batch(bad_step, poisoned=True))


def test_donation_still_happens_in_place():
    step, state = nanguard.watch(DONATING), training.new_state()
    for number in range(3):
        weights = state["params"]["w"]
        address = weights.unsafe_buffer_pointer()
        state, _ = step(state, training.batch(number))
        assert weights.is_deleted()
        assert state["params"]["w"].unsafe_buffer_pointer() == address


def test_host_edits_and_a_reused_batch_buffer_do_not_mislead_the_rewind():
    def loop(step):
        state, buffer = training.new_state(), training.batch(0)
        for number in range(6):
            buffer["x"][:] = training.batch(number)["x"]
            state, _ = jax.block_until_ready(step(state, buffer))
            if number == 3:
                state["params"]["w"] *= 2
        return state

    step = nanguard.watch(DONATING)
    error = failure(step, loop(step), training.batch(9, poisoned=True))
    assert_same_bits(error.inputs[0][0], loop(BARE))


def test_keep_inputs_false_says_what_to_pass():
    error = failure(training.train, nanguard.watch(DONATING, keep_inputs=False), 5, poisoned={2})
    assert (error.inputs, error.report.origin) == (None, None)
    assert "keep_inputs=True" in error.report.reason
    assert error.report.arrays


def test_a_whole_loop_in_one_donating_scan():
    epoch = jax.jit(lambda state, xs: jax.lax.scan(training.step, state, xs), donate_argnums=0)
    step = nanguard.watch(epoch)
    xs = np.stack([training.batch(n, poisoned=n == 4)["x"] for n in range(6)])
    state, _ = step(training.new_state(), {"x": xs[:4]})
    assert_blames_culprit(failure(step, state, {"x": xs}).report, iterations=(4,))


def test_sharded_state_comes_back_sharded():
    step = nanguard.watch(jax.jit(lambda x: jnp.log(x), donate_argnums=0))
    x = step(step(sharded(np.float32([50, 60, 2, 80]))))
    expected = np.array(x)
    (restored,), _ = failure(step, x).inputs
    assert restored.sharding == sharded(expected).sharding
    np.testing.assert_array_equal(restored, expected)


def test_prints_do_not_fire_again_in_a_rewind():
    seen = []

    def noisy(state, batch):
        jax.debug.callback(seen.append, batch["x"][0, 0])
        return training.step(state, batch)

    error = failure(training.train, nanguard.watch(jax.jit(noisy, donate_argnums=0)), 9, {4})
    jax.effects_barrier()
    assert_blames_culprit(error.report)
    assert len(seen) == 5


def test_a_plain_wrapper_around_a_donating_step():
    step = nanguard.watch(lambda state, batch: DONATING(state, batch))
    error = failure(training.train, step, 9, poisoned={4})
    assert_blames_culprit(error.report)
    assert_same_bits(error.inputs[0][0], training.train(BARE, 4))


@pytest.mark.parametrize("bare", [BARE, DONATING], ids=["kept", "donated"])
def test_lag_reads_late_and_sync_drains(bare):
    step = nanguard.watch(bare, lag=4)
    training.train(step, 6, poisoned={3})
    report = failure(nanguard.sync).report
    assert report.step == 3
    assert_blames_culprit(report)


@pytest.mark.slow
def test_a_late_failure_at_exit_gives_a_report_and_a_bad_status(tmp_path):
    program = script(
        tmp_path,
        """
        import jax, jax.numpy as jnp, nanguard
        step = nanguard.watch(jax.jit(lambda x: jnp.log(x), donate_argnums=0), lag=5)
        step(step(step(jnp.float32([2.0]))))
        print("the end")
        """,
    )
    result = run(program)
    assert (result.returncode, result.stdout) == (1, "the end\n")
    assert "at step 2" in result.stderr
    assert "Origin   log" in result.stderr


@pytest.mark.parametrize("options", [{}, {"lag": 2, "history": 4}])
@pytest.mark.slow
def test_memory_stays_flat(options, monkeypatch):
    monkeypatch.setattr(tape, "_WORK_PER_SNAPSHOT", 50)
    step = nanguard.watch(jax.jit(lambda x, y: x + y, donate_argnums=0), **options)
    x, y = jnp.zeros(4), jnp.ones(4)

    def held_after(calls):
        nonlocal x
        for _ in range(calls):
            x = step(x, y)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(10)
    tracemalloc.start()
    early, late = held_after(500), held_after(5000)
    tracemalloc.stop()
    assert late - early < 1_000_000
