import sys

import jax.numpy as jnp
import optax
from flax import nnx

model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)


@nnx.jit
def step(model, optimizer, x, mask):
    def loss(model):
        return ((model(x) ** 2).sum(-1) * mask).sum() / mask.sum()  # culprit

    value, grads = nnx.value_and_grad(loss)(model)
    optimizer.update(model, grads)
    return value


for i in range(4):
    mask = jnp.zeros(4) if "faulty" in sys.argv and i == 2 else jnp.ones(4)
    print(step(model, optimizer, jnp.ones((4, 3)), mask))
