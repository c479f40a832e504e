"""Labels run from 1 to the number of classes. The loss looks up the last one past the end."""

import jax
import jax.numpy as jnp
import optax

SOURCE = "https://github.com/google-deepmind/optax/issues/1185"
EXPECT = {"kind": "nan", "phase": "forward"}
CAUSES = ["index_out_of_range"]


def loss(weights, features, labels):
    logits = features @ weights
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()  # culprit


def step(weights, features, labels):
    return jax.value_and_grad(loss)(weights, features, labels)


def good():
    return jnp.ones((2, 3)), jnp.arange(8.0).reshape(4, 2), jnp.array([0, 1, 2, 1])


def bad():
    weights, features, labels = good()
    return weights, features, labels + 1
