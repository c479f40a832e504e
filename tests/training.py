"""A small Adam step with a fault that a row of zeros sets off."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

optimizer = optax.adam(1e-2)


def new_state():
    params = {"w": jnp.asarray(np.random.default_rng(0).normal(size=(4, 3)), jnp.float32)}
    return {"params": params, "opt": optimizer.init(params), "key": jax.random.key(0)}


def batch(number, poisoned=False):
    x = np.random.default_rng(number).normal(size=(8, 4)).astype(np.float32)
    if poisoned:
        x[3] = 0
    return {"x": x}


def loss(params, batch):
    hidden = batch["x"] @ params["w"]
    energy = jnp.sum(hidden * hidden, axis=-1)
    return jnp.mean(jnp.log(energy) ** 2)  # culprit


def step(state, batch):
    value, grads = jax.value_and_grad(loss)(state["params"], batch)
    updates, opt = optimizer.update(grads, state["opt"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "opt": opt, "key": jax.random.fold_in(state["key"], 1)}, value


def train(step, count, poisoned=()):
    state = new_state()
    for number in range(count):
        state, _ = step(state, batch(number, number in poisoned))
    return state
