"""Place values are raised as int32, so the last one wraps to zero. The division is innocent."""

import jax.numpy as jnp

EDIT = "exact"
SOURCE = "https://github.com/jax-ml/jax/issues/8604"
EXPECT = {"phase": "forward"}
CAUSES = ["integer_overflow"]


def step(digits, base):
    places = base ** jnp.arange(1, digits.shape[-1] + 1)  # culprit
    digits = digits.astype(jnp.float32)
    return jnp.sum(digits / places, axis=-1)


def good():
    return jnp.array([[1, 2, 3, 4, 5, 6, 7, 8], [3, 1, 4, 1, 5, 2, 6, 5]]), jnp.int32(10)


def bad():
    return good()[0], jnp.int32(16)
