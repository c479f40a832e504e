"""Fills the template. Jinja escapes every piece of the user's text."""

from __future__ import annotations

import functools
import itertools
from typing import TYPE_CHECKING, Any

from nanguard._errors import import_extra
from nanguard._render import audits, charts, text

if TYPE_CHECKING:
    from nanguard._audit.result import Audit
    from nanguard.report import Report

_CELL_KINDS = {"n": "nan", "i": "inf", "?": "unseen"}


def document(report: Report) -> str:
    """One self-contained file, with no scripts."""
    return _render("document.html", report)


def fragment(report: Report) -> str:
    return _render("report.html", report)


def of_audit(audit: Audit) -> str:
    template = _environment().get_template("audit.html")
    return str(template.render(audit=audit, audits=audits, chart=audits.RangeChart(audit)))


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
            charts=charts.of(report.history, report.onset if report.rate is None else None),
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
