import sys

import equinox as eqx
import jax
import jax.numpy as jnp


def loss(model, x):
    return jnp.log(jnp.sum(model(x) ** 2))  # culprit


@eqx.filter_jit(donate="all")
def step(model, x):
    grads = eqx.filter_grad(loss)(model, x)
    return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, grads))


model = eqx.nn.MLP(
    3, 3, 8, 1, jnp.tanh, use_bias=False, use_final_bias=False, key=jax.random.key(0)
)
for number in range(4):
    model = step(model, jnp.ones(3) * (number != int(sys.argv[1])))
    print(model.layers[0].weight.tobytes().hex())
