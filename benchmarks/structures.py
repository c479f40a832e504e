"""Small programs with one fault, in the structures that make real trainers slow to diagnose."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

Case = tuple[Callable[..., Any], tuple[Any, ...]]


def _weights(*sizes: int) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    shapes = itertools.pairwise(sizes)
    return [np.float32(random.normal(0, shape[0] ** -0.5, shape)) for shape in shapes]


def _network(weights: list[jax.Array], x: jax.Array) -> jax.Array:
    for w in weights:
        x = jnp.tanh(jax.nn.standardize(x) @ w)
    return x


def reinforcement() -> Case:
    """As Brax's PPO: under `pmap`, a simulator in an unroll in a loop of updates."""

    def simulate(angles: jax.Array, push: jax.Array) -> tuple[jax.Array, None]:
        for link in range(32):
            pull = jnp.sin(jnp.roll(angles, link % 3 + 1, -1) - angles)
            angles += 1e-3 * (pull + push) / (1 + jnp.abs(pull).sum(-1, keepdims=True))
        return angles + 0.01, None

    def update(state: Any, _: None) -> tuple[Any, jax.Array]:
        def act(angles: jax.Array, _: None) -> tuple[jax.Array, Any]:
            push = _network(state[0], angles)
            angles = lax.scan(lambda x, _: simulate(x, push), angles, length=2)[0]
            return angles, (angles, jnp.sqrt(0.5 - angles[:, 0]))

        angles, (seen, rewards) = lax.scan(act, state[1], length=16)
        grads = jax.grad(lambda w: (_network(w, seen)[..., 0] * rewards).mean())(state[0])
        weights = [w + 0.01 * g for w, g in zip(state[0], lax.pmean(grads, "i"), strict=True)]
        return (weights, angles), rewards.mean()

    state = jax.tree.map(lambda x: x[None], (_weights(4, 16, 4), np.float32(np.eye(8, 4) / 100)))
    return jax.pmap(lambda state: lax.scan(update, state, length=50), "i"), (state,)


def schedule() -> Case:
    """As Tunix: a learning rate that fails only compiled, where 1 - 3 / 3 is -3e-08."""

    def step(weights: Any, moments: Any, x: jax.Array, count: jax.Array) -> Any:
        grads = jax.grad(lambda w: (_network(w, x) ** 2).mean())(weights)
        updates, moments = optax.adam(1e-3 * jnp.sqrt(1 - count / 3)).update(grads, moments)
        return optax.apply_updates(weights, updates), moments

    weights = _weights(*[64] * 25)
    return jax.jit(step), (weights, optax.adam(1.0).init(weights), *_weights(8, 64), np.int32(3))


def sampler() -> Case:
    """As BlackJAX's NUTS: a `while` in a `while` in a `scan`, with a density that goes bad."""

    def draw(x: jax.Array, key_and_count: Any) -> tuple[jax.Array, jax.Array]:
        key, count = key_and_count
        energy = jax.value_and_grad(lambda x: jnp.sqrt(130.0 - count) * (x**2).sum() / 20)

        def leap(state: Any) -> Any:
            i, x, p = state
            p -= 0.05 * energy(x)[1]
            p -= 0.05 * energy(x := x + 0.1 * p)[1]
            return i + 1, x, p + 1e-3 * jax.random.normal(jax.random.fold_in(key, i), p.shape)

        def double(state: Any) -> Any:
            depth, *rest = state
            return depth + 1, *lax.while_loop(lambda s: s[0] < 2**depth, leap, (0, *rest))[1:]

        def goes_on(state: Any) -> jax.Array:
            return (state[0] < 5) & ~((state[1] - x) @ state[2] < 0)

        x = lax.while_loop(goes_on, double, (0, x, jax.random.normal(key, x.shape)))[1]
        return x, energy(x)[0]

    rows = jax.random.split(jax.random.key(0), 200), np.arange(200)
    return jax.jit(lambda x, rows: lax.scan(draw, x, rows)), (np.ones(8, np.float32), rows)


def fit() -> Case:
    """As GPJax: a scan of Adam updates through a Cholesky factor, from weakly typed parameters."""
    points, adam = np.linspace(0, 1, 32, dtype=np.float32), optax.adam(0.01)

    def loss(params: dict[str, jax.Array]) -> jax.Array:
        kernel = jnp.exp(-(((points[:, None] - points) / params["length"]) ** 2))
        factor = jnp.linalg.cholesky(kernel + (0.1 + jnp.sqrt(params["noise"])) * jnp.eye(32))
        whitened = jax.scipy.linalg.solve_triangular(factor, jnp.sin(points), lower=True)
        return whitened @ whitened / 2 + jnp.log(jnp.diag(factor)).sum()

    def update(state: Any, _: None) -> tuple[Any, jax.Array]:
        value, grads = jax.value_and_grad(loss)(state[0])
        updates, moments = adam.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    run = jax.jit(lambda params: lax.scan(update, (params, adam.init(params)), length=500))
    return run, ({"length": 0.5, "noise": 1.0},)


def scanned_layers() -> Case:
    """As MaxText: rematerialised layers in a scan that stacks their PRNG keys."""

    @jax.checkpoint
    def layer(x: jax.Array, weights_and_key: Any) -> tuple[jax.Array, jax.Array]:
        (attend, widen), key = weights_and_key
        x += jax.nn.softmax(jax.nn.standardize(x) @ attend @ x.T) @ x / 8
        keep = jax.random.bernoulli(key, 0.9, x.shape)
        return x + keep * jnp.log1p(x @ widen), jax.random.fold_in(key, 1)

    def loss(weights: Any, keys: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, keys = lax.scan(layer, x, (weights, keys))
        return (x**2).mean(), keys

    stack = np.stack(_weights(*[64] * 25))
    weights = stack, stack * np.float32(np.where(np.arange(24) == 17, 9, 1e-3))[:, None, None]
    arguments = weights, jax.random.split(jax.random.key(0), 24), *_weights(32, 64)
    return jax.jit(jax.value_and_grad(loss, has_aux=True)), arguments
