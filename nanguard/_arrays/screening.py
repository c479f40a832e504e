"""The screen: two integers that are computed from a step's results, in one pass over them.

The first is 0 only if every checked element is finite; its bits say roughly which leaves are not.
The second is a checksum, which shows whether a step that is run again gives the very same results.
"""

import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from nanguard._arrays import naming, reductions, statistics
from nanguard._arrays.predicates import is_deleted, is_inexact
from nanguard._arrays.reductions import Condition
from nanguard.report import ArraySummary

Screen = jax.Array | np.ndarray  # uint32[2], and then any `scalars`

TRIPPED = np.array([1 << 31, 0], np.uint32)  # for a failure that is in no result
SPIKE = 1 << 30
HEAD_BYTES, NO_FLAGS = TRIPPED.nbytes, bytes(TRIPPED.itemsize)

_POLL_SECONDS = 5e-4
_CONCRETE = (jax.Array, np.ndarray, np.generic, float, complex)

_let_others_run = getattr(os, "sched_yield", lambda: None)


@dataclasses.dataclass(frozen=True)
class Selection:
    """Which leaves are checked, and where Inf is legal."""

    ignore: Sequence[str] = ()
    allow_inf: bool | Sequence[str] = False

    def checks(self, path: str | None, leaf: Any) -> bool:
        if path is None or not is_inexact(leaf) or is_unreduced(leaf):
            return False
        return not naming.matches(path, self.ignore)

    def allows_inf(self, path: str) -> bool:
        if isinstance(self.allow_inf, bool):
            return self.allow_inf
        return naming.matches(path, self.allow_inf)

    def select(self, leaves: Iterable[tuple[Any, Any]]) -> naming.NamedLeaves:
        return [(path, leaf) for path, leaf in leaves if self.checks(path, leaf)]

    def screen(self, leaves: Iterable[tuple[Any, Any]]) -> jax.Array:
        """Leaves that are not checked count towards the checksum alone."""
        named = [(path, leaf) for path, leaf in leaves if not is_unreduced(leaf)]
        return reductions.screen([x for _, x in named], [self.check_for(*leaf) for leaf in named])

    def passes(self, leaves: Iterable[tuple[Any, Any]]) -> bool:
        return passes(self.screen_in_place(self.select(leaves)))

    def is_violated_by(self, summary: ArraySummary) -> bool:
        has_inf = bool(summary.posinf or summary.neginf)
        return bool(summary.nan) or (has_inf and not self.allows_inf(summary.path))

    def confirm(self, leaves: Iterable[tuple[Any, Any]]) -> tuple[ArraySummary, ...]:
        """Count exactly, and summarise the leaves that fail."""
        summaries = (statistics.summarize_leaf(path, leaf) for path, leaf in self.select(leaves))
        return tuple(filter(self.is_violated_by, summaries))

    def screen_in_place(self, leaves: Iterable[tuple[Any, Any]]) -> list[Screen]:
        """Screen concrete leaves, each where it lives. Abstract and deleted ones pass."""
        by_devices: dict[object, list[tuple[jax.Array, Condition]]] = {}
        screens: list[Screen] = []
        for path, leaf in leaves:
            if (place := place_of(leaf)) is not None:
                by_devices.setdefault(place, []).append((leaf, self.check_for(path, leaf)))
            elif is_concrete(leaf) and self.checks(path, leaf):
                bad = np.isnan(leaf) if self.allows_inf(path) else ~np.isfinite(leaf)
                screens += [TRIPPED] if bad.any() else []
        if not by_devices:
            return screens
        with for_own_program():
            return screens + [_compiled(*zip(*group, strict=True)) for group in by_devices.values()]

    def check_for(self, path: str, leaf: Any) -> Condition:
        if not self.checks(path, leaf):
            return "nothing"
        return "not NaN" if self.allows_inf(path) else "finite"


def is_concrete(leaf: Any) -> bool:
    return isinstance(leaf, _CONCRETE) and not is_deleted(leaf)


def place_of(leaf: Any) -> object:
    """Equal for arrays that one program can take. None for what is not on a device."""
    if not isinstance(leaf, jax.Array) or is_deleted(leaf):
        return None
    is_on_host = leaf.sharding.memory_kind == "pinned_host"
    return None if is_on_host else getattr(leaf.sharding, "mesh", leaf.sharding)


@contextlib.contextmanager
def for_own_program() -> Iterator[None]:
    with jax.debug_nans(False), jax.debug_infs(False), jax.set_mesh(None):
        yield


def is_unreduced(leaf: Any) -> bool:
    """Such an array is a sum that has not been taken yet, so it has no elements to check."""
    sharding = getattr(getattr(leaf, "aval", leaf), "sharding", None)
    return bool(getattr(getattr(sharding, "spec", None), "unreduced", None))


def is_tripped(screen: jax.Array) -> jax.Array:
    """For use inside a program."""
    return screen[0] != 0


_compiled = jax.jit(reductions.screen, static_argnums=1)


def read(value: Any) -> np.ndarray:
    """Wait for a small array and bring it to the host."""
    # A transfer guard allows only explicit reads, which are slower. It exempts the CPU.
    return np.asarray(value if _is_cpu_only() else jax.device_get(value))


@functools.cache
def _is_cpu_only() -> bool:
    return jax.default_backend() == "cpu"


def passes(screens: Iterable[Screen]) -> bool:
    return not any(read(_awaited(screen)).item(0) for screen in screens)


def is_ready(screen: Any) -> bool:
    return isinstance(screen, np.ndarray) or screen.is_ready()


def _awaited(screen: Screen) -> Screen:
    """Unlike a read, this wait lets signal handlers run."""
    return screen if is_ready(screen) else screen.block_until_ready()  # type: ignore[union-attr]


def is_finite(screen: Screen) -> bool:
    return not read(screen).item(0) & ~SPIKE


def joined(screens: Sequence[Screen]) -> np.ndarray:
    """The first, with the flags of them all."""
    first = np.array(read(screens[0])) if screens else np.zeros_like(TRIPPED)
    for screen in screens[1:]:
        first[0] |= read(screen)[0]
    return first


def heads(screens: Iterable[Screen]) -> set[tuple[int, int]]:
    """The flags and checksums."""
    return {(read(screen).item(0), read(screen).item(1)) for screen in screens} - {(0, 0)}


class Poller:
    """Reads one step's screens. It polls while they come quickly, as waking from sleep is slow."""

    _patience = _POLL_SECONDS

    def read(self, screen: Any) -> bytes:
        if not (is_ready := screen.is_ready)():
            start = time.perf_counter()
            while not is_ready() and time.perf_counter() - start < self._patience:
                _let_others_run()
            _awaited(screen)
            was_quick = time.perf_counter() - start < 2 * _POLL_SECONDS
            self._patience = _POLL_SECONDS if was_quick else 0.0
        return read(screen).tobytes()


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
