"""The flight recorder: each leaf's size over the last steps, and a warning when one runs away."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nanguard._events import emitting
from nanguard._options import Options
from nanguard._render import strict_json

_POINTS = 5  # growth is steady if each of the gaps between so many evenly spaced steps shows it
_LEAST_GROWTH_PER_GAP = math.log(1.25)
_LEAST_GROWTH = math.log(8)
_LEAST_PACE = 0.7  # last gap over first: sums that start from zero grow fast, but slow down
_NOTABLE = 0.1  # as a power of the limit: 7,000 in float32, 3 in float16
_NEAR_LIMIT = 0.25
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


class Recorder:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._leaves: Sequence[tuple[str, Any]] | None = None
        self._rows: collections.deque[tuple[int | None, np.ndarray]] = collections.deque(
            maxlen=max(options.history, _POINTS)
        )
        self._limits = self._records = np.zeros(0)
        self._warned = False

    def add(self, step: int | None, leaves: Sequence[tuple[str, Any]], sizes: Any) -> None:
        if leaves is not self._leaves and leaves != self._leaves:
            self._start(leaves)
        row = np.asarray(sizes, np.float64).reshape(-1, 2)
        self._rows.append((step, row))
        peaks = row[:, 0]
        records = (peaks > self._records) & np.isfinite(peaks)
        if records.any():
            if not self._warned and len(self._rows) > 1 and np.isfinite(peaks).all():
                self._warn(step, np.flatnonzero(records))
            self._records = np.where(records, peaks, self._records)

    def latest(self) -> dict[str, float]:
        """For dashboards: the largest leaf, as a size and as a share of its dtype's limit."""
        peaks = self._rows[-1][1][:, 0] if self._rows else np.zeros(0)
        if not (peaks.size and np.isfinite(peaks).all()):
            return {}
        return {"absmax": peaks.max(), "limit_share": (peaks / self._limits).max()}

    def series(self) -> dict[str, Any]:
        """`Report.history`: the leaves that began to grow first come first."""
        rows = list(self._rows)[-self._options.history :]
        steps = [step for step, _ in rows]
        found = []
        for i, (path, _) in enumerate(self._leaves or ()):
            peaks, rms = np.array([row[i] for _, row in rows]).T
            onset = _onset(peaks)
            since = None if onset is None else steps[onset]
            series = {"steps": steps, "absmax": peaks, "rms": rms, "growing_since": since}
            found.append((len(rows) if onset is None else onset, path, strict_json.strict(series)))
        return {path: series for _, path, series in sorted(found, key=lambda item: item[0])}

    def _start(self, leaves: Sequence[tuple[str, Any]]) -> None:
        self._leaves = leaves
        self._rows.clear()
        self._limits = np.array([float(jnp.finfo(dtype).max) for _, dtype in leaves])
        self._records = self._limits**_NOTABLE  # only a new record above this is looked at

    def _warn(self, step: int | None, candidates: np.ndarray) -> None:
        forecasts = [(self._steps_left(i), i) for i in candidates]
        left, i = min(forecasts, default=(math.inf, 0))
        if left == math.inf:
            return
        assert self._leaves is not None
        (path, dtype), peak = self._leaves[i], self._rows[-1][1][i, 0]
        self._warned = True
        emitting.emit(
            "nanguard.warning",
            f"{path} of {self._options.name} has grown to {peak:.3g}. At this rate it overflows "
            f"{dtype} in {math.ceil(left)} steps.",
            function=str(self._options.name),
            step=step,
            logger=self._options.logger,
            kind="growth",
            leaf=path,
            absmax=peak,
            limit=self._limits[i],
            steps_left=math.ceil(left),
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


def _onset(peaks: np.ndarray) -> int | None:
    """The step from which a leaf stayed above twice its earlier level, if it then grew a lot."""
    finite = peaks[: int(np.argmin(np.isfinite(peaks))) if not np.isfinite(peaks).all() else None]
    if len(finite) < 2:
        return None
    base = np.median(finite[: max(1, len(finite) // 4)])
    if not finite[-1] > math.exp(_LEAST_GROWTH) * base:
        return None
    return int(np.flatnonzero(finite <= 2 * base)[-1]) + 1
