"""A running normaliser counts observations in int32. After two billion the count turns negative,
and so does the variance."""

import jax.numpy as jnp

SOURCE = "https://github.com/google-deepmind/mujoco_playground/issues/48"
EXPECT = {"phase": "forward"}
CAUSES = ["integer_overflow"]


def step(count, mean, summed_squares, batch):
    count = count + len(batch)  # culprit
    offset = batch - mean
    mean = mean + offset.sum(0) / count
    summed_squares = summed_squares + (offset * (batch - mean)).sum(0)
    return count, mean, summed_squares, jnp.sqrt(summed_squares / count)


def good():
    return jnp.int32(2**31 - 100), jnp.zeros(3), jnp.full(3, 2e9), jnp.ones((64, 3))


def bad():
    return jnp.int32(2**31 - 10), *good()[1:]
