"""Pairs at distance 0 are left out of an energy with where(). The diagonal is made safe, but two
particles coincide, and the root is differentiated there."""

import jax
import jax.numpy as jnp

SOURCE = "https://github.com/jax-ml/jax/issues/3407"
EXPECT = {"phase": "backward"}
CAUSES = ["masked_gradient"]


def energy(positions):
    squared = jnp.sum((positions[:, None] - positions) ** 2, -1) + jnp.eye(len(positions))
    distance = jnp.sqrt(squared)  # culprit
    return jnp.sum(jnp.where(squared > 0, (distance - 1) ** 2, 0.0))


def step(positions):
    return jax.value_and_grad(energy)(positions)


def good():
    return (jnp.array([[0.0, 0.0], [1.0, 0.5], [2.0, -1.0], [0.3, 3.0]]),)


def bad():
    return (good()[0].at[3].set(good()[0][1]),)
