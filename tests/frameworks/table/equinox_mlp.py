import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

model = eqx.nn.MLP(2, 1, 4, 1, key=jax.random.key(0))
optimizer = optax.adam(1e-2)
opt_state = optimizer.init(eqx.filter(model, eqx.is_array))


@eqx.filter_jit
def step(model, opt_state, x, y):
    def loss(model):
        return jnp.mean((jax.vmap(model)(x)[:, 0] - jnp.sqrt(y)) ** 2)  # culprit

    value, grads = eqx.filter_value_and_grad(loss)(model)
    updates, opt_state = optimizer.update(grads, opt_state)
    return eqx.apply_updates(model, updates), opt_state, value


for i in range(4):
    y = jnp.full(3, 1.0 - i * ("faulty" in sys.argv))
    model, opt_state, value = step(model, opt_state, jnp.ones((3, 2)), y)
    print(value)
