"""What a diagnosis costs. Each measurement needs a fresh process: run this module with its name."""

import contextlib
import functools
import json
import resource
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import nanguard
from benchmarks import structures
from benchmarks.structures import Case

PATIENCE = 90  # seconds for one process


def _distilgpt2() -> Case:
    from examples import gpt2, gpt2_padding

    arguments = gpt2.load_weights(), gpt2.left_padded_batch(gpt2_padding.TEXTS)
    return gpt2_padding.gradient_step, arguments


def _healthy_distilgpt2(dtype: str) -> Case:
    from examples import gpt2, gpt2_padding

    loss = functools.partial(gpt2.loss, mask_value=-1e4)
    arguments = gpt2.load_weights(dtype), gpt2.left_padded_batch(gpt2_padding.TEXTS)
    return jax.jit(jax.value_and_grad(loss)), arguments


def _layers(count: int) -> Case:
    def loss(weights: list[jax.Array], x: jax.Array) -> jax.Array:
        for w in weights:
            x = x + jnp.tanh(x @ w)
        return jnp.log(jnp.sum(x * x, axis=-1)).mean()

    weights = [jnp.asarray(np.eye(256, dtype=np.float32) / count) for _ in range(count)]
    return jax.jit(jax.value_and_grad(loss)), (weights, jnp.ones((512, 256)).at[3].set(0))


def _scan(length: int) -> Case:
    def body(x: jax.Array, i: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = jnp.tanh(x @ x) + 1e-3 / (i - length * 9 // 10)
        return x, x.mean()

    return jax.jit(lambda x: jax.lax.scan(body, x, jnp.arange(length))), (jnp.eye(32),)


def _neural_ode() -> Case:
    import diffrax

    def field(t: jax.Array, y: jax.Array, weights: list[jax.Array]) -> jax.Array:
        return jnp.tanh(y @ weights[0]) @ weights[1] - jnp.linalg.norm(y) * y

    def loss(weights: list[jax.Array], starts: jax.Array) -> jax.Array:
        def solve(y: jax.Array) -> jax.Array:
            controller = diffrax.PIDController(rtol=1e-3, atol=1e-6)
            problem = diffrax.ODETerm(field), diffrax.Tsit5(), 0.0, 1.0, 0.1, y, weights
            return diffrax.diffeqsolve(*problem, stepsize_controller=controller).ys

        return jnp.mean((jax.vmap(solve)(starts) - 1) ** 2)

    random = np.random.default_rng(0)
    weights = [jnp.float32(random.normal(0, 0.2, shape)) for shape in ((4, 64), (64, 4))]
    return jax.jit(jax.value_and_grad(loss)), (weights, jnp.ones((32, 4)).at[3].set(0))


CASES: dict[str, Callable[[], Case]] = {
    "distilgpt2": _distilgpt2,
    "neural ODE": _neural_ode,
    "12 layers": lambda: _layers(12),
    "120 layers": lambda: _layers(120),
    "scan of 10,000": lambda: _scan(10_000),
    "scan of 100,000": lambda: _scan(100_000),
    "simulator under pmap": structures.reinforcement,
    "schedule that fails compiled": structures.schedule,
    "sampler": structures.sampler,
    "Gaussian process fit": structures.fit,
    "scanned layers": structures.scanned_layers,
}
# These do not fail, so they are only audited.
HEALTHY: dict[str, Callable[[], Case]] = {
    "healthy distilgpt2": lambda: _healthy_distilgpt2("float32"),
    "healthy distilgpt2, bfloat16": lambda: _healthy_distilgpt2("bfloat16"),
}


def measure(case: str, mode: str) -> dict[str, float]:
    """The seconds of a first call or of its diagnosis, and the process's peak resident memory."""
    step, arguments = (CASES | HEALTHY)[case]()
    jax.block_until_ready(arguments)
    start = time.perf_counter()
    if mode == "bare":
        jax.block_until_ready(step(*arguments))
    elif mode == "audit":
        nanguard.audit(step, *arguments)
    else:
        watched = nanguard.watch(step, lag=1)  # so that the call and its diagnosis come apart
        jax.block_until_ready(watched(*arguments))
        start = time.perf_counter()
        with contextlib.suppress(nanguard.NumericalInstabilityException):
            nanguard.sync()
        assert watched.last_report.origin is not None, watched.last_report
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
