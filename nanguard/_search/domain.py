"""The values that each leaf may take: those that look like the example's."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from nanguard._arrays.predicates import is_inexact
from nanguard._arrays.statistics import largest_finite
from nanguard._errors import UsageError

_REACH = 100  # times the example's largest magnitude
_DEPTH = 1e12  # what is so many times smaller is as good as 0, and no data holds it


@dataclasses.dataclass(eq=False)
class Leaf:
    """One array that the search may change. Its values are floats that the dtype of `stored` holds.

    Attributes:
        position: Among the program's inputs.
        low: With `high`, the bounds of its elements; of their magnitudes, if they are complex.
        row_norm: 1 if its rows sum to 1, 2 if they have length 1, or else None.
    """

    path: str
    position: int
    stored: np.ndarray
    low: float
    high: float
    is_whole: bool
    row_norm: int | None = None
    is_symmetric: bool = False

    @functools.cached_property
    def example(self) -> np.ndarray:
        return _wide(self.stored)

    @functools.cached_property
    def scale(self) -> float:
        return largest_finite(self.example) or 1.0

    def fitted(self, x: np.ndarray) -> np.ndarray | None:
        """The array of the domain that is most like `x`, or None. Written NaN and Inf stay."""
        example = self.example
        if (is_nan := np.isnan(x)).any():
            x = np.where(is_nan, example, x)
        if self.is_symmetric:
            is_changed = x != example
            is_source = np.where(is_changed == is_changed.mT, np.tri(x.shape[-1]), is_changed)
            x = np.where(is_source, x, x.mT)
        x = self._bounded(np.where((np.abs(x) < self.scale / _DEPTH) & (x != example), 0, x))
        if self.row_norm:
            norms = np.linalg.norm(x, self.row_norm, axis=-1, keepdims=True)
            x = np.where((x != example).any(-1, keepdims=True), x / norms, x)
            is_asymmetric = self.is_symmetric and (x != x.mT).any()
            if is_asymmetric or not np.allclose(x, self._bounded(x), atol=0):
                return None
        if self._has_non_finite:
            x = np.where(np.isfinite(example), x, example)
        return _wide(x.astype(self.stored.dtype))

    @functools.cached_property
    def _has_non_finite(self) -> bool:
        return not np.isfinite(self.example).all()

    def _bounded(self, x: np.ndarray) -> Any:
        if np.iscomplexobj(x):
            return x * np.minimum(self.high / np.abs(x), 1)
        return np.clip(np.rint(x) if self.is_whole else x, self.low, self.high) + 0.0  # no -0.0


# The leaves that differ from the example.
Point = Mapping[Leaf, np.ndarray]


def differs(leaf: Leaf, x: np.ndarray) -> np.ndarray:
    """Which elements are not the example's."""
    return np.asarray((x != leaf.example) & ~np.isnan(x))


def with_leaves(point: Point, changes: Point) -> Point | None:
    """None if a change cannot be brought into the domain."""
    result = dict(point)
    for leaf, x in changes.items():
        if (fitted := leaf.fitted(x)) is None:
            return None
        result[leaf] = fitted
        if not differs(leaf, fitted).any():
            del result[leaf]
    return dict(sorted(result.items(), key=lambda item: item[0].position))


def leaf_for(
    path: str, position: int, stored: np.ndarray, within: tuple[float, float] | None
) -> Leaf:
    x = _wide(stored)
    finite = (np.abs(x) if np.iscomplexobj(x) else x)[np.isfinite(x)]
    low, high, is_whole = _default_bounds(finite, stored.dtype)
    if within is not None:
        low, high = _given_bounds(within, largest_finite(x), stored.dtype)
        is_whole = not is_inexact(stored)
        if ((finite < low) | (finite > high)).any():
            raise UsageError(
                f"within={within} leaves out the example: {path} goes from {finite.min():g} to "
                f"{finite.max():g}. Widen the range, or give an example inside it."
            )
    leaf = Leaf(path, position, stored, float(low), float(high), is_whole)
    if x.ndim and x.shape[-1] > 1:
        leaf.row_norm = _row_norm(x, stored.dtype) if is_inexact(stored) else None
        is_square = x.ndim > 1 and x.shape[-1] == x.shape[-2] and (x != x.flat[0]).any()
        leaf.is_symmetric = bool(is_square and np.allclose(x, x.mT, atol=0))
    return leaf


def _default_bounds(finite: np.ndarray, dtype: Any) -> tuple[float, float, bool]:
    least, largest = float(finite.min(initial=0)), float(finite.max(initial=0))
    if dtype == np.bool_ or (largest == 1 and np.isin(finite, (0, 1)).all()):
        return 0, 1, True
    if not jnp.issubdtype(dtype, jnp.inexact):
        return least, largest, True
    reach = _reach(max(-least, largest), dtype)
    return (
        (-reach, reach, False)
        if least < 0
        else (0, min(reach, 1) if largest <= 1 else reach, False)
    )


def _reach(largest: float, dtype: Any) -> float:
    if not jnp.issubdtype(dtype, jnp.inexact):
        return _REACH * largest or 1
    info = jnp.finfo(dtype)
    reach = np.asarray(min(_REACH * largest or 1, float(info.max)))
    rounded = reach.astype(info.dtype)
    return float(rounded if float(rounded) <= reach else np.nextafter(rounded, rounded * 0))


def _given_bounds(within: tuple[float, float], largest: float, dtype: Any) -> tuple[float, float]:
    """As the dtype holds them. An open end goes as far as it would by default."""
    reach = _reach(max(largest, largest_finite(np.array(within))), dtype)
    low, high = (x if np.isfinite(x) else np.copysign(reach, x) for x in within)
    if not jnp.issubdtype(dtype, jnp.inexact):
        least, most = (0, 1) if dtype == np.bool_ else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
        return max(np.ceil(low), least), min(np.floor(high), most)
    info = jnp.finfo(dtype)
    sizes = np.clip(np.abs([low, high]), float(info.tiny), float(info.max)).astype(info.dtype)
    low, high = np.sign([low, high]) * sizes.astype(float)
    return low, high


def _row_norm(x: np.ndarray, dtype: Any) -> int | None:
    tolerance = max(1e-5, 2 * float(jnp.finfo(dtype).eps))
    for order in (1, 2) if np.isrealobj(x) and (x >= 0).all() else (2,):
        if np.allclose(np.linalg.norm(x, order, axis=-1), 1, rtol=0, atol=tolerance):
            return order
    return None


def _wide(x: np.ndarray) -> np.ndarray:
    x = np.asarray(x)
    return x.astype(
        np.float32 if x.itemsize < 4 else np.promote_types(x.dtype, np.float32), copy=False
    )
