"""The gradient of an ODE that is forced through jnp.interp with a repeated knot, under vmap."""

import jax
import jax.numpy as jnp
from jax.experimental.ode import odeint

SOURCE = "https://github.com/patrick-kidger/diffrax/issues/630"
EXPECT = None


def final(forcing):
    knots = jnp.array([0.0, 0.5, 0.5, 1.0])

    def field(y, t, f):
        return jnp.interp(t, knots, f) - y

    return odeint(field, 1.0, jnp.array([0.0, 1.0]), forcing, rtol=1e-4, atol=1e-4)[-1]


def step(forcings):
    return jax.vmap(jax.value_and_grad(final))(forcings)


def good():
    return (jnp.arange(8.0).reshape(2, 4),)
