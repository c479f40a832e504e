"""With a small concentration a Dirichlet draw underflows to exactly 0, where its own density is
infinite."""

import jax
import jax.numpy as jnp
from jax.scipy.stats import dirichlet

SOURCE = "https://github.com/genjax-community/genjax/issues/1458"
EXPECT = {"kind": "inf", "phase": "forward"}
CAUSES = ["pole", "library_gave_up"]


def step(key, concentration):
    shares = jax.random.dirichlet(key, concentration)
    return shares, dirichlet.logpdf(shares, concentration)  # culprit


def good():
    return jax.random.key(0), jnp.full(8, 2.0)


def bad():
    return jax.random.key(0), jnp.full(8, 1e-3)
