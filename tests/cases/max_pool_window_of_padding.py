"""Explicit padding as wide as the window gives windows that hold padding only. Flax pads a max
pool with -inf, and the convolution after it makes NaN. The good input is one row shorter."""

import flax.linen as nn
import jax
import jax.numpy as jnp

SOURCE = "https://github.com/CanReader/FastNN/issues/5"
EXPECT = {"phase": "forward"}
CAUSES = ["empty_reduction"]


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(3, (3,))(x))
        x = nn.max_pool(x, (3,), strides=(3,), padding=((0, 3),))  # culprit
        x = nn.Conv(2, (2,))(x)
        return x.mean(1)


def step(params, x):
    return Net().apply(params, x)


def arguments(length):
    x = jnp.sin(jnp.arange(2.0 * length)).reshape(2, length, 1)
    return Net().init(jax.random.key(0), x), x


def good():
    return arguments(8)


def bad():
    return arguments(9)
