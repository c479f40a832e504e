import sys

import diffrax
import jax.numpy as jnp


def outflow(t, height, rate):
    return -rate * jnp.sqrt(height)  # culprit


solution = diffrax.diffeqsolve(
    diffrax.ODETerm(outflow),
    diffrax.Heun(),
    0,
    3.0,
    0.1,
    jnp.array(1.0),
    args=jnp.array(1.0 if "faulty" in sys.argv else 0.1),
    saveat=diffrax.SaveAt(steps=True),
    max_steps=64,
)
print(solution.ys[:4], solution.ys[-1])
