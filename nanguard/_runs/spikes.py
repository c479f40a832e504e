"""How high a scalar may go, judged by how far it has jumped before.

A multiple of the standard deviation takes the noise to be bell-shaped, and a minibatch loss is not.
So the steps go in blocks, and each block's *jump* is its peak over the median of the block before.
The limit lies several of the largest recent jumps above the latest median. For a very noisy loss
that would be out of reach, so the limit is also at most a few times the highest value ever.
"""

import collections
import copy
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from nanguard._arrays.scalars import Limits
from nanguard._runs.climb import Block, Climb

_BLOCK = 8  # steps. The limit is sent to the device once a block
_BLOCKS_KEPT = 64
_LEAST_BLOCKS = 2
_RECENT_BLOCKS = 4
_JUMPS = 3.0
_RISES_PER_JUMP = 1.5  # differences need more room than ratios, which multiply
_LEAST_RISE = 0.5  # as a share of the level
_BEYOND_RECORD = 3.0
_CROWDED = 6  # spikes that come more often than once in so many steps are part of the data

Start = tuple[int, Any]  # of a block: its first call's update count and step


class _Block(NamedTuple):
    """`rise` is its peak less the lower of its own median and the one `before` it."""

    before: float
    peak: float
    rise: float


class _Trend:
    """One scalar's past."""

    def __init__(self) -> None:
        self.level, self.climb = math.nan, Climb()
        self._blocks: tuple[_Block, ...] = ()
        self._record, self._beaten_by = 0.0, 1.0  # the largest ever, and its largest step up

    def add(self, values: Sequence[float], start: Start, *, is_new_level: bool) -> None:
        if not (values := [value for value in values if math.isfinite(value)]):
            return
        level, peak = statistics.median(values), max(values)
        if not math.isnan(self.level):
            before = level if is_new_level else self.level
            block = _Block(before, peak, peak - min(before, level))
            self._blocks = (*self._blocks[1 - _BLOCKS_KEPT :], block)
        record = max(self._record, *map(abs, values))
        if self._record and not is_new_level:
            self._beaten_by = max(self._beaten_by, min(record / self._record, 1e6))
        self.level, self._record = level, record
        self.climb = (Climb() if is_new_level else self.climb).after(
            Block(level, peak - level, *start)
        )

    def limit(self) -> float:
        blocks, level = self._blocks, self.level
        if len(blocks) < _LEAST_BLOCKS or not self._record:
            return math.inf
        recent = blocks[-_RECENT_BLOCKS:]
        jumps = _JUMPS * (1 + _RECENT_BLOCKS / len(blocks))  # a few blocks show little of the tail
        if level <= 0 or any(block.before <= 0 for block in blocks):
            rise = _RISES_PER_JUMP * jumps * max(block.rise for block in blocks)
            return level + max(rise, _LEAST_RISE * (abs(level) or self._record))
        ratio = max(1.0, *(block.peak / block.before for block in blocks))
        by_ratio = level * max(1 + _LEAST_RISE, math.exp(min(jumps * math.log(ratio), 700)))
        by_rise = level + jumps * max(block.rise for block in recent)  # it may be about to cross 0
        beyond_record = self._record * max(_BEYOND_RECORD, self._beaten_by**2)
        beyond_noise = max(block.peak for block in blocks) * math.sqrt(ratio)
        return min(
            max(by_ratio, by_rise, *(x.peak for x in recent)), max(beyond_record, beyond_noise)
        )


class Baseline:
    """The limits of one run's watched scalars. Spikes stay out of it, unless they last."""

    def __init__(self) -> None:
        self.limits = Limits()
        self._trends: list[_Trend] = []
        self._block: list[Sequence[float]] = []
        self._spikes: collections.deque[tuple[int, Sequence[float]]] = collections.deque()
        self._steps = 0
        self._latest: Sequence[float] = ()
        self._start: Start = (0, None)

    @property
    def climbs(self) -> list[Climb]:
        return [trend.climb for trend in self._trends]

    def add(self, values: Sequence[float], call: Start) -> list[int]:
        """Gives the positions of the scalars whose slow rise has just become notable."""
        self._steps, self._latest = self._steps + 1, values
        self._start = self._start if self._block else call
        self._block.append(values)
        if len(self._block) < _BLOCK:
            return []
        known = {i for i, climb in enumerate(self.climbs) if climb.is_notable}
        self._take(self._block)
        return [i for i, climb in enumerate(self.climbs) if climb.is_notable and i not in known]

    def add_spike(self, values: Sequence[float], most: int) -> bool:
        """Gives True if `most` spikes have come so thickly that they now count as normal."""
        self._spikes.append((self._steps, values))
        while self._steps - self._spikes[0][0] > max(most, 1) * _CROWDED:
            self._spikes.popleft()
        if len(self._spikes) < most:
            return False
        spikes, is_unbroken = [x for _, x in self._spikes], self._spikes[0][0] == self._steps
        self._spikes.clear()
        self._take(spikes, is_new_level=is_unbroken)
        return True

    def copy(self) -> "Baseline":
        own = copy.copy(self)
        own._trends, own._block = list(map(copy.copy, self._trends)), list(self._block)
        own._spikes = collections.deque()
        return own

    def go_back_to(self, earlier: "Baseline") -> None:
        """The state is an earlier one again. Only an unbroken run of spikes still counts."""
        unbroken = [values for steps, values in self._spikes if steps == self._steps]
        vars(self).update(vars(earlier.copy()))
        self._spikes.extend((self._steps, values) for values in unbroken)

    def take_over(self, other: "Baseline", values: Sequence[float]) -> bool:
        """If these `values` are no jump from the other's. Says whether it had limits yet."""
        limits = other.limits.on_host[: len(other._trends)]
        has_limits = any(map(math.isfinite, limits))
        highest = limits if has_limits else [x + abs(x) for x in other._latest]
        if any(value > limit for value, limit in zip(values, highest, strict=False)):
            return False
        self.go_back_to(other)
        for trend in self._trends:
            trend.climb = Climb()  # it names steps of the other run
        return has_limits

    def _take(self, rows: list[Sequence[float]], *, is_new_level: bool = False) -> None:
        if len(self._trends) != len(rows[-1]):
            self._trends = [_Trend() for _ in rows[-1]]
        for i, trend in enumerate(self._trends):
            block = [row[i] for row in rows if len(row) == len(self._trends)]
            trend.add(block, self._start, is_new_level=is_new_level)
        self._block = []
        self.limits = Limits([x.limit() for x in self._trends], [x.level for x in self._trends])
