"""The flight recorder: each leaf's size over the last steps, and a warning when one runs away."""

import collections
import math
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nanguard._events import delivery
from nanguard._failure import Rise
from nanguard._options import Options
from nanguard._render import strict_json
from nanguard._runners.call import LeafTypes
from nanguard._runs import trends

_POINTS = 5  # growth is steady if each of the gaps between so many evenly spaced steps shows it
_LEAST_GROWTH_PER_GAP = math.log(1.25)
_LEAST_GROWTH = math.log(8)
_LEAST_PACE = 0.7  # last gap over first: sums that start from zero grow fast, but slow down
_NOTABLE = 0.1  # as a power of the limit: 7,000 in float32, 3 in float16
_NEAR_LIMIT = 0.25
_VALUES_LOGGED = 100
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


class Recorder:
    """Keeps one row of sizes for each of the last `length` steps."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._leaves: LeafTypes = ()
        self._rows: collections.deque[tuple[int, np.ndarray]] = collections.deque(
            maxlen=max(length, _POINTS)
        )
        self._limits = self._records = np.zeros(0)
        self._warned = False
        self._busy_until = -math.inf

    def add(self, step: int | None, leaves: LeafTypes, sizes: Any) -> OverflowForecast | None:
        """Give the first sign of an overflow ahead. A row with no step follows the one before."""
        if leaves is not self._leaves and leaves != self._leaves:
            self._start(leaves)
        if step is None:
            step = self._rows[-1][0] + 1 if self._rows else 0
        row = np.asarray(jax.device_get(sizes), np.float64).reshape(-1, 2)
        self._rows.append((step, row))
        peaks = row[:, 0]
        records = (peaks > self._records) & np.isfinite(peaks)
        if not records.any():
            return None
        self._records = np.where(records, peaks, self._records)
        is_news = not self._warned and len(self._rows) > 1 and np.isfinite(peaks).all()
        return self._forecast(np.flatnonzero(records)) if is_news else None

    def latest(self) -> dict[str, float]:
        """For dashboards: the largest leaf, as a size and as a share of its dtype's limit."""
        peaks = self._rows[-1][1][:, 0] if self._rows else np.zeros(0)
        if not (peaks.size and np.isfinite(peaks).all()):
            return {}
        return {"absmax": peaks.max(), "limit_share": (peaks / self._limits).max()}

    def series(self) -> dict[str, Any]:
        """For `Report.history`."""
        rows = list(self._rows)[-self._length :]
        steps, found = [step for step, _ in rows], {}
        for i, (path, _) in enumerate(self._leaves):
            peaks, rms = np.array([row[i] for _, row in rows]).T
            onset = trends.onset(peaks)
            since = None if onset is None else steps[onset]
            found[path] = {"steps": steps, "absmax": peaks, "rms": rms, "growing_since": since}
        return dict(strict_json.strict(found))

    def rises(self) -> list[Rise]:
        """The leaves that ran away before the latest step, the earliest first."""
        rows, found = list(self._rows)[:-1], []
        for i, (path, _) in enumerate(self._leaves):
            peaks = np.array([row[i, 0] for _, row in rows])
            if (onset := trends.onset(peaks)) is not None and np.isfinite(peaks[-1]):
                before, after = peaks[onset - 1].item(), peaks[-1].item()
                found.append(Rise(path, rows[onset][0], before, rows[-1][0], after))
        return sorted(found, key=lambda rise: rise.onset)

    def send_latest(self, function: str) -> None:
        """To the sinks that chart each leaf, as often as they can bear it."""
        now, (step, row) = time.monotonic(), self._rows[-1]
        self._busy_until = max(self._busy_until, now - _BURST)
        if self._busy_until <= now:
            self._busy_until += len(row) * _SECONDS_PER_LEAF
            delivery.send_sizes(function, step, [path for path, _ in self._leaves], row)

    def _start(self, leaves: LeafTypes) -> None:
        self._leaves = leaves
        self._rows.clear()
        self._limits = np.array([float(jnp.finfo(dtype).max) for _, dtype in leaves])
        self._records = self._limits**_NOTABLE  # only a new record above this is looked at

    def _forecast(self, candidates: np.ndarray) -> OverflowForecast | None:
        left, i = min((self._steps_left(i), i) for i in candidates)
        if left == math.inf:
            return None
        self._warned = True
        path, dtype = self._leaves[i]
        return OverflowForecast(
            path, self._rows[-1][1][i, 0], self._limits.item(i), math.ceil(left), dtype
        )

    def _steps_left(self, leaf: int) -> float:
        """Infinite unless the leaf is near its limit, or grows steadily."""
        rows, limit = self._rows, self._limits[leaf]

        def level(age: int) -> float:
            return math.log(max(rows[-1 - age][1][leaf, 0], 1e-300))

        headroom = math.log(limit) - level(0)
        for spacing in {1, (len(rows) - 1) // (_POINTS - 1)} - {0}:
            if spacing * (_POINTS - 1) < len(rows):
                gaps = np.diff([level(spacing * age) for age in reversed(range(_POINTS))])
                steady = gaps.min() >= _LEAST_GROWTH_PER_GAP and gaps[-1] >= _LEAST_PACE * gaps[0]
                if steady and gaps.sum() >= _LEAST_GROWTH:
                    return headroom / gaps[-1] * spacing
        rate = level(0) - level(1)
        return headroom / rate if headroom < -math.log(_NEAR_LIMIT) and rate > 0 else math.inf


def merged(scalars: dict[str, Any], leaves: dict[str, Any]) -> dict[str, Any]:
    """`Report.history`: those that began to grow first come first."""

    def onset(item: tuple[str, Any]) -> float:
        return math.inf if item[1]["growing_since"] is None else item[1]["growing_since"]

    return dict(sorted((scalars | leaves | scalars).items(), key=onset))


def for_a_log(history: Mapping[str, Any]) -> dict[str, Any]:
    """With only the latest of each scalar's thousand values, so that a log line stays short."""

    def cut(series: Mapping[str, Any]) -> dict[str, Any]:
        kept = {key: x for key, x in series.items() if key != "earlier"}
        return {key: x[-_VALUES_LOGGED:] if isinstance(x, list) else x for key, x in kept.items()}

    return {path: cut(x) if "values" in x else x for path, x in history.items()}
