"""A backward sampler subtracts two covariances. At the fourth state the difference is not positive
definite, and the draw factorises it."""

import jax
import jax.numpy as jnp

SOURCE = "https://github.com/probml/dynamax/issues/320"
EXPECT = {"kind": "nan", "phase": "forward", "iterations": [3]}
CAUSES = ["singular_matrix"]


def step(keys, filtered, explained):
    def back(later, inputs):
        key, covariance, gain = inputs
        left = covariance - gain * jnp.ones((2, 2))
        state = jax.random.multivariate_normal(key, 0.9 * later, left)  # culprit
        return state, state

    return jax.lax.scan(back, jnp.zeros(2), (keys, filtered, explained), reverse=True)[1]


def good():
    keys = jax.random.split(jax.random.key(0), 6)
    return keys, jnp.tile(jnp.eye(2), (6, 1, 1)), jnp.full(6, 0.2)


def bad():
    keys, filtered, explained = good()
    return keys, filtered, explained.at[3].set(0.51)
