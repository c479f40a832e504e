"""The operations that compute a screen.

The plain way reads each result back from memory, behind a barrier. A step's screen can do better
for an *update*: the results that one elementwise kernel computes, such as a weight and its moments.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nanguard._arrays.predicates import in_device_memory, is_inexact, raw

Condition = Literal["finite", "not NaN", "nothing", "digest"]
Updates = Sequence[Sequence[int]]  # positions of leaves. Those of one update have one type
_Part = tuple[jax.Array, Condition]

# Small leaves of one type are merged elementwise and reduced once, which saves kernels. Large ones
# are not, since two of one shape may be sharded differently.
_GROUP_SIZE = 64
_SMALL = 1 << 14

_BAD_DIGEST = 255
_WEIGHT = 38  # it shares no factor with 255, and no few last bits of two arrays cancel under it


def screen(leaves: Sequence[Any], checks: Sequence[Condition]) -> jax.Array:
    return screen_of_step(dict(enumerate(zip(leaves, checks, strict=True))))


def screen_of_step(
    leaves: Mapping[int, _Part], digested: Updates = (), unstored: Updates = ()
) -> jax.Array:
    """The leaves that are in no update are read back.

    Args:
        leaves: Each with its condition, by position.
        digested: Updates whose own kernel writes one more byte an element. Only that is read back.
        unstored: Updates that are computed inside a reduction, and are written nowhere.
    """
    parts = {i: (jnp.asarray(raw(x)), check) for i, (x, check) in leaves.items()}
    groups: list[list[_Part]] = []
    small: list[_Part] = []
    for update in digested:
        kind = jax.typeof(parts[update[0]][0])
        if kind.size > _SMALL and kind.memory_space == jax.memory.Space.Device:
            groups.append([(_digest(*zip(*map(parts.pop, update), strict=True)), "digest")])
    for update in unstored:
        if (group := [parts.pop(i) for i in update if i in parts]) and group[0][0].size > _SMALL:
            groups.append(group)
        else:
            small += group
    return _combined(groups + _by_type(small + _stored(list(parts.values()))))


def _stored(parts: list[_Part]) -> list[_Part]:
    """Or XLA may merge the screen's cast with the one that overflowed, and undo both."""
    arrays = lax.optimization_barrier(lax.stop_gradient([x for x, _ in parts]))
    return [(x, check) for x, (_, check) in zip(arrays, parts, strict=True)]


def _by_type(parts: list[_Part]) -> list[list[_Part]]:
    groups: dict[object, list[_Part]] = {}
    for position, (x, check) in enumerate(parts):
        groups.setdefault(jax.typeof(x) if x.size <= _SMALL else position, []).append((x, check))
    return [
        group[start : start + _GROUP_SIZE]
        for group in groups.values()
        for start in range(0, len(group), _GROUP_SIZE)
    ]


def _combined(groups: list[list[_Part]]) -> jax.Array:
    if not groups:
        return jnp.zeros(2, np.uint32)
    reduced = [_reduce(*zip(*group, strict=True)) for group in groups]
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
def _reduce(arrays: Sequence[Any], checks: Sequence[Condition]) -> tuple[jax.Array, jax.Array]:
    """One reduction of two values. On CPU, XLA would store the operand of each single one."""
    bad, words = _verdicts_and_words(arrays, checks)
    mixed = functools.reduce(lax.add, map(_mixed, words))
    return lax.reduce(
        (lax.convert_element_type(bad, np.uint32), mixed),
        (np.uint32(0), np.uint32(0)),
        lambda a, b: (lax.max(a[0], b[0]), a[1] + b[1]),  # GPUs cannot all-reduce with an `or`
        range(mixed.ndim),
    )


@functools.partial(jax.jit, static_argnums=1)
def _digest(arrays: Sequence[Any], checks: Sequence[Condition]) -> jax.Array:
    """The bits' remainder by 255, which any small change to one array changes."""
    bad, words = _verdicts_and_words(arrays, checks)
    total, *others = (_folded(word, 16) for word in words)
    for other in others:
        total = _folded(total * _WEIGHT + other, 16)
    remainder = _folded(_folded(_folded(total, 8), 8), 8)  # at most 255, which stands for 0
    digest = jnp.where(bad, _BAD_DIGEST, jnp.where(remainder == 255, 0, remainder))
    return lax.optimization_barrier(digest.astype(np.uint8))  # type: ignore[no-any-return]


def _folded(x: jax.Array, bits: int) -> jax.Array:
    """Smaller, with the same remainder by 255. XLA takes minutes to compile a large `lax.rem`."""
    return (x >> bits) + (x & (1 << bits) - 1)


def _verdicts_and_words(
    arrays: Sequence[jax.Array], checks: Sequence[Condition]
) -> tuple[jax.Array, list[jax.Array]]:
    """Elementwise: whether any array is bad there, and 32 bits for each array's value."""
    parts = [
        (x.astype(jnp.float32) if is_inexact(x) and x.dtype.itemsize < 4 else x, check)
        for array, check in zip(arrays, checks, strict=True)
        for x in ((array.real, array.imag) if array.dtype.kind == "c" else (array,))
    ]
    bad = functools.reduce(lax.bitwise_or, [_TESTS[check](x) for x, check in parts])
    return bad, [_word(x) for x, _ in parts]


_TESTS: dict[Condition, Callable[[jax.Array], jax.Array]] = {
    "finite": lambda x: ~lax.is_finite(x),
    "not NaN": lambda x: lax.ne(x, x),
    "nothing": lambda x: jnp.zeros_like(x, bool),
    "digest": lambda x: lax.eq(x, np.uint8(_BAD_DIGEST)),
}


def _word(x: jax.Array) -> jax.Array:
    if x.dtype.itemsize == 8:
        return lax.bitwise_xor(*two_words(x))
    if is_inexact(x):
        return lax.bitcast_convert_type(x, np.uint32)
    return lax.convert_element_type(x, np.uint32)


def two_words(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A 64-bit number's low and high bits. A TPU holds a float64 as the sum of two float32s."""
    if not is_inexact(x):
        return x.astype(np.uint32), (x >> 32).astype(np.uint32)
    return lax.platform_dependent(x, tpu=_two_floats, default=_two_halves)  # type: ignore[no-any-return]


def _two_halves(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return two_words(lax.bitcast_convert_type(x, np.uint64))  # two uint32s would not be fused


def _two_floats(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    high = lax.optimization_barrier(x.astype(np.float32))
    low = jnp.where(lax.is_finite(high), x - high.astype(x.dtype), 0).astype(np.float32)
    return low.view(np.uint32), high.view(np.uint32)


def _mixed(bits: jax.Array) -> jax.Array:
    """One-to-one but not linear, so that a last bit up here and one down there do not cancel."""
    bits ^= bits >> 16  # a widened bfloat16 has only zeros in its low half
    return bits * (2 * bits + 1)
