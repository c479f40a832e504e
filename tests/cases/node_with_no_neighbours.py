"""A graph layer takes the largest message that each node receives. One node receives none."""

import jax
import jax.numpy as jnp

SOURCE = "https://github.com/deepmodeling/deepmd-kit/pull/5715"
EXPECT = {"kind": "inf", "phase": "forward"}
CAUSES = ["empty_reduction"]


def step(weights, messages, receivers):
    pooled = jax.ops.segment_max(messages, receivers, num_segments=3)  # culprit
    return jnp.tanh(pooled @ weights).mean()


def good():
    weights = jnp.array([[1.0, -1.0], [-0.5, 2.0]])
    return weights, jnp.arange(10.0).reshape(5, 2), jnp.array([0, 0, 1, 2, 2])


def bad():
    return *good()[:2], jnp.array([0, 0, 2, 2, 2])
