"""For `history=`: each leaf's size over the last steps, and a warning when one runs away."""

import math
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nanguard._events import delivery
from nanguard._options import Options
from nanguard._runners.call import LeafTypes
from nanguard._runs.series import Point, Series

_POINTS = 5  # growth is steady if each of the gaps between so many evenly spaced steps shows it
_LEAST_GROWTH_PER_GAP = math.log(1.25)
_LEAST_GROWTH = math.log(8)
_LEAST_PACE = 0.7  # last gap over first: sums that start from zero grow fast, but slow down
_NOTABLE = 0.1  # as a power of the limit: 7,000 in float32, 3 in float16
_NEAR_LIMIT = 0.25
_SECONDS_PER_LEAF, _BURST = 5e-3, 30.0  # sinks get 200 leaves a second, after the first 6,000


class OverflowForecast(NamedTuple):
    """A leaf that is on its way to an overflow."""

    leaf: str
    absmax: float
    limit: float
    steps_left: int
    dtype: np.dtype[Any]

    def emit(self, options: Options, step: int | None) -> None:
        fields = self._asdict()
        message = f"{self.leaf} of {options.name} has grown to {self.absmax:.3g}. At this rate it "
        message += f"overflows {fields.pop('dtype')} in {self.steps_left} steps."
        options.emit("nanguard.warning", message, step=step, kind="growth", **fields)


class LeafSizes:
    """Each checked leaf's largest magnitude and RMS, in one run's last `length` steps."""

    def __init__(self, length: int) -> None:
        self.series = Series(max(length, _POINTS))
        self._leaves: LeafTypes = ()
        self._paths: tuple[str, ...] = ()
        self._limits = self._records = np.zeros(0)
        self._warned = False

    def add(
        self, update_count: int, step: int | None, leaves: LeafTypes, sizes: Any
    ) -> OverflowForecast | None:
        """Give the first sign of an overflow ahead. A row with no step follows the one before."""
        if leaves is not self._leaves and leaves != self._leaves:
            self._start(leaves)
        points = self.series.points
        if step is None:
            step = points[-1].number + 1 if points else 0
        row = np.asarray(jax.device_get(sizes), np.float64).reshape(-1, 2)
        points.append(Point(update_count, step, self._paths, row, True))
        peaks = row[:, 0]
        records = (peaks > self._records) & np.isfinite(peaks)
        if not records.any():
            return None
        self._records = np.where(records, peaks, self._records)
        is_news = not self._warned and len(points) > 1 and np.isfinite(peaks).all()
        return self._forecast(np.flatnonzero(records)) if is_news else None

    def latest(self) -> dict[str, float]:
        """For dashboards: the largest leaf, as a size and as a share of its dtype's limit."""
        peaks = self.series.points[-1].values[:, 0] if self.series.points else np.zeros(0)
        if not (peaks.size and np.isfinite(peaks).all()):
            return {}
        return {"absmax": peaks.max(), "limit_share": (peaks / self._limits).max()}

    def _start(self, leaves: LeafTypes) -> None:
        self._leaves, self._paths = leaves, tuple(path for path, _ in leaves)
        self.series.points.clear()
        self._limits = np.array([float(jnp.finfo(dtype).max) for _, dtype in leaves])
        self._records = self._limits**_NOTABLE  # only a new record above this is looked at

    def _forecast(self, candidates: np.ndarray) -> OverflowForecast | None:
        left, i = min((self._steps_left(i), i) for i in candidates)
        if left == math.inf:
            return None
        self._warned = True
        path, dtype = self._leaves[i]
        absmax = self.series.points[-1].values[i, 0]
        return OverflowForecast(path, absmax, self._limits.item(i), math.ceil(left), dtype)

    def _steps_left(self, leaf: int) -> float:
        """Infinite unless the leaf is near its limit, or grows steadily."""
        rows, limit = self.series.points, self._limits[leaf]

        def level(age: int) -> float:
            return math.log(max(rows[-1 - age].values[leaf, 0], 1e-300))

        headroom = math.log(limit) - level(0)
        for spacing in {1, (len(rows) - 1) // (_POINTS - 1)} - {0}:
            if spacing * (_POINTS - 1) < len(rows):
                gaps = np.diff([level(spacing * age) for age in reversed(range(_POINTS))])
                steady = gaps.min() >= _LEAST_GROWTH_PER_GAP and gaps[-1] >= _LEAST_PACE * gaps[0]
                if steady and gaps.sum() >= _LEAST_GROWTH:
                    return headroom / gaps[-1] * spacing
        rate = level(0) - level(1)
        return headroom / rate if headroom < -math.log(_NEAR_LIMIT) and rate > 0 else math.inf


class Charts:
    """Sends sizes to the sinks that chart each leaf, as often as they can bear it."""

    _busy_until = -math.inf

    def send(self, function: str, point: Point) -> None:
        now = time.monotonic()
        self._busy_until = max(self._busy_until, now - _BURST)
        if self._busy_until <= now:
            self._busy_until += len(point.paths) * _SECONDS_PER_LEAF
            delivery.send_sizes(function, point.number, point.paths, point.values)
