import sys

import jax.numpy as jnp
import optimistix as optx


def residual(y, target):
    return jnp.log(y) - target  # culprit


start = jnp.array([20.0 if "faulty" in sys.argv else 2.0])
print(optx.root_find(residual, optx.Newton(1e-5, 1e-5), start, args=jnp.array([0.5])).value)
