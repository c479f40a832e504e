import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import nanguard
from tests import training
from tests.helpers import (
    BAD,
    GOOD,
    assert_blames_culprit,
    assert_same_bits,
    failure,
    logarithm,
    named,
    run,
    script,
)
from tests.test_checks import real_exception


def batches(count, poisoned=()):
    return {"x": np.stack([training.batch(n, n in poisoned)["x"] for n in range(count)])}


def test_jax_error_carries_the_reports_text():
    with pytest.raises(Exception, match=r"Origin   log, at helpers\.py"):
        jax.block_until_ready(jax.jit(nanguard.watch(logarithm))(BAD))
    assert_blames_culprit(failure(nanguard.sync).report)


def test_gradients_are_unchanged():
    def second_derivative(f):
        return jax.jit(jax.hessian(lambda x: (f(x) ** 3).sum()))(GOOD)

    assert_same_bits(second_derivative(nanguard.watch(logarithm)), second_derivative(logarithm))


@pytest.mark.parametrize("transform", [jax.vmap, lambda f: jax.grad(lambda x: f(x).sum())])
def test_transforms_without_a_jit_raise_the_real_exception(transform):
    assert_blames_culprit(failure(transform(nanguard.watch(jax.jit(logarithm))), BAD).report)


def test_step_is_evaluated_on_the_traced_arguments():
    step = nanguard.watch(training.step, step=lambda state, batch: state["opt"][0].count)
    report = real_exception(lax.scan, step, training.new_state(), batches(6, {4})).report
    assert report.step == 4
    assert_blames_culprit(report)


@pytest.mark.parametrize("outer", [jax.jit, lambda f: f])
@pytest.mark.parametrize("inner", [jax.jit, lambda f: f])
def test_nested_watches_report_once(outer, inner, events):
    part = nanguard.watch(inner(logarithm))
    assert_blames_culprit(failure(nanguard.watch(outer(lambda x: part(x) + 1)), BAD).report)
    assert len(named(events, "failure")) == 1


@pytest.mark.slow
def test_a_failure_that_nobody_waited_for_fails_the_process(tmp_path):
    program = script(
        tmp_path,
        """
        import jax, jax.numpy as jnp, nanguard
        heavy = jax.jit(lambda x: nanguard.check_finite(jnp.log(-x @ x @ x), "late"))
        heavy(jnp.ones((1500, 1500)))
        """,
    )
    result = run(program)
    assert result.returncode != 0
    assert "(late)" in result.stderr


def test_skip_inside_a_scan(events):
    step = nanguard.watch(training.step, on_error="skip")
    state, losses = lax.scan(step, training.new_state(), batches(6, {2}))
    jax.effects_barrier()
    kept = {"x": np.delete(batches(6)["x"], 2, axis=0)}
    expected, _ = lax.scan(training.step, training.new_state(), kept)
    np.testing.assert_allclose(state["params"]["w"], expected["params"]["w"], rtol=1e-6)
    assert np.isfinite(losses).tolist() == [True, True, False, True, True, True]
    assert len(named(events, "skipped")) == 1


def test_max_skips_inside_a_scan_counts_only_skips_in_a_row():
    step = nanguard.watch(training.step, on_error="skip", max_skips=2)
    jax.block_until_ready(lax.scan(step, training.new_state(), batches(8, {0, 1, 3, 4, 6})))
    nanguard.sync()
    error = real_exception(lax.scan, step, training.new_state(), batches(8, {3, 4, 5}))
    assert "max_skips=2" in error.__notes__[0]


def policy_update(weights, step):
    """REINFORCE on a bandit. One seed's rewards are all equal at update 7."""
    key, seed, number = step
    actions = jax.random.categorical(key, weights, shape=(16,))
    rewards = jnp.where((seed == 2) & (number == 7), 1.0, jax.random.normal(key, (16,)) + actions)
    advantages = (rewards - rewards.mean()) / rewards.std()  # culprit
    grads = jax.grad(lambda w: (jax.nn.log_softmax(w)[actions] * advantages).mean())(weights)
    return weights + 0.1 * grads, rewards.mean()


def train_seeds(update):
    def train(seed):
        steps = jax.random.split(jax.random.key(seed), 12), jnp.full(12, seed), jnp.arange(12)
        return lax.scan(update, jnp.zeros(3), steps)

    return jax.jit(jax.vmap(train))


@pytest.mark.slow
def test_a_reinforcement_learning_loop_watched_from_outside():
    report = failure(nanguard.watch(train_seeds(policy_update)), jnp.arange(4)).report
    assert_blames_culprit(report, iterations=(7,), index=(2, 0))


@pytest.mark.slow
def test_a_reinforcement_learning_loop_with_its_update_watched():
    update = nanguard.watch(policy_update, step=lambda weights, step: step[2])
    report = real_exception(train_seeds(update), jnp.arange(4)).report
    assert (report.step, report.context) == (7, "vmap index 2")
    assert_blames_culprit(report)
