"""An audit's conclusion, tables and chart, for text and for the page."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp

from nanguard._render import text

if TYPE_CHECKING:
    from nanguard._audit.result import Audit, AuditLine

LINES_SHOWN = 15

_HEADINGS = (
    *("line", "layer", "operation", "born", "error share", "absmax", "headroom"),
    *("underflow", "rounded away", "overflows in", "vanishes in", ""),
)
_NAMES_SHOWN = 4
_WIDTH = 600


class Span(NamedTuple):
    """One pass through one layer."""

    name: str
    phase: str
    low: float
    high: float
    overflows_in: str
    vanishes_in: str


def format_audit(audit: Audit) -> str:
    lines = [f"Audit of {audit.function}: {conclusion(audit)}", ""]
    lines += _aligned(table(audit.lines[:LINES_SHOWN]))
    if len(audit.lines) > LINES_SHOWN:
        lines.append(f"... and {len(audit.lines) - LINES_SHOWN} more (audit.lines)")
    return "\n".join(lines)


def conclusion(audit: Audit) -> str:
    """Two sentences at most: what is wrong now, and what to do or to expect."""
    facts = [x for x in (_births(audit), _error(audit)) if x] or ["no NaN or Inf is born"]
    first, second = facts[0], _advice(audit) or _lost_updates(audit) or _forecast(audit)
    if len(facts) > 1:
        second = f"{facts[1]}, and {second}" if audit.widen else facts[1]
    if second and not second.startswith(audit._worst or "return"):  # a path keeps its case
        second = second[0].upper() + second[1:]
    return f"{first}. {second}." if second else f"{first}."


def _births(audit: Audit) -> str | None:
    if audit.endless_loops:
        places = ", ".join(text.place(loop.file, loop.line) for loop in audit.endless_loops)
        return f"a NaN or Inf kept the loop at {places} running, so it was left early"
    if not audit.outputs_finite:
        return "the outputs hold NaN or Inf; nanguard.diagnose tells which line is to blame"
    if births := _places(line for line in audit.lines if line.nan or line.inf):
        count = "1 line" if len(births) == 1 else f"{len(births)} lines"
        return f"the outputs are finite, but NaN or Inf is born on {count} and absorbed"
    return None


def _error(audit: Audit) -> str | None:
    if audit.reference is None:
        return audit.reason and f"the results' error is not known, because {audit.reason}"
    if audit._worst is None:
        return None
    error = audit.errors[audit._worst]
    if not audit.outputs_finite:
        is_mended = error == math.inf
        return f"in {audit.reference} {audit._worst} is finite" if is_mended else None
    reference = (
        audit.reference
        + " (with the same narrow constants and random draws)" * audit._is_reference_partial
    )
    if not audit._is_accurate:
        return f"{audit._worst} is off by {share(error)} from {reference}"
    how = f"are within {share(error)} of" if error else "equal"
    zeros = [path for path, x in audit.errors.items() if x > error]
    exception = f", apart from {_listed(zeros, 1)}, about 0 there" if zeros else ""
    return f"the results {how} those in {reference}{exception}"


def _lost_updates(audit: Audit) -> str | None:
    line = max(audit.lines, key=lambda x: x._lost_updates, default=None)
    if line is None or line._lost_updates < 0.5:
        return None
    place = text.place(line.file, line.line)
    return f"at {place}, {share(line._lost_updates)} of additions change nothing"


def _advice(audit: Audit) -> str | None:
    if audit.widen and audit._worst:
        left = share(audit.errors_if_widened[audit._worst])
        lines = _listed(_places(audit.widen), len(audit.widen))
        return f"with {lines} in {audit.reference} its error is {left}"
    if audit.reference and audit.reason:
        return f"the lines at fault are not known, because {audit.reason}"
    return None if audit._is_accurate else "widening a few lines would not remove much of that"


def _forecast(audit: Audit) -> str | None:
    if any(line.dtype == "float16" for line in audit.lines):
        return None

    def where(lines: list[AuditLine]) -> str:
        layers = sorted({line.layer for line in lines if line.layer}, key=_natural)
        return _listed(_places(lines)) + (f" (in {_listed(layers)})" if layers else "")

    over = [line for line in audit.lines if "float16" in line.would_overflow]
    under = [line for line in audit.lines if "float16" in line.would_underflow]
    risks = [f"{where(over)} would overflow"] if over else []
    if audit._large_arguments:
        risks.append(f"the argument {_listed(audit._large_arguments)} would not fit")
    risks += [f"values would vanish at {where(under)}"] if under else []
    return f"in float16, {', and '.join(risks)}" if risks else "every line fits float16's range"


def _places(lines: Iterable[AuditLine]) -> list[str]:
    return list(dict.fromkeys(text.place(line.file, line.line) for line in lines))


def _listed(names: Sequence[str], most: int = _NAMES_SHOWN) -> str:
    *first, last = [*names[:most], f"{len(names) - most} more"] if len(names) > most else names
    return f"{', '.join(first)} and {last}" if first else last


def _natural(name: str) -> list[object]:
    return [int(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d+)", name))]


def share(x: float) -> str:
    return f"{float(f'{100 * x:.2g}'):g}%" if 1e-4 <= x < 100 else f"{x:.1g}"


def table(lines: Sequence[AuditLine]) -> list[tuple[str, ...]]:
    """The headings, and a row for each line. A column that would be empty is left out."""
    columns = zip(_HEADINGS, *map(_row, lines), strict=True)
    return list(zip(*(x for x in columns if set(x[1:]) - {"-"}), strict=True))


def _row(line: AuditLine) -> tuple[str, ...]:
    born = [f"{count} {kind}" for count, kind in ((line.nan, "NaN"), (line.inf, "Inf")) if count]
    return (
        text.place(line.file, line.line) + (" (backward)" if line.phase == "backward" else ""),
        _where_in_the_model(line),
        f"{line.primitive} {line.dtype}",
        ", ".join(born) or "-",
        f"{line.error_share:.0%}" if (line.error_share or 0) >= 0.005 else "-",
        f"{line.absmax:.3g}",
        f"{line.headroom:.3g}x" if line.headroom < math.inf else "-",
        f"{line.underflow:.2%}" if line.underflow else "-",
        f"{line.rounded_away:.2%}" if line.rounded_away else "-",
        (*line.would_overflow, "-")[0],
        (*line.would_underflow, "-")[0],
        (line.source or "")[:60],
    )


def _where_in_the_model(line: AuditLine) -> str:
    """A scope says more than the layer that it starts with, unless it is a library's long one."""
    scope = _own_scope(line)
    is_telling = scope.startswith(line.layer or "") and scope.count("/") < 3
    return (scope if is_telling else line.layer) or scope.partition("/")[0] or "-"


