"""A report's history as charts on a log axis, in the form that the template draws."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

_WIDTH, _HEIGHT = 600, 160
_MOST_LINES = 6
_MOST_TICKS = 6


@dataclasses.dataclass(frozen=True)
class Chart:
    """One chart. Places are in the SVG's units, from its top left."""

    kind: str  # "scalars" or "leaves"
    lines: list[tuple[str, Any, str]]  # a path, the step since which it grew, and its points
    ticks: list[tuple[str, float]]
    steps: Sequence[Any]
    onset_at: float | None


def of(history: Mapping[str, Any], onset: int | None) -> list[Chart]:
    scalars, leaves = {}, {}
    for path, series in history.items():
        if "values" in series:
            earlier = series.get("earlier", {"steps": [], "values": []})
            scalars[path] = [[*earlier[key], *series[key]] for key in ("steps", "values")]
        else:
            leaves[path] = [series["steps"], series["absmax"]]
    since = {path: series.get("growing_since") for path, series in history.items()}
    charts = _chart("scalars", scalars, since, onset), _chart("leaves", leaves, since, onset)
    return [chart for chart in charts if chart is not None]


def _chart(
    kind: str, series: Mapping[str, Any], since: Mapping[str, Any], onset: int | None
) -> Chart | None:
    shown = dict(itertools.islice(series.items(), _MOST_LINES))
    steps: list[Any] = max((steps for steps, _ in shown.values()), key=len, default=[])
    levels = {
        path: [
            (i, math.log10(abs(x)))
            for i, x in enumerate(values, len(steps) - len(values))
            if isinstance(x, int | float) and x  # NaN and Inf are strings here
        ]
        for path, (_, values) in shown.items()
    }
    heights = [level for points in levels.values() for _, level in points]
    if len(steps) < 2 or not heights:
        return None
    low, high = math.floor(min(heights)), math.floor(max(heights)) + 1
    dx, dy = _WIDTH / (len(steps) - 1), _HEIGHT / (high - low)
    lines = [
        (path, since[path], " ".join(f"{i * dx:.1f},{(high - y) * dy:.1f}" for i, y in points))
        for path, points in levels.items()
    ]
    decades = range(low, high + 1, math.ceil((high - low) / _MOST_TICKS))
    ticks = [(f"{10.0**y:g}" if abs(y) < 4 else f"1e{y}", (high - y) * dy) for y in decades]
    places = {step: i * dx for i, step in enumerate(steps)}
    return Chart(kind, lines, ticks, steps, places.get(onset))
