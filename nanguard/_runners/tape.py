"""Gets back the inputs of an earlier call, without changing the compiled step.

The tape holds a *snapshot*: a host copy of one call's inputs. Of each later call it copies only the
leaves that the call before did not return: the batch, and whatever the host edited. After a failure
it *rewinds*: it runs those calls again, and compares their checksums with the first time.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import operator
import threading
import time
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax

from nanguard._arrays import screening
from nanguard._arrays.picking import picker
from nanguard._arrays.predicates import is_deleted
from nanguard._arrays.screening import Screen
from nanguard._errors import CannotReplay
from nanguard._runners.saved import GONE, Saved

# Runs a call again on its leaves, and returns its result's leaves and its screens.
Rerun = Callable[[list[Any]], tuple[list[Any], Sequence[Screen]]]

_WORK_PER_SNAPSHOT = 100  # so that snapshots take 1% of the time
_BYTES_PER_SECOND = 1e10  # assumed, since a transfer that nobody waits for cannot be timed
_CALLS_PER_SNAPSHOT = 32  # for several processes, which must agree, and so cannot go by a clock
_LEAST_BATCH_BYTES = 8 << 20


@dataclasses.dataclass(eq=False, slots=True)
class Entry:
    """How to get one call's leaves back.

    Attributes:
        sources: For each, a copy; or its place among the `previous` call's results; or None if it
            is safe in the hands of the call itself.
        donated: Which of them the call uses up.
        is_exact: False if a rewind gave other numbers than the first run.
    """

    sources: list[Saved | int | None]
    donated: Sequence[bool]
    previous: Entry | None
    rerun: Rerun | None = None
    screens: Sequence[Screen] = ()
    is_exact: bool = True

    @property
    def stands_alone(self) -> bool:
        """Whether it needs nothing that the call holds."""
        return self.previous is not None or None not in self.sources

    def leaves(self, given: Sequence[Any]) -> list[Any]:
        """The call's inputs, as new arrays if it donates them. `given` is what it still holds."""
        uncopied = [i for i, source in enumerate(self.sources) if not isinstance(source, Saved)]
        if any(given[i] is None or is_deleted(given[i]) for i in uncopied):
            if self.previous is None:
                raise CannotReplay(GONE)
            self._rewind()
        return [
            source.restore(may_share=not is_donated) if isinstance(source, Saved) else given[i]
            for i, (source, is_donated) in enumerate(zip(self.sources, self.donated, strict=True))
        ]

    def overwritten(self, given: Sequence[Any]) -> set[int]:
        """The positions of the numpy arrays that are no longer what was copied."""
        pairs = enumerate(zip(self.sources, given, strict=True))
        return {i for i, (s, leaf) in pairs if isinstance(s, Saved) and s.was_overwritten(leaf)}

    def _rewind(self) -> None:
        earlier, entry = [], self.previous
        while entry is not None:
            earlier.append(entry)
            entry = entry.previous
        results: list[Any] = []
        for entry in reversed(earlier):
            assert entry.rerun is not None
            results, screens = entry.rerun(entry.leaves(entry._among(results)))
            same = screening.heads(screens) == screening.heads(entry.screens)
            self.is_exact &= entry.is_exact and same
        self.sources = [Saved(results[s]) if isinstance(s, int) else s for s in self.sources]
        self.previous = None

    def _among(self, results: list[Any]) -> list[Any]:
        return [results[source] if isinstance(source, int) else None for source in self.sources]


class _Wiring:
    """Which of a call's leaves are results of the call before. A loop does the same each time.

    Attributes:
        sources: For each leaf, its place among those results. It is None for the `others`.
    """

    def __init__(self, leaves: list[Any], references: list[weakref.ref[jax.Array]]) -> None:
        results = list(map(operator.call, references))  # alive, so that each `id` is its own
        positions = dict(zip(map(id, results), itertools.count()))
        self.sources = list(map(positions.get, map(id, leaves)))
        self.others = [i for i, source in enumerate(self.sources) if source is None]
        wired = {i: source for i, source in enumerate(self.sources) if source is not None}
        self._leaves, self._results = picker(list(wired)), picker(list(wired.values()))
        self._counts = len(leaves), len(results)

    def holds(
        self, leaves: list[Any], references: list[weakref.ref[jax.Array]], copied: Container[int]
    ) -> bool:
        """`copied` has the `id` of each leaf that needs no wire."""
        if (len(leaves), len(references)) != self._counts:
            return False
        for i in self.others:
            if id(leaves[i]) not in copied and weakref.getweakrefcount(leaves[i]):
                return False  # it may be a result by now
        return all(
            map(operator.is_, self._leaves(leaves), map(operator.call, self._results(references)))
        )


