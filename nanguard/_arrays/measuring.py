"""Counts and finite moments of one block of numbers, computed where the block lives."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_HOST_CHUNK = 1 << 18


class Moments(NamedTuple):
    """`mean` and `variance` are in units of `2 ** exponent`, so that neither can overflow."""

    nan: int = 0
    posinf: int = 0
    neginf: int = 0
    finite: int = 0
    first_bad: int = -1  # a flat index
    min: float = math.inf
    max: float = -math.inf
    exponent: int = 0
    mean: float = 0.0
    variance: float = 0.0


def of_block(block: Any) -> Moments:
    """Measure a numpy array, or a JAX array on one device."""
    if isinstance(block, jax.Array) and block.size and not _cheaper_on_host(block):
        return _of_device_block(block)
    flat = np.asarray(block).reshape(-1)
    starts = range(0, flat.size, _HOST_CHUNK)
    return merge(_of_host_chunk(flat[start : start + _HOST_CHUNK], start) for start in starts)


def merge(parts: Iterable[Moments]) -> Moments:
    parts = list(parts)
    total = Moments(
        nan=sum(part.nan for part in parts),
        posinf=sum(part.posinf for part in parts),
        neginf=sum(part.neginf for part in parts),
        finite=sum(part.finite for part in parts),
        first_bad=min((part.first_bad for part in parts if part.first_bad >= 0), default=-1),
    )
    parts = [part for part in parts if part.finite]
    if not parts:
        return total
    exponent = max((part.exponent for part in parts if part.min or part.max), default=0)
    weights = np.array([part.finite / total.finite for part in parts])
    means = np.array([math.ldexp(p.mean, p.exponent - exponent) for p in parts])
    variances = np.array([math.ldexp(p.variance, 2 * (p.exponent - exponent)) for p in parts])
    mean = float(weights @ means)
    return total._replace(
        min=min(part.min for part in parts),
        max=max(part.max for part in parts),
        exponent=exponent,
        mean=mean,
        variance=float(weights @ (variances + (means - mean) ** 2)),
    )


def unscale(value: float, exponent: int) -> float:
    """`value * 2 ** exponent`, held to the largest float (a complex magnitude can pass it)."""
    try:
        return math.ldexp(value, exponent)
    except OverflowError:
        return math.copysign(np.finfo(np.float64).max, value)


def _cheaper_on_host(block: jax.Array) -> bool:
    """numpy reads host memory in place and in chunks, with nothing to compile."""
    platform = next(iter(block.devices())).platform
    has_no_bits = platform == "tpu" and block.dtype == np.float64  # see `reductions.two_words`
    return block.sharding.memory_kind == "pinned_host" or platform == "cpu" or has_no_bits


def _classify(xp: Any, parts: list[Any]) -> tuple[Any, Any, Any]:
    """Masks of NaN, +Inf and finite elements, given a number's real and imaginary parts."""
    real, imag = parts[0], parts[-1]
    nan = xp.isnan(real) | xp.isnan(imag)
    posinf = ~nan & ((real == math.inf) | (imag == math.inf))
    return nan, posinf, xp.isfinite(real) & xp.isfinite(imag)


def _counts(size: int, nan: Any, posinf: Any, finite: Any, first_bad: Any) -> Moments:
    nan, posinf, finite = int(nan), int(posinf), int(finite)
    first_bad = int(first_bad) if finite < size else -1
    return Moments(nan, posinf, size - nan - posinf - finite, finite, first_bad)


