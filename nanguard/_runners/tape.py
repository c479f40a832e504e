"""Gets back the inputs of a call that donated them, without changing the compiled step.

The tape holds a host copy of one call's inputs. Of each later call it holds only the leaves that
the call before did not return: the batch, and whatever the host edited. After a failure it runs
those calls again, and compares their screens, as checksums, with the first time.
"""

from __future__ import annotations

import dataclasses
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from nanguard._runners.saved import Saved

# Runs a call again on its leaves, and returns its result's leaves and its screens.
Rerun = Callable[[list[Any]], tuple[list[Any], Sequence[Any]]]

_WORK_PER_SNAPSHOT = 50  # so that snapshots take 2% of the time
_CALLS_PER_SNAPSHOT = 32  # for several processes, which must agree, and so cannot go by a clock
_LEAST_BATCH_BYTES = 8 << 20


@dataclasses.dataclass(eq=False, slots=True)
class Entry:
    """One call's leaves. An integer stands for that leaf of the previous call's result."""

    sources: list[Saved | int]
    previous: Entry | None = None
    rerun: Rerun | None = None
    screens: Sequence[Any] = ()
    is_exact: bool = True  # false if a rerun gave other numbers than the first run

    def leaves(self) -> list[Any]:
        """The call's inputs, as new arrays if they were donated."""
        if self.previous is not None:
            self._rewind()
        return self._resolve([])

    def _resolve(self, results: list[Any]) -> list[Any]:
        return [results[s] if isinstance(s, int) else s.restore() for s in self.sources]

    def _rewind(self) -> None:
        earlier, entry = [], self.previous
        while entry is not None:
            earlier.append(entry)
            entry = entry.previous
        results: list[Any] = []
        for entry in reversed(earlier):
            assert entry.rerun is not None
            results, screens = entry.rerun(entry._resolve(results))
            same = np.array_equal(jax.device_get(screens), jax.device_get(entry.screens))
            self.is_exact &= entry.is_exact and same
        for position, source in enumerate(self.sources):
            if isinstance(source, int):
                self.sources[position] = saved = Saved(results[source])
                saved.to_host()
        self.previous = None


class Tape:
    """The entries of one function's calls. `record` before each, then `link` or `cut`."""

    def __init__(self, *, on_device: bool) -> None:
        self._on_device = on_device
        self._last: Entry | None = None
        self._results: list[weakref.ref[Any]] = []
        self._positions: dict[int, int] = {}
        self._held: dict[int, Saved] = {}  # the last call's leaves that are still on the device
        self._calls = self._spare_bytes = 0
        self._due = 0.0

    def record(self, leaves: list[Any], donated: Sequence[bool]) -> Entry:
        """Call before the step."""
        if self._last is None or self._snapshot_is_due() or not self._release_held(leaves):
            return self._snapshot(leaves, donated)
        self._calls += 1
        held, self._held = self._held, {}
        positions, results = self._positions, self._results
        sources: list[Saved | int] = []
        for leaf, is_donated in zip(leaves, donated, strict=True):
            position = positions.get(id(leaf))
            if position is not None and results[position]() is leaf:
                sources.append(position)
            elif is_donated or not isinstance(leaf, jax.Array):
                sources.append(saved := Saved(leaf))
                self._spare_bytes -= saved.to_host()
            else:
                self._held[id(leaf)] = saved = held.get(id(leaf)) or Saved(leaf)
                sources.append(saved)
        return Entry(sources, self._last)

    def link(self, entry: Entry, results: list[Any], screens: Sequence[Any], rerun: Rerun) -> None:
        """Call after a step that can be run again, so that the next needs no snapshot."""
        if not self._on_device:
            entry.rerun, entry.screens = rerun, screens
            self._last = entry
            self._results = list(map(weakref.ref, results))
            self._positions = dict(zip(map(id, results), range(len(results)), strict=True))

    def cut(self) -> None:
        """Start again from a snapshot at the next call."""
        self._last = None

    def _snapshot_is_due(self) -> bool:
        if jax.process_count() > 1:
            return self._calls >= _CALLS_PER_SNAPSHOT
        return self._spare_bytes < 0 or time.perf_counter() > self._due

    def _release_held(self, leaves: list[Any]) -> bool:
        """Move the last batch to the host. What is passed again, such as frozen weights, stays."""
        passed = set(map(id, leaves))
        for key, saved in list(self._held.items()):
            if saved.is_lost:
                return False
            if key not in passed:
                self._spare_bytes -= self._held.pop(key).to_host()
        return True

    def _snapshot(self, leaves: list[Any], donated: Sequence[bool]) -> Entry:
        self._last = None  # frees the old snapshot before the new one is made
        sources = [Saved(leaf) for leaf in leaves]
        donated_leaves = [
            saved for saved, is_donated in zip(sources, donated, strict=True) if is_donated
        ]
        if self._on_device:
            for saved in donated_leaves:
                saved.copy_on_device()
            return Entry(list(sources))
        jax.block_until_ready(
            [x.leaf for x in donated_leaves if isinstance(x.leaf, jax.Array) and not x.is_lost]
        )
        start = time.perf_counter()
        size = sum(saved.to_host() for saved in donated_leaves)
        now = time.perf_counter()
        self._calls, self._spare_bytes = 1, max(size, _LEAST_BATCH_BYTES)
        self._due = now + _WORK_PER_SNAPSHOT * (now - start)
        self._held = {
            id(leaf): saved
            for leaf, saved, is_donated in zip(leaves, sources, donated, strict=True)
            if saved.leaf is leaf and not is_donated
        }
        return Entry(list(sources))
