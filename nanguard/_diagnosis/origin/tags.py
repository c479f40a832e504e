"""A tag says, for one element that is NaN or Inf, which birth it descends from.

Tags are unsigned integers, laid out so that the rules of blame are all a `minimum`: NaN comes
before Inf, a computed value before a written constant, and an early birth before a late one.

An integer or a boolean has a tag too, if a bad value decided it. There the `INF` bit means that the
decision was sound: `isnan(x)` and `inf > 1` give the right answer, and `nan > 1` has none.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

DTYPE = np.uint32

INF = DTYPE(1 << 30)  # this element is Inf, not NaN
WRITTEN = DTYPE(1 << 29)  # it was a constant in the user's source
LABEL = DTYPE(WRITTEN - 1)  # the bits that number the birth

UNREAD = LABEL  # the label of a constant, until an operation passes it on
ELSEWHERE = DTYPE(LABEL - 1)  # the label of every birth outside a replay's focus
UNSURE = DTYPE(LABEL - 2)  # it came through a primitive that could not be followed
CLEAN = DTYPE(2**32 - 1)


class Labels(NamedTuple):
    """The labels for a NaN and for an Inf that are born in an operation."""

    nan: Any
    inf: Any


def library_for(*arrays: Any) -> Any:
    """numpy if it can do the work, as it has nothing to compile; else `jax.numpy`."""
    for array in arrays:
        if type(array) is not np.ndarray and isinstance(array, jax.Array):
            return jnp
    return np


def where(condition: Any, x: Any, y: Any) -> Any:
    return library_for(condition, x, y).where(condition, x, y)


def minimum(x: Any, y: Any) -> Any:
    return library_for(x, y).minimum(x, y)


def is_inf(tag: Any) -> Any:
    return (tag >= INF) & (tag != CLEAN)


def of_source(value: Any, label: Any) -> Any:
    """Tag a value that has no operands: an argument or a constant."""
    xp = library_for(value)
    return where(xp.isnan(value), label, where(xp.isinf(value), label | INF, CLEAN))


def of_result(value: Any, inherited: Any, fresh: Labels) -> Any:
    """Tag a result, given the least tag that feeds each element."""
    xp = library_for(value, inherited, *fresh)
    # A written Inf is harmless until an operation makes NaN of it: that one is to blame.
    makes_nan = inherited >= INF | WRITTEN
    cause = xp.where(inherited & LABEL == UNREAD, fresh.nan | inherited & WRITTEN, inherited & ~INF)
    nan_tag = xp.where(makes_nan, fresh.nan, cause)
    inf_tag = xp.where(inherited == CLEAN, fresh.inf, cause) | INF
    return xp.where(xp.isnan(value), nan_tag, xp.where(xp.isinf(value), inf_tag, CLEAN))


def deciding(tag: Any) -> Any:
    """Without the constants: a comparison with one is what the code means to do."""
    return where(_is_constant(tag), CLEAN, tag)


def decided(tag: Any, by: Any) -> Any:
    """The tag of an element that a decision with the tag `by` picked.

    Any decision outranks a constant. One that is not sound also outranks an Inf, or a later NaN.
    """
    wins = ~_is_constant(by) & (_is_constant(tag) | ((by < INF) & (by < tag)))
    return where(wins, by & ~INF | tag & INF, tag)


def _is_constant(tag: Any) -> Any:
    """`CLEAN` counts as one."""
    return (tag & WRITTEN != 0) | (tag & LABEL == UNREAD)


def least(tag: Any) -> Any:
    """The best birth among the NaN elements, and among all bad ones; `CLEAN` if there is none."""
    xp = library_for(tag)
    births = xp.where(tag == CLEAN, CLEAN, tag & ~INF)
    of_nan, of_any = tag.min(initial=CLEAN), births.min(initial=CLEAN)
    return xp.stack([xp.where(of_nan < INF, of_nan, CLEAN), of_any])
