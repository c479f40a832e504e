"""The primitives for which numpy gives XLA's very bits, so that a replay need not compile them.

They move data, or count. Float arithmetic and comparisons are not here: XLA takes tiny numbers for
0, and rounds in its own way.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from nanguard._arrays.predicates import is_discrete, is_inexact
from nanguard._program.ir import Op

Shortcut = Callable[..., np.ndarray]


def _broadcast(x: np.ndarray, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    result = np.empty(shape, x.dtype)
    result[...] = x.reshape([sizes.get(axis, 1) for axis in range(len(shape))])
    return result


def _reshape(x: np.ndarray, *, new_sizes: Any, dimensions: Any, **_: Any) -> np.ndarray:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _slice(x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    return np.where(which, cases[-1], cases[0])


_MOVING: dict[str, Shortcut] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "copy": lambda x: x,
    "reshape": _reshape,
    "select_n": _select,
    "slice": _slice,
    "squeeze": lambda x, *, dimensions: x.squeeze(tuple(dimensions)),
    "stop_gradient": lambda x: x,
    "transpose": lambda x, *, permutation: x.transpose(permutation),
}
_COUNTING: dict[str, Shortcut] = {
    "add": np.add,
    "and": np.bitwise_and,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "ne": np.not_equal,
    "not": np.invert,
    "or": np.bitwise_or,
    "sub": np.subtract,
}


def of(op: Op) -> Shortcut | None:
    """A function of numpy arrays that gives the operation's one result."""
    avals = [atom.aval for atom in (*op.inputs, *op.outputs)]
    if len(op.outputs) != 1 or not all(map(_is_ordinary, avals)):
        return None
    if op.substitute is not None:
        return _MOVING["copy"] if op.hands_over else None
    if op.name == "select_n" and avals[0].dtype != bool:
        return None
    if op.name in _MOVING:
        return functools.partial(_MOVING[op.name], **op.params)
    counts = all(is_discrete(aval) and aval.dtype.kind in "biu" for aval in avals)
    if op.name == "convert_element_type" and (counts or avals[0].dtype == avals[1].dtype):
        return lambda x: x.astype(avals[1].dtype, copy=False)
    return _COUNTING.get(op.name) if counts else None


def operands(op: Op, values: Sequence[Any]) -> list[np.ndarray] | None:
    """None if the user put one of them on a device of their choice, where results must stay."""
    if any(type(x) is not np.ndarray and isinstance(x, jax.Array) and x.committed for x in values):
        return None
    return [np.asarray(x, atom.aval.dtype) for x, atom in zip(values, op.inputs, strict=True)]


def _is_ordinary(aval: Any) -> bool:
    is_array = type(aval) is jax.core.ShapedArray and (is_inexact(aval) or is_discrete(aval))
    return is_array and aval.sharding.mesh.empty
