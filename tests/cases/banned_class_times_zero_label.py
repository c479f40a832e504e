"""Classes that cannot occur get a logit of -inf. Their label is 0, and the cross-entropy multiplies
the two."""

import jax
import jax.numpy as jnp

SOURCE = "https://github.com/google-deepmind/optax/issues/896"
EXPECT = {"kind": "nan", "phase": "forward"}
CAUSES = ["mask"]


def step(logits, allowed, labels):
    log_probs = jax.nn.log_softmax(jnp.where(allowed, logits, -jnp.inf))
    return -jnp.sum(labels * log_probs)  # culprit


def good():
    return jnp.array([1.0, 2.0, 0.5]), jnp.ones(3, bool), jnp.array([0.3, 0.7, 0.0])


def bad():
    logits, allowed, labels = good()
    return logits, allowed.at[2].set(False), labels
