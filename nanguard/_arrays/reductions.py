"""The operations that compute a screen."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nanguard._arrays.predicates import in_device_memory, is_inexact, raw

Condition = Literal["finite", "not NaN", "nothing"]

# Small leaves of one type are merged elementwise and reduced once, which saves kernels.
_GROUP_SIZE = 64
_SMALL = 1 << 14


def screen(leaves: Sequence[Any], checks: Sequence[Condition], barrier: bool = True) -> jax.Array:
    """Without the `barrier`, XLA may compute the leaves again as it screens, and store none."""
    leaves = [lax.stop_gradient(jnp.asarray(raw(leaf))) for leaf in leaves]
    if barrier:  # or XLA may merge the screen's cast with the one that overflowed, and undo both
        leaves = lax.optimization_barrier(leaves)
    groups: dict[tuple[object, Condition], list[jax.Array]] = {}
    for position, (leaf, check) in enumerate(zip(leaves, checks, strict=True)):
        for part in (leaf.real, leaf.imag) if leaf.dtype.kind == "c" else (leaf,):
            key = jax.typeof(part) if part.size <= _SMALL else position
            groups.setdefault((key, check), []).append(part)
    reduced = [
        _reduce(group[start : start + _GROUP_SIZE], check)
        for (_, check), group in groups.items()
        for start in range(0, len(group), _GROUP_SIZE)
    ]
    if not reduced:
        return jnp.zeros(2, np.uint32)
    flags = [lax.shift_left(bad, np.uint32(i % 30)) for i, (bad, _) in enumerate(reduced)]
    checksum = functools.reduce(lax.add, [checksum for _, checksum in reduced])
    return jnp.stack([functools.reduce(lax.bitwise_or, flags), checksum])


@functools.partial(jax.jit, static_argnums=1)
def fails(x: jax.Array, allow_inf: bool) -> jax.Array:
    """The screen's verdict on one value, for less to compile."""
    x = lax.stop_gradient(in_device_memory(x))
    if x.dtype.itemsize < 4:
        x = lax.optimization_barrier(x).astype(jnp.float32)
    return (jnp.isnan(x) if allow_inf else ~jnp.isfinite(x)).any()


@functools.partial(jax.jit, static_argnums=1)
def _reduce(parts: list[jax.Array], check: Condition) -> tuple[jax.Array, jax.Array]:
    """One reduction of two values. On CPU, XLA would store the operand of each single one."""
    if is_inexact(parts[0]) and parts[0].dtype.itemsize < 4:
        parts = [lax.convert_element_type(part, jnp.float32) for part in parts]
    bad = functools.reduce(lax.bitwise_or, [_TESTS[check](part) for part in parts])
    mixed = functools.reduce(lax.add, map(_mixed_bits, parts))
    return lax.reduce(
        (lax.convert_element_type(bad, np.uint32), mixed),
        (np.uint32(0), np.uint32(0)),
        lambda a, b: (a[0] | b[0], a[1] + b[1]),
        range(mixed.ndim),
    )


_TESTS: dict[Condition, Callable[[jax.Array], jax.Array]] = {
    "finite": lambda x: ~lax.is_finite(x),
    "not NaN": lambda x: lax.ne(x, x),
    "nothing": lambda x: jnp.zeros_like(x, bool),
}


def _mixed_bits(x: jax.Array) -> jax.Array:
    """One-to-one but not linear, so that a last bit up here and one down there do not cancel."""
    if x.dtype.itemsize < 4:
        bits = lax.convert_element_type(x, np.uint32)
    else:
        bits = lax.bitcast_convert_type(x, np.uint32)
    if x.dtype.itemsize == 8:
        bits = bits[..., 0] ^ bits[..., 1]
    bits ^= bits >> 16  # a widened bfloat16 has only zeros in its low half
    return bits * (2 * bits + 1)
