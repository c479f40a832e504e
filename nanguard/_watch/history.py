"""The flight recorder: each leaf's size over the last steps, and a warning when one runs away."""

import collections
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nanguard._options import Options
from nanguard._render import strict_json
from nanguard._runners.call import LeafTypes

_POINTS = 5  # growth is steady if each of the gaps between so many evenly spaced steps shows it
_LEAST_GROWTH_PER_GAP = math.log(1.25)
_LEAST_GROWTH = math.log(8)
_LEAST_PACE = 0.7  # last gap over first: sums that start from zero grow fast, but slow down
_NOTABLE = 0.1  # as a power of the limit: 7,000 in float32, 3 in float16
_NEAR_LIMIT = 0.25


class Growth(NamedTuple):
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

    def add(self, step: int | None, leaves: LeafTypes, sizes: Any) -> Growth | None:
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
        """`Report.history`: the leaves that began to grow first come first."""
        rows = list(self._rows)[-self._length :]
        steps = [step for step, _ in rows]
        found = []
        for i, (path, _) in enumerate(self._leaves):
            peaks, rms = np.array([row[i] for _, row in rows]).T
            onset = _onset(peaks)
            since = None if onset is None else steps[onset]
            series = {"steps": steps, "absmax": peaks, "rms": rms, "growing_since": since}
            found.append((len(rows) if onset is None else onset, path, strict_json.strict(series)))
        return {path: series for _, path, series in sorted(found, key=lambda item: item[0])}

    def _start(self, leaves: LeafTypes) -> None:
        self._leaves = leaves
        self._rows.clear()
        self._limits = np.array([float(jnp.finfo(dtype).max) for _, dtype in leaves])
        self._records = self._limits**_NOTABLE  # only a new record above this is looked at

    def _forecast(self, candidates: np.ndarray) -> Growth | None:
        left, i = min((self._steps_left(i), i) for i in candidates)
        if left == math.inf:
            return None
        self._warned = True
        path, dtype = self._leaves[i]
        return Growth(path, self._rows[-1][1][i, 0], self._limits.item(i), math.ceil(left), dtype)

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


def _onset(peaks: np.ndarray) -> int | None:
    """The step from which a leaf stayed above twice its earlier level, if it then grew a lot."""
    finite = peaks[: int(np.argmin(np.isfinite(peaks))) if not np.isfinite(peaks).all() else None]
    if len(finite) < 2:
        return None
    base = np.median(finite[: max(1, len(finite) // 4)])
    if not finite[-1] > math.exp(_LEAST_GROWTH) * base:
        return None
    return int(np.flatnonzero(finite <= 2 * base)[-1]) + 1
