"""For `history=`: each leaf's largest magnitude and root mean square."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_LARGE = 1 << 17


def measure(leaves: Sequence[Any]) -> jax.Array:
    """One row per leaf: its largest magnitude, and its root mean square."""
    return jnp.stack([_measure(leaf) for leaf in leaves]) if leaves else jnp.zeros((0, 2))


def measure_in_place(leaves: Sequence[Any]) -> list[Any]:
    return [_measure(leaf) for leaf in leaves]


@jax.jit
def _measure(leaf: Any) -> jax.Array:
    x = lax.optimization_barrier(leaf)  # as for the screen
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
