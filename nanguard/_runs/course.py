"""The course of one run: its scalar results so far, and what follows from them."""

import collections
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from nanguard._arrays import screening
from nanguard._arrays.scalars import Scalars
from nanguard._failure import Rise
from nanguard._render import strict_json
from nanguard._runners.call import Call
from nanguard._runs import trends
from nanguard._runs.snapshots import Snapshot, Snapshots
from nanguard._runs.spikes import Baseline

_LENGTH = 1000

AsStep = Callable[[Any], int | None]


class _Point(NamedTuple):
    """`counts` is False if the call's update was skipped, or taken back later."""

    update_count: int
    step: int
    values: Mapping[str, float]
    counts: bool


class ScalarHistory:
    """What one thread's calls of a function have shown.

    Attributes:
        update_count: How many updates the state has been through. A rollback turns it back.
        newest: The call that is being handed back, while it is.
        stalls: How many rollbacks in a row have gone back to `stalled_at` or earlier.
    """

    def __init__(self) -> None:
        self.update_count = self.stalls = 0
        self.stalled_at = -1
        self.baseline, self.snapshots = Baseline(), Snapshots()
        self.newest: Call | None = None
        # Nothing is decoded until it is asked for.
        self._rows: collections.deque[tuple[int, Any, Scalars, bytes, bool]] = collections.deque(
            maxlen=_LENGTH
        )

    def add(self, call: Call, *, counts: bool) -> None:
        screen = screening.read(call.screens[0]).tobytes() if call.scalars.paths else b""
        number = None if isinstance(call.number, Exception) else call.number
        self._rows.append((call.update_count, number, call.scalars, screen, counts))

    def note_stop(self, stable: Snapshot | None) -> None:
        """An exception has left. Nobody knows which state the caller will go on from."""
        self.snapshots.forget_after(-1)
        if stable is not None:
            self.baseline.go_back_to(stable.baseline)

    def view(self, as_step: AsStep) -> "DecodedHistory":
        points, step = list[_Point](), -1
        for update_count, number, scalars, screen, counts in list(self._rows):
            step = known if (known := as_step(number)) is not None else step + 1
            values = scalars.values(screen).tolist() if screen else ()
            points.append(
                _Point(update_count, step, dict(zip(scalars.paths, values, strict=True)), counts)
            )
        for i in reversed(range(len(points) - 1)):
            if points[i].update_count >= points[i + 1].update_count:
                points[i] = points[i]._replace(
                    update_count=points[i + 1].update_count, counts=False
                )
        return DecodedHistory(points)


class DecodedHistory:
    """The course so far, decoded."""

    def __init__(self, points: list[_Point]) -> None:
        self._points = points
        self._paths = list(points[-1].values) if points else []
        self._counted = [point for point in points if point.counts]

    def rises(self, *, before_age: float = np.inf) -> list[Rise]:
        """The scalars that ran away, the one that is most like a loss first."""
        found = []
        for path in self._paths:
            points = [x for x in self._counted if path in x.values and x.update_count < before_age]
            points = [x for x in points if np.isfinite(x.values[path])]
            if (i := trends.onset(np.array([x.values[path] for x in points]))) is not None:
                before, after = points[i - 1].values[path], points[-1].values[path]
                found.append(Rise(path, points[i].step, before, points[-1].step, after))
        return found

    def age_at(self, step: int) -> int:
        return next((x.update_count for x in reversed(self._counted) if x.step == step), 0)

    def values_at(self, update_count: int) -> Mapping[str, float]:
        return next((x.values for x in self._counted if x.update_count == update_count), {})

    def series(self, window: int) -> dict[str, Any]:
        """For `Report.history`. With a `window`, the steps are those of the other leaves."""
        onsets, found = {rise.path: rise.onset for rise in self.rises()}, {}
        for path in self._paths:
            points = [point for point in self._points if path in point.values]
            steps, values = [x.step for x in points], [x.values[path] for x in points]
            sizes = list(map(abs, values[-window:]))
            found[path] = {"steps": steps[-window:], "absmax": sizes, "rms": sizes}
            found[path] |= {"growing_since": onsets.get(path), "values": values[-window:]}
            if 0 < window < len(steps):
                found[path]["earlier"] = {"steps": steps[:-window], "values": values[:-window]}
        return dict(strict_json.strict(found))
