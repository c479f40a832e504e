"""Missing targets are NaN, and nanmean leaves them out of the loss. The square was taken before
that, so its gradient is 0 * NaN."""

import jax
import jax.numpy as jnp

SOURCE = "https://github.com/jax-ml/jax/issues/9040"
EXPECT = {"kind": "nan", "input": "targets"}
CAUSES = ["masked_gradient"]


def loss(weights, features, targets):
    return jnp.nanmean((features @ weights - targets) ** 2)


def step(weights, features, targets):
    value, grads = jax.value_and_grad(loss)(weights, features, targets)
    return weights - 0.1 * grads, value


def good():
    return jnp.array([0.5, -1.0]), jnp.arange(10.0).reshape(5, 2), jnp.arange(5.0)


def bad():
    weights, features, targets = good()
    return weights, features, targets.at[2].set(jnp.nan)
