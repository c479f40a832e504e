import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.Dense(4, use_bias=False)(x)
        return hidden / jnp.abs(hidden).sum(-1, keepdims=True)  # culprit


def update(state, x):
    loss, grads = jax.value_and_grad(lambda p: (state.apply_fn(p, x)[:, 0] ** 2).mean())(
        state.params
    )
    return state.apply_gradients(grads=grads), loss


x = jnp.arange(1.0, 13.0).reshape(4, 3)
params = Encoder().init(jax.random.key(0), x)
state = TrainState.create(apply_fn=Encoder().apply, params=params, tx=optax.adam(1e-2))
step = jax.jit(update, donate_argnums=0).lower(state, x).compile()
for i in range(5):
    state, loss = step(state, x.at[1].set(0) if "faulty" in sys.argv and i == 3 else x)
    print(loss)
