"""A tanh policy corrects its density with log(1 - a^2), but takes the action after scaling it to
the environment's range."""

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm

SOURCE = "https://github.com/cpnota/autonomous-learning-library/issues/139"
EXPECT = {"kind": "nan", "phase": "forward"}
CAUSES = ["outside_domain"]


def log_density(mean, noise, scale):
    raw = mean + noise
    action = scale * jnp.tanh(raw)
    correction = jnp.log(1 - action**2 + 1e-6)  # culprit
    return jnp.sum(norm.logpdf(raw, mean) - correction)


def step(mean, noise, scale):
    return jax.value_and_grad(log_density)(mean, noise, scale)


def good():
    return jnp.array([0.1, 0.8, -0.2]), jnp.array([0.1, 0.3, 0.0]), jnp.float32(1.0)


def bad():
    return *good()[:2], jnp.float32(2.0)
