"""What `audit` returns, and its table."""

import dataclasses
from typing import Any

from nanguard._render import strict_json, text
from nanguard.report import Frame

_LINES_SHOWN = 15
_HEADINGS = (
    *("line", "operation", "born", "absmax", "headroom"),
    *("underflow", "rounded away", "overflows in", "scope", ""),
)
_LEFT_OUT_IF_EMPTY = ("rounded away", "scope")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AuditLine:
    """The arithmetic of one source line, in one scope and one pass. Written masks are left out.

    Attributes:
        primitive: The line's worst operation; `dtype` is its result's.
        nan: How many NaN elements were born here, over all iterations; `inf` likewise.
        absmax: The largest finite magnitude.
        headroom: The factor by which the values can grow before one overflows; 0 if one did.
        underflow: The share of results that were flushed to zero, in the worst operation for that.
        rounded_away: The share of additions in which a term that was not 0 changed nothing.
        would_overflow: The narrow dtypes that could not hold this line's values.
    """

    file: str | None
    line: int | None
    source: str | None
    phase: str
    primitive: str
    dtype: str
    nan: int
    inf: int
    absmax: float
    headroom: float
    underflow: float
    would_overflow: tuple[str, ...]
    scope: str = ""
    rounded_away: float = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Audit:
    """`lines` has the worst first. If `outputs_finite`, every NaN and Inf in them was absorbed.

    `endless_loops` are those that a NaN or Inf kept running, so that the audit left them early.
    """

    __module__ = "nanguard"

    function: str
    outputs_finite: bool
    lines: tuple[AuditLine, ...]
    endless_loops: tuple[Frame, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the audit as strict JSON data."""
        return dict(strict_json.strict(dataclasses.asdict(self)))

    def __str__(self) -> str:
        rows = [_HEADINGS, *map(_row, self.lines[:_LINES_SHOWN])]
        columns = zip(*rows, strict=True)
        shown = [x for x in columns if x[0] not in _LEFT_OUT_IF_EMPTY or set(x[1:]) - {"-"}]
        widths = [max(map(len, column)) for column in shown]
        table = [
            "  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*shown, strict=True)
        ]
        if len(self.lines) > _LINES_SHOWN:
            table.append(f"... and {len(self.lines) - _LINES_SHOWN} more (audit.lines)")
        return "\n".join([f"Audit of {self.function}: {self._verdict()}", "", *table])

    def _verdict(self) -> str:
        if self.endless_loops:
            places = ", ".join(text.place(loop.file, loop.line) for loop in self.endless_loops)
            return f"a NaN or Inf kept the loop at {places} running, so it was left early."
        if not self.outputs_finite:
            return "the outputs hold NaN or Inf; nanguard.diagnose tells which line is to blame."
        births = sum(bool(line.nan or line.inf) for line in self.lines)
        if not births:
            return "no NaN or Inf is born."
        lines = "1 line" if births == 1 else f"{births} lines"
        return f"the outputs are finite, but NaN or Inf is born on {lines} and absorbed."


def _row(line: AuditLine) -> tuple[str, ...]:
    born = [f"{count} {kind}" for count, kind in ((line.nan, "NaN"), (line.inf, "Inf")) if count]
    return (
        text.place(line.file, line.line) + (" (backward)" if line.phase == "backward" else ""),
        f"{line.primitive} {line.dtype}",
        ", ".join(born) or "-",
        f"{line.absmax:.3g}",
        f"{line.headroom:.3g}x",
        f"{line.underflow:.2%}" if line.underflow else "-",
        f"{line.rounded_away:.2%}" if line.rounded_away else "-",
        line.would_overflow[0] if line.would_overflow else "-",
        line.scope or "-",
        (line.source or "")[:60],
    )
