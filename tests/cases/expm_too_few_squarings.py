"""A fast-switching Markov chain is run for a long time. The answer is the stationary law, but
expm gives up and writes NaN once it needs more than max_squarings."""

import jax.numpy as jnp
from jax.scipy.linalg import expm

SOURCE = "https://github.com/jax-ml/jax/issues/13986"
EXPECT = {"kind": "nan", "phase": "forward"}
CAUSES = ["library_gave_up"]


def step(rates, start, horizon):
    generator = rates - jnp.diag(rates.sum(1))
    transition = expm(horizon * generator)  # culprit
    return start @ transition


def good():
    rates = jnp.array([[0.0, 40.0, 5.0], [10.0, 0.0, 30.0], [20.0, 2.0, 0.0]])
    return rates, jnp.array([1.0, 0.0, 0.0]), jnp.float32(0.5)


def bad():
    return *good()[:2], jnp.float32(2e4)