def _of_host_chunk(chunk: np.ndarray, start: int) -> Moments:
    with np.errstate(all="ignore"):
        parts = [chunk.real, chunk.imag] if chunk.dtype.kind == "c" else [chunk]
        parts = [part if part.itemsize >= 4 else part.astype(np.float32) for part in parts]
        masks = _classify(np, parts)
        nan, posinf, count = map(np.count_nonzero, masks)
        counts = _counts(chunk.size, nan, posinf, count, start + masks[2].argmin())
        if not counts.finite:
            return counts
        parts = [part[masks[2]].astype(np.float64) for part in parts]
        exponent = math.frexp(max(np.abs(part).max() for part in parts))[1]
        scaled = [np.ldexp(part, -exponent) for part in parts]
        values = np.hypot(*scaled) if len(parts) == 2 else scaled[0]
        exact = np.hypot(*parts) if len(parts) == 2 else parts[0]
        low, high = np.nan_to_num([exact.min(), exact.max()]).tolist()
        mean, variance = float(values.mean()), float(values.var())
    return counts._replace(min=low, max=high, exponent=exponent, mean=mean, variance=variance)


def _of_device_block(block: jax.Array) -> Moments:
    counts, (low, high), exponent, mean, variance = jax.device_get(_device_kernel(block))
    moments = _counts(block.size, *counts)
    if not moments.finite:
        return moments
    low, high, exponent = float(low), float(high), int(exponent)
    if block.dtype.kind == "c":
        low, high = unscale(low, exponent), unscale(high, exponent)
    return moments._replace(
        min=low, max=high, exponent=exponent, mean=float(mean), variance=float(variance)
    )


@jax.jit
def _device_kernel(block: jax.Array) -> tuple[Any, ...]:
    """Works on the bits, because some devices read subnormal numbers as zero."""
    parts = [block.real, block.imag] if block.dtype.kind == "c" else [_widen(block)]
    nan, posinf, finite = _classify(jnp, parts)
    count = finite.sum(dtype=jnp.uint32)
    scaled, exponent = _normalise([jnp.where(finite, part, 0) for part in parts])
    values = jnp.hypot(*scaled) if len(parts) == 2 else scaled[0]
    extremes = _extremes(values if len(parts) == 2 else parts[0], finite)
    divisor = count.astype(values.dtype)
    rough_mean = values.sum() / divisor
    offsets = jnp.where(finite, values - rough_mean, 0)
    correction = offsets.sum() / divisor  # the rounding error of the first sum
    variance = jnp.maximum((offsets**2).sum() / divisor - correction**2, 0)
    counts = nan.sum(dtype=jnp.uint32), posinf.sum(dtype=jnp.uint32), count, finite.argmin()
    return counts, extremes, exponent, rough_mean + correction, variance


def _widen(x: jax.Array) -> jax.Array:
    if x.dtype == jnp.bfloat16:  # a cast could flush its subnormals
        return (x.view(jnp.uint16).astype(jnp.uint32) << 16).view(jnp.float32)
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))


def _normalise(parts: list[jax.Array]) -> tuple[list[jax.Array], jax.Array]:
    """Divide finite floats by the power of two that brings the largest below 2."""
    dtype = parts[0].dtype
    digits, bias = jnp.finfo(dtype).nmant, jnp.finfo(dtype).maxexp - 1
    words = [_bits(part) for part in parts]
    fields = [(word >> digits) & (2 * bias + 1) for word in words]
    top = jnp.maximum(jnp.maximum(fields[0].max(), fields[-1].max()), 1)
    scaled = []
    for word, field in zip(words, fields, strict=True):
        significand = (word & ((1 << digits) - 1)) | (jnp.minimum(field, 1) << digits)
        unit_field = jnp.maximum(jnp.maximum(field, 1) - top - digits + bias, 0)
        unit = lax.bitcast_convert_type(unit_field << digits, dtype)
        scaled.append(jnp.where(word < 0, -significand, significand).astype(dtype) * unit)
    return scaled, top - bias


def _extremes(x: jax.Array, finite: jax.Array) -> list[jax.Array]:
    limits = jnp.iinfo(_bits(x).dtype)

    def flip(word: jax.Array) -> jax.Array:  # its own inverse; makes the words sort as floats do
        return jnp.where(word < 0, word ^ limits.max, word)

    keys = flip(_bits(x))
    ends = jnp.where(finite, keys, limits.max).min(), jnp.where(finite, keys, limits.min).max()
    return [lax.bitcast_convert_type(flip(end), x.dtype) for end in ends]
