"""Fills the template. Jinja escapes every piece of the user's text."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nanguard._errors import import_extra
from nanguard._render import text

if TYPE_CHECKING:
    from nanguard.report import Report

_LEAVES_CHARTED = 6
_CHART_WIDTH, _CHART_HEIGHT = 600, 160
_CELL_KINDS = {"n": "nan", "i": "inf", "?": "unseen"}


def document(report: Report) -> str:
    """One self-contained file, with no scripts."""
    return _render("document.html", report)


def fragment(report: Report) -> str:
    return _render("report.html", report)


def _render(template: str, report: Report) -> str:
    origin, rows = report.origin, report._exhibits.get("map", ())
    own_line = [(origin.line, origin.source)] if origin and origin.source else []
    return str(
        _environment()
        .get_template(template)
        .render(
            report=report,
            text=text,
            source=report._exhibits.get("source") or own_line,
            map_size=(len(rows[0]), len(rows)) if rows else None,
            map_runs=_runs(rows),
            chart=_chart(report.history),
        )
    )


@functools.cache
def _environment() -> Any:
    jinja2 = import_extra("jinja2", "html")
    loader = jinja2.PackageLoader("nanguard._render", "templates")
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)


def _runs(rows: list[str]) -> list[tuple[str, int, int, int]]:
    """Each stretch of bad cells: its kind, column, row and length."""
    runs = []
    for y, row in enumerate(rows):
        x = 0
        for cell, group in itertools.groupby(row):
            length = len(list(group))
            if cell in _CELL_KINDS:
                runs.append((_CELL_KINDS[cell], x, y, length))
            x += length
    return runs


@dataclasses.dataclass(frozen=True)
class _Chart:
    """The history as the template draws it. `low` and `high` are the ends of its axis."""

    lines: list[tuple[str, Any, str]]  # a leaf, the step since which it grew, and SVG points
    steps: list[Any]
    low: float
    high: float


def _chart(history: Mapping[str, Any]) -> _Chart | None:
    """The leaves that grew first, on a log scale."""
    shown = dict(itertools.islice(history.items(), _LEAVES_CHARTED))
    levels = {
        path: [(i, math.log10(x)) for i, x in enumerate(series["absmax"]) if _is_positive(x)]
        for path, series in shown.items()
    }
    heights = [level for points in levels.values() for _, level in points]
    if not heights:
        return None
    steps = next(iter(shown.values()))["steps"]
    low, high = min(heights), max(heights)
    dx, dy = _CHART_WIDTH / max(len(steps) - 1, 1), _CHART_HEIGHT / ((high - low) or 1)
    lines = [
        (
            path,
            shown[path].get("growing_since"),
            " ".join(f"{i * dx:.1f},{_CHART_HEIGHT - (y - low) * dy:.1f}" for i, y in points),
        )
        for path, points in levels.items()
    ]
    return _Chart(lines, steps, 10**low, 10**high)


def _is_positive(value: Any) -> bool:
    return isinstance(value, int | float) and value > 0  # NaN and Inf are strings here
