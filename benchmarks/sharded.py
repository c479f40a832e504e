"""The memory that a diagnosis takes under FSDP, with a scan over layers and remat."""

import concurrent.futures
import contextlib
import multiprocessing
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import nanguard
from benchmarks import memory
from benchmarks.workloads import ADAM, Tree

LAYERS, WIDTH, ROWS, TOKENS = 12, 256, 8, 32
SHAPES = dict.fromkeys("qkvo", (1, 1)) | {"gate": (1, 3), "up": (1, 3), "down": (3, 1)}


def measure() -> dict[str, float]:
    """MB on the fullest of four devices."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        return {mode: pool.submit(_peak, mode).result() for mode in ("bare", "diagnose")}


def _layer(x: jax.Array, w: Tree) -> tuple[jax.Array, None]:
    def normalised(x: jax.Array) -> jax.Array:  # its derivative fails on a token of zeros
        return x / (1 + jnp.linalg.norm(x, axis=-1, keepdims=True))

    q, k, v = (normalised(x) @ w[name] for name in "qkv")
    x += jax.nn.dot_product_attention(*(y[:, :, None] for y in (q, k, v)))[:, :, 0] @ w["o"]
    return x + jax.nn.silu(normalised(x) @ w["gate"]) * (normalised(x) @ w["up"]) @ w["down"], None


def _step(state: Tree, batch: jax.Array) -> Tree:
    def loss(weights: Tree) -> jax.Array:
        return jnp.mean(jax.lax.scan(jax.checkpoint(_layer), batch, weights)[0] ** 2)

    value, grads = jax.value_and_grad(loss)(state[0])
    updates, moments = ADAM.update(grads, state[1])
    return (optax.apply_updates(state[0], updates), moments), value


def _peak(mode: str) -> float:
    jax.config.update("jax_num_cpu_devices", 4)
    mesh, random = jax.sharding.Mesh(np.array(jax.devices()), "data"), np.random.default_rng(0)

    def placed(x: np.ndarray, *spec: str | None) -> jax.Array:
        return jax.device_put(np.float32(x), jax.NamedSharding(mesh, jax.P(*spec)))

    def first_state() -> Tree:
        sizes = {name: (LAYERS, a * WIDTH, b * WIDTH) for name, (a, b) in SHAPES.items()}
        weights = {k: placed(random.normal(0, 0.03, x), None, "data") for k, x in sizes.items()}
        return weights, ADAM.init(weights)

    step: Any = jax.jit(_step, donate_argnums=0)
    # Looking at every live array before each kernel is slow.
    step = step if mode == "bare" else nanguard.watch(step, diagnose_timeout=900)
    with memory.without_fast_dispatch():
        state = first_state()
        with memory.peaks() as peaks, contextlib.suppress(nanguard.NumericalInstabilityException):
            for number in range(3):
                batch = random.normal(size=(ROWS, TOKENS, WIDTH))
                batch[3] *= number != 2
                state, _ = step(state, placed(batch, "data"))
    assert mode == "bare" or step.last_report.origin.phase == "backward", step.last_report
    return max(peaks) / 2**20
