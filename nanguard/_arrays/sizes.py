"""For `history=`: each leaf's largest magnitude and root mean square."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nanguard._arrays.predicates import in_device_memory

_SMALL, _LARGE = 1 << 14, 1 << 17


def measure(leaves: Sequence[Any]) -> jax.Array:
    """One row per leaf: its largest magnitude, and its root mean square."""
    groups: dict[object, list[int]] = {}
    for i, leaf in enumerate(leaves):  # small ones of one type share their kernels
        groups.setdefault(jax.typeof(leaf) if jnp.size(leaf) <= _SMALL else i, []).append(i)
    if not groups:
        return jnp.zeros((0, 2))
    leaves = lax.optimization_barrier(list(map(in_device_memory, leaves)))  # as for the screen
    rows = [
        jax.vmap(_measure)(jnp.stack([leaves[i] for i in group]))
        if group[1:]
        else _measure(leaves[group[0]])[None]
        for group in groups.values()
    ]
    return jnp.concatenate(rows)[np.argsort(np.concatenate(list(groups.values())))]


def measure_in_place(leaves: Sequence[Any]) -> list[Any]:
    return [_measure(leaf) for leaf in leaves]


@jax.jit
def _measure(x: Any) -> jax.Array:
    x = jnp.abs(x) if x.dtype.kind == "c" else x.astype(jnp.float32) if x.itemsize < 4 else x
    peak = jnp.abs(x).max(initial=0)

    def rms_in(unit: Any) -> jax.Array:
        return unit * jnp.sqrt(jnp.square(x * (1 / unit)).sum() / float(max(x.size, 1)))

    def scaled_rms() -> jax.Array:  # keeps the squares in range
        return rms_in(jnp.clip(peak, 1e-30, 1e30 if x.dtype == jnp.float32 else 1e300))

    if x.size < _LARGE or jax.default_backend() != "cpu":  # elsewhere a `cond` stalls the queue
        rms = scaled_rms()
    else:  # without a scale it is three times as fast
        rms = lax.cond((peak > 1e-12) & (peak < 1e12), lambda: rms_in(1), scaled_rms)
    return jnp.stack([jnp.where(jnp.isnan(rms), rms, peak), rms])  # `max` can drop NaN
