"""`find_failures` beside Hypothesis: on the test cases, and on trained models of a real size."""

import functools
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

SCORER = Path(__file__).parent.parent / "tests" / "cases" / "score_search.py"
Case = tuple[Callable[..., Any], tuple[Any, ...]]


class CNN(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.relu(nn.Conv(16, (3, 3))(images[..., None]))
        x = nn.relu(nn.Conv(32, (3, 3), strides=2)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


class Transformer(nn.Module):
    """Each row of pixels is a token. Its attention is written by hand, with no scale or shift."""

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.Dense(32)(images) + self.param("positions", nn.initializers.normal(), (8, 32))
        for _ in range(2):
            q, k, v = jnp.split(nn.Dense(96)(x), 3, axis=-1)
            self.sow("intermediates", "largest", (scores := q @ k.mT).max())
            weights = jnp.exp(scores)
            x += weights / weights.sum(-1, keepdims=True) @ v
            x += nn.Dense(32)(nn.gelu(nn.Dense(64)(nn.LayerNorm()(x))))
        return nn.Dense(10)(nn.LayerNorm()(x).mean(1))


def trained(model: nn.Module) -> Case:
    """The gradient step as a function of the images alone, and a batch of real digits.

    Training ends after 600 steps, or once an attention score passes 60. `exp` overflows at 89.
    """
    pixels, labels = load_digits(return_X_y=True)
    images, optimizer = np.float32(pixels.reshape(-1, 8, 8) / 16), optax.adam(5e-3)

    def loss(params: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
        log_probabilities = jnp.log(jax.nn.softmax(model.apply(params, images)))
        return -jnp.mean(log_probabilities * jax.nn.one_hot(labels, 10))

    @jax.jit
    def update(params: Any, state: Any, *batch: Any) -> Any:
        updates, state = optimizer.update(jax.grad(loss)(params, *batch), state)
        return optax.apply_updates(params, updates), state

    params = {"params": jax.jit(model.init)(jax.random.key(0), images[:1])["params"]}
    state, look = (
        optimizer.init(params),
        jax.jit(functools.partial(model.apply, mutable="intermediates")),
    )
    for rows in np.random.default_rng(0).integers(len(labels), size=(600, 64)):
        params, state = update(params, state, images[rows], labels[rows])
        if max(jax.tree.leaves(look(params, images[rows])[1]), default=0) > 60:
            break

    def step(images: jax.Array) -> Any:
        return jax.value_and_grad(loss)(params, images, labels[:16])

    return jax.jit(step), (jnp.asarray(images[:16]),)


MODELS = {"CNN on digits": CNN(), "transformer on digits": Transformer()}


def measure() -> dict[str, dict[str, str]]:
    sys.path.append(str(SCORER.parent))
    from score_search import by_hypothesis, by_nanguard

    tools = {"nanguard": by_nanguard, "hypothesis": by_hypothesis}
    rows = {"test cases": {name: _scored(name) for name in tools}}
    for name, model in MODELS.items():
        case = trained(model)
        rows[name] = {tool: _timed(search, case) for tool, search in tools.items()}
    return rows


def _scored(tool: str) -> str:
    done = subprocess.run([sys.executable, SCORER, "--tool", tool], capture_output=True, text=True)
    return done.stdout.splitlines()[-1].removeprefix(f"{tool}: ")


def _timed(search: Callable[..., list[Any]], case: Case) -> str:
    start = time.perf_counter()
    return f"found {len(search(*case))}, {time.perf_counter() - start:.0f} s"
