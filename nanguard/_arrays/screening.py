"""The screen: one scalar that is finite only if every checked element is.

An exact screen is also finite whenever they all are. The other kind is three times as fast, and
can trip on finite values whose sum overflows.
"""

import contextlib
import dataclasses
import functools
import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nanguard._arrays import naming, statistics
from nanguard._arrays.predicates import is_deleted, is_inexact
from nanguard.report import ArraySummary

# The screen is a sum, because `max` can drop NaN. Scaled down, finite values cannot overflow it.
# A power of two would not do: XLA factors that out of the sum.
_SCALE = 1e-15
# Small leaves of one shape are added elementwise and reduced once, which saves kernels.
_GROUP_SIZE = 64
_SMALL = 1 << 14
_POLL_SECONDS = 5e-4

_let_others_run = getattr(os, "sched_yield", lambda: None)


@dataclasses.dataclass(frozen=True)
class Selection:
    """Which leaves are checked, and where Inf is legal."""

    ignore: Sequence[str] = ()
    allow_inf: bool | Sequence[str] = False

    def checks(self, path: str | None, leaf: Any) -> bool:
        if path is None or not is_inexact(leaf) or _is_unreduced(leaf):
            return False
        return not naming.matches(path, self.ignore)

    def allows_inf(self, path: str) -> bool:
        if isinstance(self.allow_inf, bool):
            return self.allow_inf
        return naming.matches(path, self.allow_inf)

    def select(self, leaves: Iterable[tuple[Any, Any]]) -> naming.NamedLeaves:
        return [(path, leaf) for path, leaf in leaves if self.checks(path, leaf)]

    def screen(self, leaves: Iterable[tuple[Any, Any]], *, exact: bool = True) -> jax.Array:
        checked = self.select(leaves)
        return screen([x for _, x in checked], [self.allows_inf(p) for p, _ in checked], exact)

    def passes(self, leaves: Iterable[tuple[Any, Any]]) -> bool:
        return math.isfinite(total(self.screen_in_place(leaves)))

    def is_violated_by(self, summary: ArraySummary) -> bool:
        has_inf = bool(summary.posinf or summary.neginf)
        return bool(summary.nan) or (has_inf and not self.allows_inf(summary.path))

    def confirm(self, leaves: Iterable[tuple[Any, Any]]) -> tuple[ArraySummary, ...]:
        """Count exactly, and summarise the leaves that fail."""
        summaries = (statistics.summarize_leaf(path, leaf) for path, leaf in self.select(leaves))
        return tuple(filter(self.is_violated_by, summaries))

    def screen_in_place(self, leaves: Iterable[tuple[Any, Any]]) -> list[Any]:
        """Screen concrete leaves, each where it lives. Abstract and deleted ones pass."""
        by_devices: dict[Any, list[tuple[Any, bool]]] = {}
        screens: list[Any] = []
        for path, leaf in self.select(leaves):
            if is_deleted(leaf):
                continue
            if isinstance(leaf, jax.Array) and leaf.sharding.memory_kind != "pinned_host":
                place = getattr(leaf.sharding, "mesh", leaf.sharding)
                by_devices.setdefault(place, []).append((leaf, self.allows_inf(path)))
            elif isinstance(leaf, jax.Array | np.ndarray | np.generic | float | complex):
                bad = np.isnan(leaf) if self.allows_inf(path) else ~np.isfinite(leaf)
                screens.append(math.nan if bad.any() else 0.0)
        with jax.debug_nans(False), jax.debug_infs(False), jax.set_mesh(None):
            return screens + [_compiled(*zip(*group, strict=True)) for group in by_devices.values()]


def _is_unreduced(leaf: Any) -> bool:
    """Such an array is a sum that has not been taken yet, so it has no elements to check."""
    sharding = getattr(getattr(leaf, "aval", leaf), "sharding", None)
    return bool(getattr(getattr(sharding, "spec", None), "unreduced", None))


def screen(leaves: Sequence[Any], allow_inf: Sequence[bool], exact: bool = True) -> jax.Array:
    """Reduce float and complex arrays to the screen. It also serves as a checksum."""
    groups: dict[Any, list[jax.Array]] = {}
    # Or XLA may merge the screen's cast or scale with the operation that overflowed, and undo it.
    leaves = lax.optimization_barrier([lax.stop_gradient(jnp.asarray(leaf)) for leaf in leaves])
    for position, (leaf, inf_is_legal) in enumerate(zip(leaves, allow_inf, strict=True)):
        for part in (leaf.real, leaf.imag) if leaf.dtype.kind == "c" else (leaf,):
            if part.dtype.itemsize < 4:
                part = lax.convert_element_type(part, jnp.float32)
            if inf_is_legal:
                part = jnp.where(jnp.isinf(part), 0, part)
            key = jax.typeof(part) if part.size <= _SMALL else position
            groups.setdefault(key, []).append(part)
    totals = [
        _sum(group[start : start + _GROUP_SIZE], exact)
        for group in groups.values()
        for start in range(0, len(group), _GROUP_SIZE)
    ]
    return _add(totals) if totals else jnp.float32(0)


def read(scalar: Any) -> Any:
    """Wait for a scalar and bring it to the host; `bool()` and `float()` are slower."""
    try:
        return np.asarray(scalar).item()
    except jax.errors.JaxRuntimeError:  # a transfer guard allows only explicit reads
        return jax.device_get(scalar).item()


class Reader:
    """Reads one step's screens. It polls while they come quickly, as waking from sleep is slow."""

    _patience = _POLL_SECONDS

    def __call__(self, scalar: Any) -> float:
        is_ready = scalar.is_ready
        if is_ready():
            return read(scalar)
        start = time.perf_counter()
        while not is_ready() and time.perf_counter() - start < self._patience:
            _let_others_run()
        value = read(scalar)
        self._patience = _POLL_SECONDS if time.perf_counter() - start < 2 * _POLL_SECONDS else 0.0
        return value


def total(screens: Iterable[Any]) -> float:
    return sum(map(read, screens), 0.0)


_compiled = jax.jit(screen, static_argnums=1)


@functools.partial(jax.jit, static_argnums=1)
def _sum(parts: list[jax.Array], scaled: bool) -> jax.Array:
    scale = np.array(_SCALE, parts[0].dtype)
    added = functools.reduce(lax.add, [lax.mul(part, scale) for part in parts] if scaled else parts)
    return lax.reduce_sum(added, range(added.ndim))


def _add(totals: list[jax.Array]) -> jax.Array:
    dtype = np.result_type(*{x.dtype for x in totals})
    return functools.reduce(lax.add, [lax.convert_element_type(x, dtype) for x in totals])


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Suspend the user's strictness settings, which nanguard's own arithmetic would trip."""
    with (
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        np.errstate(all="ignore"),
    ):
        yield
