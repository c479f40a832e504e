"""How far an array is from another, in the 2-norm."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nanguard._arrays.predicates import is_in_host_memory, is_key

_CHUNK = 1 << 16


def distance(found: Any, true: Any, *, sampled: bool = False) -> float:
    """Over the elements that are finite in `true`. Infinite if one of those is not in `found`.

    If `sampled`, a large array's distance is estimated from some of its elements.
    """
    if is_key(true):
        return 0.0
    if not (is_in_host_memory(found) and is_in_host_memory(true)):
        return float(np.asarray(_on_device(found, true)))
    found, true = np.broadcast_arrays(np.asarray(found), np.asarray(true))
    stride = true.size // _CHUNK | 1 if sampled else 1
    found, true, total = found.reshape(-1)[::stride], true.reshape(-1)[::stride], 0.0
    dtype = np.complex128 if true.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        for start in range(0, true.size, _CHUNK):
            x, y = (array[start : start + _CHUNK].astype(dtype) for array in (found, true))
            if not math.isfinite(squares := np.vdot(x := x - y, x).real):
                squares = np.vdot(x := x[np.isfinite(y)], x).real
            total += squares
    return math.inf if math.isnan(total) else math.sqrt(total * stride)


def size(x: Any) -> float:
    return distance(np.zeros((), np.float32), x)


@jax.jit
def _on_device(found: Any, true: Any) -> Any:
    dtype = jnp.promote_types(true.dtype, np.float32)
    gaps = jnp.where(jnp.isfinite(true), jnp.abs(found.astype(dtype) - true.astype(dtype)), 0)
    largest = gaps.max(initial=0)  # or the squares could leave the range
    norm = largest * jnp.sqrt(jnp.sum((gaps / jnp.where(largest == 0, 1, largest)) ** 2))
    return jnp.where(jnp.isfinite(largest), norm, jnp.inf)


def shares_of(errors: Sequence[float]) -> list[float]:
    """Independent errors add up as their squares do. If all are 0, so are their shares."""
    if (largest := max(errors, default=0)) in (0, math.inf):
        weights = [float(x == math.inf) for x in errors]
    else:
        weights = [(x / largest) ** 2 for x in errors]
    return [x / (sum(weights) or 1) for x in weights]