class Tape(threading.local):
    """The entries of one function's calls, for each thread apart. `record`, call, then `link`.

    Args:
        lag: How many calls may still be unread when the next is recorded.
        rewinds: Whether the step is expected to be one that can run again.
        on_device: Whether the copies of donated leaves stay there.
    """

    def __init__(self, *, lag: int, rewinds: bool, on_device: bool) -> None:
        self._rewinds, self._on_device = rewinds and not on_device, on_device
        self._unread: collections.deque[Entry] = collections.deque(maxlen=lag)
        self._last: Entry | None = None
        # The last call's results; and its copies, by the `id` of the original.
        self._results: list[weakref.ref[jax.Array]] = []
        self._wiring = _Wiring([], [])
        self._copies: dict[int, Saved] = {}
        self._calls = self._spare_bytes = 0
        self._due, self._counts_calls = 0.0, False

    def record(self, leaves: list[Any], donated: Sequence[bool]) -> Entry:
        previous, self._last = self._last, None
        sources, fresh = self._known(leaves)
        self._calls += 1
        if fresh:
            self._spare_bytes -= sum(_size(leaves[i]) for i in fresh)
        if previous is not None and not self._snapshot_is_due():
            self._copy(fresh, leaves, sources, donated)
            return Entry(sources, donated, previous)
        previous = None  # frees the old snapshot before the new one is made
        return self._snapshot(leaves, sources, donated)

    def link(
        self, entry: Entry, results: list[Any], screens: Sequence[Screen], rerun: Rerun | None
    ) -> None:
        """With a way to `rerun` the call, the next one needs no snapshot."""
        self._results = list(map(weakref.ref, results))
        entry.rerun, entry.screens = rerun, screens
        self._unread.append(entry)
        self._last = entry if self._rewinds and rerun else None
        self._rewinds = rerun is not None and not self._on_device

    def _known(self, leaves: list[Any]) -> tuple[list[Saved | int | None], list[int]]:
        """The sources that need no new copy, and the positions of the other leaves."""
        if not self._wiring.holds(leaves, self._results, self._copies):
            self._wiring = _Wiring(leaves, self._results)
        sources: list[Saved | int | None] = list(self._wiring.sources)
        copies, kept, fresh = self._copies, {}, []
        for i in self._wiring.others:
            if (saved := copies.get(id(leaves[i]))) and saved.is_of(leaves[i]):
                sources[i] = kept[id(leaves[i])] = saved  # such as frozen weights
            else:
                fresh.append(i)
        self._copies = kept
        return sources, fresh

    def _copy(
        self,
        wanted: Sequence[int],
        leaves: list[Any],
        sources: list[Saved | int | None],
        donated: Sequence[bool],
    ) -> None:
        for i in wanted:
            saved = Saved(leaves[i], on_device=self._on_device and donated[i])
            sources[i] = saved
            if not donated[i]:  # or it comes again only if it has been refilled
                self._copies[id(leaves[i])] = saved

    def _snapshot_is_due(self) -> bool:
        if self._spare_bytes < 0:
            return True
        if self._counts_calls:
            return self._calls > _CALLS_PER_SNAPSHOT
        return time.perf_counter() > self._due

    def _snapshot(
        self, leaves: list[Any], sources: list[Saved | int | None], donated: Sequence[bool]
    ) -> Entry:
        """If no rewind will start here, what is safe in the call's hands needs no copy."""
        is_late = bool(self._unread.maxlen)
        wanted = [
            i
            for i, source in enumerate(sources)
            if not isinstance(source, Saved)
            and (self._rewinds or donated[i] or (is_late and source is None))
        ]
        if (self._rewinds or any(donated)) and not self._on_device:
            self._let_go_of_healthy_calls()
        start = time.perf_counter()
        self._copy(wanted, leaves, sources, donated)
        size, now = sum(_size(leaves[i]) for i in wanted), time.perf_counter()
        self._calls, self._spare_bytes = 1, max(size, _LEAST_BATCH_BYTES)
        self._counts_calls = jax.process_count() > 1
        self._due = now + _WORK_PER_SNAPSHOT * max(now - start, size / _BYTES_PER_SECOND)
        return Entry([s if isinstance(s, Saved) else None for s in sources], donated, None)

    def _let_go_of_healthy_calls(self) -> None:
        """Unread calls need the old snapshot. Read them early, so that there are never two."""
        if all(screening.passes(entry.screens) for entry in self._unread):
            for entry in self._unread:
                entry.sources, entry.previous = [], None


def _size(leaf: Any) -> int:
    return getattr(leaf, "nbytes", 0)
