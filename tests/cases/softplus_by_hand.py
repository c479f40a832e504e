"""A softplus switches to the identity for large arguments. The exponential that it no longer uses
still overflows, and the gradient goes through it."""

import jax
import jax.numpy as jnp

SOURCE = "https://github.com/jax-ml/jax/issues/22413"
EXPECT = {"kind": "inf"}
CAUSES = ["masked_gradient"]


def deviance(weights, features):
    margin = features @ weights
    grown = jnp.exp(margin)  # culprit
    return jnp.where(margin > 40, margin, jnp.log(1 + grown)).mean()


def step(weights, features):
    return weights - 0.01 * jax.grad(deviance)(weights, features)


def good():
    return jnp.array([1.0, 2.0]), jnp.array([[0.5, 1.0], [3.0, 20.0], [-1.0, 0.0]])


def bad():
    return jnp.array([1.0, 6.0]), good()[1]
