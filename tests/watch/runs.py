"""A small regression that a high rate makes diverge, and a scaled row makes spike."""

import jax
import jax.numpy as jnp
import numpy as np

import nanguard

TRUE_WEIGHTS = np.float32([1, -2, 3, 0.5])
CALM, HOT = 0.05, 40.0


def new_state():
    return {"w": jnp.zeros(4), "bias": jnp.zeros(()), "count": jnp.zeros((), int)}


def batch(number, scaled=(), by=300.0):
    random = np.random.default_rng(number)
    x = random.normal(size=(64, 4)).astype(np.float32)
    y = x @ TRUE_WEIGHTS + np.float32(5 + 0.1 * random.choice([-1, 1], 64))
    x[list(scaled)] *= by
    return {"x": x, "y": y}


def loss_of(weights, batch):
    return jnp.mean((batch["x"] @ weights["w"] + weights["bias"] - batch["y"]) ** 2)  # culprit


def step(state, batch, rate):
    weights = {key: state[key] for key in ("w", "bias")}
    loss, grads = jax.value_and_grad(loss_of)(weights, batch)
    new = jax.tree.map(lambda w, g: w - rate * g, weights, grads)
    return {**new, "count": state["count"] + 1}, loss


def train(step, count, *, hot=(), scaled=None, by=300.0, state=None, left_out=()):
    """`scaled` gives the bad rows of some steps."""
    state = new_state() if state is None else state
    for number in (number for number in range(count) if number not in left_out):
        data = batch(number, (scaled or {}).get(number, ()), by)
        state, _ = step(state, data, HOT if number in hot else CALM)
    nanguard.sync()
    return state


def _in_python(jitted):
    return lambda state, batch, rate: jitted(state, batch, rate)


def watched(route, **options):
    if route == "ahead of time":
        jitted = nanguard.watch(MAKERS["donating"](), **options)
        return jitted.lower(new_state(), batch(0), CALM).compile()
    return nanguard.watch(MAKERS[route](), **options)


MAKERS = {
    "jit": lambda: jax.jit(step),
    "donating": lambda: jax.jit(step, donate_argnums=0),
    "plain, donating": lambda: _in_python(jax.jit(step, donate_argnums=0)),
    "plain": lambda: _in_python(jax.jit(step)),
}
ROUTES = [*MAKERS, "ahead of time"]
