"""The screen trips on exactly the bad values, and its checksum on any change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nanguard._arrays.screening import Selection

FLOATS = ["float16", "bfloat16", "float32", "float64", "complex64", "float8_e5m2"]


def screen(*leaves, **selection):
    named = lambda xs: [(f"x{i}", x) for i, x in enumerate(xs)]  # noqa: E731
    return np.asarray(jax.jit(lambda *xs: Selection(**selection).screen(named(xs)))(*leaves))


@pytest.fixture(autouse=True)
def wide_types():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize("dtype", FLOATS)
def test_only_nan_and_inf_trip_it(dtype):
    largest = jnp.full(20_000, jnp.finfo(dtype).max, dtype)
    assert not screen(largest, -largest)[0]
    assert screen(largest.at[-1].set(jnp.inf))[0]
    assert not screen(largest.at[-1].set(jnp.inf), allow_inf=True)[0]
    assert screen(largest.at[-1].set(jnp.nan), allow_inf=True)[0]


@pytest.mark.parametrize("dtype", [*FLOATS[:4], "int8", "int32", "int64"])
def test_the_checksum_sees_one_last_bit_and_two_that_would_cancel(dtype):
    x = np.ones(20_000, jnp.dtype(dtype))
    one, two = x.copy(), x.copy()
    one.view(f"u{x.itemsize}")[7] += 1
    two.view(f"u{x.itemsize}")[7] += 1
    two.view(f"u{x.itemsize}")[8] -= 1
    assert len({screen(leaf, ignore=["x0"])[1] for leaf in (x, one, two)}) == 3


def test_the_checksum_covers_keys_and_booleans():
    keys, flags = map(jax.random.key, (0, 0, 1)), (True, False, True)
    assert len({screen(key, flag)[1] for key, flag in zip(keys, flags, strict=True)}) == 3
