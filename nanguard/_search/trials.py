"""Runs the probe on batches of arguments, and keeps the smallest failure of each kind."""

import bisect
import collections
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from nanguard._arrays.predicates import placed_like
from nanguard._execution import kernels
from nanguard._program.interpreter import ENDLESS
from nanguard._search import changes
from nanguard._search.domain import Leaf, Point
from nanguard._search.probe import Level, Probe, Reading

Kind = tuple[int, ...]  # a `Level`, and the first site that only a failure brings to it

_MOST_ELEMENTS = 1 << 22  # of the arguments in one batch
_TINY = 1 << 10


class OutOfCalls(Exception):
    """The search has made `max_calls`."""


class Trials:
    """
    Attributes:
        nearest: For each hazard, the least distance of a healthy trial, and that trial.
        endless: How many trials ran a `while` so long that they were cut short.
    """

    def __init__(
        self,
        probe: Probe,
        inputs: Sequence[Any],
        leaves: Sequence[Leaf],
        on_batch: Callable[["Trials"], None],
    ) -> None:
        self.probe, self.leaves, self._on_batch = probe, leaves, on_batch
        # numpy's arrays reach a CPU faster than `device_put` sends them.
        self.inputs = inputs = [kernels.on_host(x) if x.size <= _TINY else x for x in inputs]
        self.batch_size = int(np.clip(_MOST_ELEMENTS // sum(x.stored.size for x in leaves), 1, 64))
        self.calls, self.most_calls, self.endless = 0, 0, 0
        self.example: Reading = jax.device_get(probe.read(inputs, np.int32(ENDLESS)))
        self.most_iterations = np.int32(min(1000 + 20 * int(self.example.iterations), ENDLESS))
        self.nearest: list[tuple[float, Point]] = [(x, {}) for x in self.example.distances]
        self._travel = np.zeros(len(self.nearest))  # how far trials have moved each distance
        self._masked = self.example.levels  # the levels that a healthy call has had
        self._smallest: dict[bytes, list[tuple[float, Point, Reading]]] = {}

    def run(self, points: Iterable[Point]) -> list[Reading]:
        """The device works through the batch while the host sends the next arguments."""
        points = list(points)[: self.calls_left()]
        self.calls += len(points)
        readings = self.read(points)
        for point, reading in zip(points, readings, strict=True):
            self._note(point, reading)
        self._on_batch(self)
        return readings

    def calls_left(self) -> int:
        """Raises `OutOfCalls` if there are none."""
        if (left := self.most_calls - self.calls) <= 0:
            raise OutOfCalls
        return left

    def read(self, points: Iterable[Point]) -> list[Reading]:
        sent = [self.probe.read(self.inputs_at(x), self.most_iterations) for x in points]
        readings = (Reading(*map(np.asarray, x)) for x in sent)
        return [
            x._replace(fails=None) if x.iterations >= self.most_iterations else x for x in readings
        ]

    def inputs_at(self, point: Point) -> list[Any]:
        inputs = list(self.inputs)
        for leaf, x in point.items():
            original, x = inputs[leaf.position], np.asarray(x, leaf.stored.dtype)
            if isinstance(original, jax.Array):
                x = jax.device_put(placed_like(original, x))
            inputs[leaf.position] = x
        return inputs

    def _note(self, point: Point, reading: Reading) -> None:
        self._travel += np.nan_to_num(
            np.abs(np.log(reading.distances / self.example.distances)), posinf=1
        )
        if reading.fails is None:
            self.endless += 1
        elif reading.fails:
            alike = self._smallest.setdefault(reading.levels.tobytes(), [])
            bisect.insort(alike, (changes.size(point), point, reading), key=lambda x: x[0])
            del alike[min(self.batch_size, 8) :]
        else:
            self._masked = np.maximum(self._masked, reading.levels)
            for i, distance in enumerate(reading.distances):
                if distance < self.nearest[i][0]:
                    self.nearest[i] = distance, point

    def kind_of(self, reading: Reading) -> Kind | None:
        """Failures of one kind are likely to share their origin. None if the call is healthy."""
        if not reading.fails:
            return None
        is_new = reading.levels > self._masked
        for level in (Level.BORN, Level.PASSED_ON):
            if (sites := np.flatnonzero(is_new & (reading.levels == level))).size:
                return level, int(sites[0])
        return Level.FINITE, *map(int, np.flatnonzero(reading.levels == Level.BORN))

    @property
    def failures(self) -> dict[Kind | None, list[Point]]:
        """Some of each kind, the smallest first."""
        found = collections.defaultdict(list)
        for _, point, reading in sorted(
            itertools.chain(*self._smallest.values()), key=lambda x: x[0]
        ):
            found[self.kind_of(reading)].append(point)
        return found

    def has_failed_at(self, site: int) -> bool:
        return any(self.kind_of(x[0][2]) == (Level.BORN, site) for x in self._smallest.values())

    def open_hazards(self) -> list[int]:
        """Those that have not failed, and that the arguments move. If two move alike, one."""
        hazards = enumerate(self.probe.sites.hazards)
        found = {self._travel[i]: i for i, x in hazards if not self.has_failed_at(x.site)}
        return sorted(i for travel, i in found.items() if travel)