def _own_scope(line: AuditLine) -> str:
    """`einsum` adds its subscripts as one."""
    return "/".join(x for x in line.scope.split("/") if "->" not in x)


def _aligned(rows: list[tuple[str, ...]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def layer_of(line: AuditLine) -> str:
    return line.layer or _own_scope(line).partition("/")[0] or "no layer"


def spans(audit: Audit) -> list[Span]:
    """For each layer; or for each line, if the step shows no layers."""
    has_layers, groups = (
        any(x.layer or _own_scope(x) for x in audit.lines),
        collections.defaultdict(list),
    )
    for line in (x for x in audit.lines if x._range):
        name = layer_of(line) if has_layers else text.place(line.file, line.line)
        groups[name, line.phase].append(line)
    found = [
        Span(
            *key,
            low=min(x._range[0] for x in lines if x._range),
            high=max(x._range[1] for x in lines if x._range),
            overflows_in=(*max((x.would_overflow for x in lines), key=len), "")[0],
            vanishes_in=(*max((x.would_underflow for x in lines), key=len), "")[0],
        )
        for key, lines in groups.items()
    ]
    return sorted(found, key=lambda x: (x.phase != "forward", _natural(x.name)))


class RangeChart:
    """Magnitudes on a log axis. Places are in the SVG's units, from its left."""

    def __init__(self, audit: Audit) -> None:
        self.spans = spans(audit)
        self.limits = {
            name: (float(jnp.finfo(name).smallest_subnormal), float(jnp.finfo(name).max))
            for name in ("float16", "float8_e5m2", "float8_e4m3fn")
        }
        ends = [*self.limits["float16"], *(x for span in self.spans for x in (span.low, span.high))]
        decades = [math.log10(max(x, 1e-300)) for x in ends]
        self._low, self._high = math.floor(min(decades)), math.floor(max(decades)) + 1
        self.ticks = range(self._low, self._high + 1, math.ceil((self._high - self._low) / 10))

    def at(self, x: float) -> float:
        return self.at_decade(math.log10(max(x, 1e-300)))

    def at_decade(self, decade: float) -> float:
        return round((decade - self._low) * _WIDTH / (self._high - self._low), 1)
