"""How much a diagnosis hands to XLA, in operations. Nothing here is timed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import compiler

import nanguard
from tests.diagnosis import oracle
from tests.helpers import assert_blames_culprit, failure


@pytest.fixture
def compiled(monkeypatch):
    """The size of each program that is compiled."""
    sizes, original = [], compiler.compile_or_get_cached

    def counting(backend, module, *args, **kwargs):
        sizes.append(str(module).count("stablehlo."))
        return original(backend, module, *args, **kwargs)

    monkeypatch.setattr(compiler, "compile_or_get_cached", counting)
    return sizes


def stirred(x, times):
    for _ in range(times):
        x = 0.5 * x + 0.5 * jnp.sin(x)
    return x


def assert_compiled_once(sizes):
    """The step itself, and its loop: once, and with no tags."""
    step, *others = (size for size in sizes if size > sizes[0] / 2)
    assert len(others) == 1 and others[0] < 2 * step, sizes


@pytest.mark.parametrize("start", [1.0, np.float32(1)], ids=["weak", "strong"])
def test_a_long_loop_is_compiled_once_and_bare(start, compiled):
    def fit(x):
        def body(carry, _):
            x, total = carry
            loss = jnp.log(x)  # culprit
            return (x - 0.021, stirred(total + loss, 60)), loss

        return lax.scan(body, (x, x), length=100)

    report = failure(nanguard.watch(jax.jit(fit)), start).report
    assert_blames_culprit(report, iterations=(48,))
    assert_compiled_once(compiled)


def rollouts(x, limit):
    """As in reinforcement learning: a simulator inside unrolls inside training steps."""

    def act(x, _):
        x = lax.scan(lambda x, _: (stirred(x, 110), None), x, length=2)[0] + 0.3
        return x, jnp.sqrt(limit - x)  # culprit

    def train(x, _):
        x, rewards = lax.scan(act, x, length=3)
        return x + 0 * rewards.sum(), None

    return lax.scan(train, x, length=3)[0]


@pytest.mark.parametrize("transform", [jax.jit, jax.pmap])
def test_a_simulator_that_only_passes_a_nan_on_is_compiled_once_and_bare(transform, compiled):
    step = nanguard.watch(transform(rollouts))
    report = failure(step, np.zeros((1, 3), np.float32), np.float32([[9, 0.4, 9]])).report
    assert_blames_culprit(report, iterations=(0, 1))
    assert_compiled_once([size for size in compiled if size > 100])


def test_a_nan_that_a_simulator_drops_is_not_blamed_for_the_one_that_it_makes():
    def step(x):
        def simulate(x, _):
            x = stirred(jnp.nan_to_num(x), 110)
            return jnp.log(x - 5), None  # culprit

        return lax.scan(simulate, jnp.sqrt(x), length=8)[0] * 2

    x = np.float32([-1, 1])
    assert_blames_culprit(report := nanguard.diagnose(jax.jit(step), x))
    assert report.origin.iterations == (7,)


def test_a_scalar_that_fails_only_compiled_is_found_without_compiling_the_model_again(compiled):
    def step(x, count):
        return stirred(x, 50) * jnp.sqrt(1 - count / 3)  # culprit

    args = np.ones(4, np.float32), np.int32(3)
    if np.isfinite(jax.jit(step)(*args)).all():
        pytest.skip("this backend does not fuse the multiply and the subtraction")
    report = nanguard.diagnose(jax.jit(step), *args)
    assert_blames_culprit(report)
    assert report.cause == "rounding"
    assert max(compiled[2:]) < compiled[0] / 2, compiled
    oracle.check(report, step, *args)
