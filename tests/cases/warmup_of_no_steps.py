"""A schedule interpolates between boundaries that are shares of the run. In a short run the first
interval is empty, and its 0 / 0 survives the product with a one-hot choice."""

import jax.numpy as jnp

SOURCE = "https://github.com/google-deepmind/optax/issues/1403"
EXPECT = {"kind": "nan", "phase": "forward"}
CAUSES = ["pole"]


def step(weights, count, total):
    bounds = jnp.stack([0 * total, total // 10, total])
    levels = jnp.array([1e-4, 1e-2, 1e-6])
    share = (count - bounds[:-1]) / (bounds[1:] - bounds[:-1])  # culprit
    rates = levels[:-1] + share * (levels[1:] - levels[:-1])
    inside = (bounds[:-1] <= count) & (count < bounds[1:])
    return weights * (1 - jnp.dot(jnp.where(inside, 1.0, 0.0), rates))


def good():
    return jnp.ones(3), jnp.int32(0), jnp.int32(100)


def bad():
    return jnp.ones(3), jnp.int32(0), jnp.int32(5)
