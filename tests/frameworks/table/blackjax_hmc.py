import sys

import blackjax
import jax
import jax.numpy as jnp


def log_density(x):
    return jnp.sum(jnp.log(x) - x)  # culprit


# The steps are long, so that many proposals leave the support and are rejected.
kernel = blackjax.hmc(log_density, 1.5, jnp.ones(2), 3)
init, step = jax.jit(kernel.init), jax.jit(kernel.step)
state = init(jnp.full(2, -1.0 if "faulty" in sys.argv else 1.0))
rejected = 0
for key in jax.random.split(jax.random.key(0), 30):
    state, info = step(key, state)
    rejected += bool(jnp.isnan(info.energy))
print(state.position, rejected)
assert rejected
