import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nanguard
from nanguard._arrays import measuring
from tests.helpers import sharded

FLOATS = ["float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]


@pytest.fixture(params=["host", "device"])
def kernel(request, monkeypatch):
    """Only an accelerator uses the device kernel by itself."""
    if request.param == "device":
        monkeypatch.setattr(measuring, "_cheaper_on_host", lambda block: False)


def summary(x):
    (only,) = nanguard.summarize(x)
    return only


def test_counts_and_moments_cover_only_finite_elements(kernel):
    s = summary(jnp.array([[1, jnp.nan, 3], [jnp.inf, -jnp.inf, 8]]))
    assert (s.shape, s.rank, s.dtype, s.residency) == ((2, 3), 2, "float32", "cpu:0")
    assert (s.nan, s.posinf, s.neginf, s.finite, s.first_bad) == (1, 1, 1, 3, (0, 1))
    assert (s.min, s.max, s.mean, s.std) == pytest.approx((1, 8, 4, np.std([1, 3, 8])))


@pytest.mark.parametrize("dtype", FLOATS)
def test_values_at_the_limit_do_not_overflow(dtype, kernel):
    top = float(jnp.finfo(dtype).max)
    s = summary(jnp.asarray(np.array([top, top, top, -top]).astype(jnp.dtype(dtype))))
    assert (s.min, s.max, s.mean, s.std) == pytest.approx((-top, top, top / 2, top * 0.75**0.5))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_subnormals_are_not_read_as_zero(dtype, kernel):
    info = jnp.finfo(dtype)
    tiny = 2.0 ** (info.minexp - info.nmant)
    bits = np.array([1, 3], f"uint{info.bits}")
    s = summary(jnp.asarray(bits.view(jnp.dtype(dtype))))
    assert (s.min / tiny, s.max / tiny, s.mean / tiny) == pytest.approx((1, 3, 2))


def test_complex_numbers_are_described_by_magnitude(kernel):
    s = summary(jnp.array([3 + 4j, complex(0, math.nan), complex(-math.inf, 1), 1j]))
    assert (s.nan, s.neginf, s.finite) == (1, 1, 2)
    assert (s.min, s.max, s.mean) == pytest.approx((1, 5, 3))


def test_float64_at_its_limit():
    s = summary(np.array([1.7e308, -1.7e308]))
    assert (s.residency, s.mean, s.std) == ("host", 0, pytest.approx(1.7e308))


def test_empty_scalar_and_all_nan():
    assert (summary(jnp.zeros((0, 3))).finite, summary(jnp.zeros((0, 3))).min) == (0, None)
    assert (summary(2.5).rank, summary(2.5).mean, summary(2.5).std) == (0, 2.5, 0)
    assert (summary(jnp.full(3, jnp.nan)).nan, summary(jnp.full(3, jnp.nan)).mean) == (3, None)


def test_arrays_without_numbers_are_described_and_not_counted():
    gone = jnp.ones(2)
    gone.delete()
    leaves = [gone, jax.ShapeDtypeStruct((2,), jnp.float32), jax.random.key(0)]
    found = [(s.residency, s.finite) for s in nanguard.summarize(leaves)]
    assert found == [("deleted", None), ("abstract", None), ("cpu:0", None)]


def test_a_sharded_array_names_its_bad_shards(kernel):
    values = np.arange(8, dtype=np.float32)
    values[5] = np.nan
    s = summary(sharded(values))
    assert [(shard.device, shard.index) for shard in s.bad_shards] == [("cpu:2", "[4:6]")]
    assert s.first_bad == (5,)
    assert "data" in s.residency
    assert (s.mean, s.std) == pytest.approx((np.nanmean(values), np.nanstd(values)))


def test_pinned_host_memory():
    place = jnp.ones(1).sharding.with_memory_kind("pinned_host")
    s = summary(jax.device_put(np.float32([1, np.inf]), place))
    assert (s.residency, s.posinf) == ("cpu:0 pinned_host", 1)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(width=32, allow_subnormal=False), min_size=8, max_size=8))
def test_both_kernels_agree_with_numpy(values):
    block, exact = jnp.float32(values), np.float64(values)
    finite = exact[np.isfinite(exact)]
    for moments in (measuring.of_block(block), measuring._of_device_block(block)):
        assert (moments.nan, moments.finite) == (np.isnan(exact).sum(), finite.size)
        if finite.size:
            mean = measuring.unscale(moments.mean, moments.exponent)
            assert (moments.min, moments.max) == (finite.min(), finite.max())
            assert mean == pytest.approx(finite.mean(), abs=1e-6 * np.abs(finite).max())


def test_inspect_is_text_with_paths():
    text = nanguard.inspect({"w": jnp.array([1.0, jnp.nan])})
    assert "x['w']  float32[2]  rank 1  cpu:0" in text
    assert "1 NaN, 0 Inf, 1 finite" in text
