import jax
import jax.numpy as jnp
import numpy as np
from flax.training.dynamic_scale import DynamicScale

import nanguard
from tests.helpers import GOOD


def scaled_step(state, x):
    def loss(w):
        return jnp.sum(w.astype(jnp.float16) * x).astype(jnp.float32)

    scale, is_finite, value, grads = state["scale"].value_and_grad(loss)(state["w"])
    return {"w": state["w"] - 0.1 * grads, "scale": scale}, value, is_finite


def scaled_state():
    return {
        "w": jnp.ones(4),
        "scale": DynamicScale(fin_steps=jnp.int32(0), scale=jnp.float32(2**18)),
    }


def test_routine_overflow_under_dynamic_scale_is_no_failure():
    def step(state, x):
        new, loss, is_finite = scaled_step(state, x)
        return {**new, "w": jnp.where(is_finite, new["w"], state["w"])}, loss

    watched, state = nanguard.watch(jax.jit(step)), scaled_state()
    for _ in range(8):
        state, _ = watched(state, np.float16(GOOD))
    assert state["scale"].scale < 2**16
    assert (state["w"] < 1).all()


def test_skip_lets_the_loss_scale_fall():
    step, state = nanguard.watch(jax.jit(scaled_step), on_error="skip"), scaled_state()
    for _ in range(8):
        state, *_ = step(state, np.float16(GOOD))
    assert step.last_report is None
    assert (state["w"] < 1).all()
