import sys

import jax.numpy as jnp
from jax import grad, jit


def loss(w, x):
    return jnp.log(jnp.sum((x @ w) ** 2))  # culprit


@jit
def step(w, x):
    return w - 0.1 * grad(loss)(w, x), loss(w, x)


w = jnp.eye(3)
for number in range(4):
    w, value = step(w, jnp.ones((2, 3)) * (number != int(sys.argv[1])))
    print(value.tobytes().hex())
