"""Both bounds lie far in one tail, so the two CDFs round to the same number and the normaliser is
log(0). Points outside the bounds get a -inf that is masked away."""

import jax.numpy as jnp
from jax.scipy.stats import norm

SOURCE = "https://github.com/pyro-ppl/numpyro/issues/1492"
EXPECT = {"kind": "inf", "phase": "forward"}
CAUSES = ["pole"]


def step(x, loc, scale):
    inside = (x > 2.0) & (x < 5.0)
    density = norm.logpdf(x, loc, scale) + jnp.log(inside.astype(x.dtype))
    mass = norm.cdf(5.0, loc, scale) - norm.cdf(2.0, loc, scale)  # culprit (either line)
    density = density - jnp.log(mass)  # culprit
    return jnp.sum(density, where=inside)


def good():
    return jnp.array([1.0, 2.5, 3.0, 4.0]), jnp.float32(0.0), jnp.float32(1.5)


def bad():
    return *good()[:2], jnp.float32(0.25)
