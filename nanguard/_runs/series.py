"""Numbers that each call of a run gave, such as its loss or the sizes of its leaves."""

import collections
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from nanguard._failure import Rise
from nanguard._render import strict_json
from nanguard._runs import trends

AsStep = Callable[[Any], int | None]

_VALUES_LOGGED = 100


class Point(NamedTuple):
    """One call's values.

    Attributes:
        update_count: How many updates the state had been through.
        number: The call's step. It may be on a device, so it is read only when it is needed.
        values: One for each of the `paths`, or one row for each.
        counts: False if the call's update was skipped.
    """

    update_count: int
    number: Any
    paths: tuple[str, ...]
    values: Any
    counts: bool


class Column(NamedTuple):
    """One path's values, oldest first. `counts` is False where the update was not kept."""

    path: str
    update_counts: np.ndarray
    steps: np.ndarray
    values: np.ndarray
    counts: np.ndarray

    def before(self, update_count: float) -> "Column":
        """The finite values that led to the state with so many updates."""
        values = self.values if self.values.ndim == 1 else self.values[:, 0]
        kept = self.counts & (self.update_counts < update_count) & np.isfinite(values)
        arrays = self.update_counts, self.steps, values, self.counts
        return Column(self.path, *(array[kept] for array in arrays))

    def rise(self, before: float = math.inf) -> Rise | None:
        _, update_counts, steps, values, _ = self.before(before)
        if (i := trends.onset(values)) is None:
            return None
        ends = steps.item(i), values.item(i - 1), steps.item(-1), values.item(-1)
        return Rise(self.path, *ends, update_counts.item(i))


class Series:
    """The points of the latest `length` calls."""

    def __init__(self, length: int) -> None:
        self.points: collections.deque[Point] = collections.deque(maxlen=length)

    def columns(self, as_step: AsStep) -> list[Column]:
        """One for each path of the latest call. A call with no step follows the one before."""
        if not (points := list(self.points)):
            return []
        steps = [-1]
        for point in points:
            steps.append(steps[-1] + 1 if (step := as_step(point.number)) is None else step)
        updates = np.array([point.update_count for point in points])
        # An update was taken back if a later call started from the same state, or an earlier one.
        later = np.append(np.minimum.accumulate(updates[::-1])[::-1][1:], np.inf)
        counts = np.array([point.counts for point in points]) & (updates < later)
        paths, shape = points[-1].paths, np.shape(points[-1].values)
        values, has = np.zeros((len(points), *shape)), np.zeros((len(points), len(paths)), bool)
        for i, point in enumerate(points):
            ours, theirs = _shared(paths, point.paths)
            values[i, ours], has[i, ours] = np.asarray(point.values)[theirs], True
        facts = updates, np.array(steps[1:])
        return [
            Column(path, facts[0][rows], facts[1][rows], values[rows, i], counts[rows])
            for i, (path, rows) in enumerate(zip(paths, has.T, strict=True))
        ]


@functools.lru_cache(maxsize=16)
def _shared(ours: tuple[str, ...], theirs: tuple[str, ...]) -> tuple[list[int], list[int]]:
    """The positions, in each, of the paths that are in both."""
    positions = {path: i for i, path in enumerate(theirs)}
    found = [i for i, path in enumerate(ours) if path in positions]
    return found, [positions[ours[i]] for i in found]


def for_a_report(scalars: list[Column], sizes: list[Column], window: int) -> dict[str, Any]:
    """`Report.history`, earliest growth first. With `history=`, all share a `window` of steps."""

    def entry(column: Column, absmax: np.ndarray, rms: np.ndarray) -> dict[str, Any]:
        rise = column.rise()
        arrays = {"steps": column.steps, "absmax": absmax, "rms": rms}
        shown = {key: array[-window:].tolist() for key, array in arrays.items()}
        return shown | {"growing_since": rise.onset if rise else None}

    found = {}
    for column in scalars:
        steps, values = column.steps.tolist(), column.values.tolist()
        found[column.path] = entry(column, *[abs(column.values)] * 2) | {"values": values[-window:]}
        if 0 < window < len(steps):
            found[column.path]["earlier"] = {"steps": steps[:-window], "values": values[:-window]}
    found |= {x.path: entry(x, *x.values.T) for x in sizes if x.path not in found}

    def onset(path: str) -> float:
        return math.inf if (step := found[path]["growing_since"]) is None else step

    return dict(strict_json.strict({path: found[path] for path in sorted(found, key=onset)}))


def for_a_log(history: Mapping[str, Any]) -> dict[str, Any]:
    """With only the latest of each scalar's thousand values, so that a log line stays short."""

    def cut(series: Mapping[str, Any]) -> dict[str, Any]:
        kept = {key: x for key, x in series.items() if key != "earlier"}
        return {key: x[-_VALUES_LOGGED:] if isinstance(x, list) else x for key, x in kept.items()}

    return {path: cut(x) if "values" in x else x for path, x in history.items()}
