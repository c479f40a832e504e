"""The primitives for which numpy gives XLA's very bits, so that a replay need not compile them.

They move data, or count. Float arithmetic and comparisons are not here: XLA takes tiny numbers for
0, and rounds in its own way.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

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


def _window(x: np.ndarray, starts: Sequence[Any], sizes: Sequence[int]) -> tuple[slice, ...]:
    """XLA moves a window that would stick out back inside."""
    firsts = (
        max(0, min(int(i), n - size)) for i, n, size in zip(starts, x.shape, sizes, strict=True)
    )
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _update_slice(x: np.ndarray, update: np.ndarray, *starts: Any) -> np.ndarray:
    result = x.copy()
    result[_window(x, starts, update.shape)] = update
    return result


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    return np.where(which, cases[-1], cases[0])


_MOVING: dict[str, Shortcut] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "dynamic_slice": lambda x, *starts, slice_sizes: x[_window(x, starts, slice_sizes)],
    "dynamic_update_slice": _update_slice,
    "reshape": _reshape,
    "rev": lambda x, *, dimensions: np.flip(x, tuple(dimensions)),
    "select_n": _select,
    "slice": _slice,
    "squeeze": lambda x, *, dimensions: x.squeeze(tuple(dimensions)),
    "stack": lambda *xs, axis: np.stack(xs, axis),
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
    "mul": np.multiply,
    "ne": np.not_equal,
    "not": np.invert,
    "or": np.bitwise_or,
    "sub": np.subtract,
}
_REDUCING = {"reduce_and": np.bitwise_and, "reduce_or": np.bitwise_or, "reduce_sum": np.add}


def of(op: Op) -> Shortcut | None:
    """A function of numpy arrays that gives the operation's one result."""
    avals = [atom.aval for atom in (*op.inputs, *op.outputs)]
    if op.record.family == "copy" or op.name == "sharding_constraint":
        return lambda x: x
    if op.substitute is not None or (op.name == "select_n" and avals[0].dtype != bool):
        return None
    if op.name in _MOVING:
        return functools.partial(_MOVING[op.name], **op.params)
    counts = all(aval.dtype.kind in "biu" for aval in avals)
    if op.name == "convert_element_type" and (counts or avals[0].dtype == avals[1].dtype):
        return lambda x: x.astype(avals[1].dtype, copy=False)
    if counts and op.name in _REDUCING:
        return lambda x: _REDUCING[op.name].reduce(x, tuple(op.params["axes"]), x.dtype)
    return _COUNTING.get(op.name) if counts else None
