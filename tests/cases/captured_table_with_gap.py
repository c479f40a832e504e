"""A cooling table is built once, with numpy, and captured. One entry is NaN, which matters only
when a query falls next to it."""

import jax.numpy as jnp
import numpy as np

EDIT = "none"
SOURCE = "https://github.com/f0uriest/interpax/issues/160"
EXPECT = {"kind": "nan", "phase": "forward"}
CAUSES = ["bad_constant"]

KNOTS = np.arange(6.0, dtype=np.float32)
with np.errstate(invalid="ignore"):
    LOG_RATE = np.log(np.float32([1, 3, 8, -999, 20, 31]))  # culprit (either line)


def step(temperature):
    rate = jnp.exp(jnp.interp(temperature, KNOTS, LOG_RATE))  # culprit
    return temperature - 0.01 * rate


def good():
    return (jnp.array([0.5, 1.5, 4.5]),)


def bad():
    return (jnp.array([0.5, 3.2, 4.5]),)
