import sys

import jax.numpy as jnp
import optax
from flax import nnx


def loss(model, x):
    return jnp.log(jnp.sum(model(x) ** 2))  # culprit


@nnx.jit
def step(model, optimizer, x):
    optimizer.update(model, nnx.grad(loss)(model, x))


model = nnx.Linear(3, 3, use_bias=False, rngs=nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
for number in range(4):
    step(model, optimizer, jnp.ones((2, 3)) * (number != int(sys.argv[1])))
    print(model.kernel[...].tobytes().hex())
