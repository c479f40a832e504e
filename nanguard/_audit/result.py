"""What `audit` returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from nanguard._render import audits, page, strict_json
from nanguard.report import Frame


def _private(default: Any) -> Any:
    return dataclasses.field(default=default, repr=False, compare=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AuditLine:
    """The arithmetic of one source line, in one scope, layer and pass. Written masks are left out.

    Attributes:
        primitive: The line's worst operation; `dtype` is its result's.
        nan: How many NaN elements were born here, over all iterations; `inf` likewise.
        absmax: The largest finite magnitude.
        headroom: The factor by which the values can grow before one overflows; 0 if one did.
        underflow: The share of results that were flushed to zero, in the worst operation for that.
        rounded_away: The share of additions in which a term that was not 0 changed nothing.
        would_overflow: The narrow dtypes that could not hold this line's values or constants. What
            the code computes in float32 whatever its arguments' dtype does not count.
        would_underflow: Those that would flush a constant, or most results of an operation, to 0.
        error_share: This line's share of the results' squared error; None if not measured.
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
    layer: str | None = None
    would_underflow: tuple[str, ...] = ()
    error_share: float | None = None

    _overflows: int = _private(0)
    _lost_updates: float = _private(0.0)  # as `rounded_away`, in a narrow dtype and for no epsilon
    # From the least geometric mean of an operation's results to the largest result.
    _range: tuple[float, float] | None = _private(None)
    _is_differentiated: bool = _private(False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Audit:
    """`lines` has the worst first. If `outputs_finite`, every NaN and Inf in them was absorbed.

    Attributes:
        endless_loops: Those that a NaN or Inf kept running, so that the audit left them early.
        reference: The dtype in which the step ran again. If that is None, `reason` says why.
        errors: By each result's path, `|result - reference| / |reference|` in the 2-norm.
        widen: A few source lines to compute in that dtype. Empty if the error is small, or if no
            few lines remove much of it.
        errors_if_widened: The errors of a run with those lines widened, in every layer.
    """

    __module__ = "nanguard"

    function: str
    outputs_finite: bool
    lines: tuple[AuditLine, ...]
    endless_loops: tuple[Frame, ...] = ()
    reference: str | None = None
    reason: str | None = None
    errors: Mapping[str, float] = dataclasses.field(default_factory=dict, hash=False)
    widen: tuple[AuditLine, ...] = ()
    errors_if_widened: Mapping[str, float] = dataclasses.field(default_factory=dict, hash=False)

    _worst: str | None = _private(None)  # the result with the largest error that is not mere noise
    _is_accurate: bool = _private(True)
    _is_reference_partial: bool = _private(False)
    _large_arguments: tuple[str, ...] = _private(())  # too large for float16

    def to_dict(self) -> dict[str, Any]:
        """Return the audit as strict JSON data."""
        public = dataclasses.asdict(
            self, dict_factory=lambda x: {k: v for k, v in x if k[0] != "_"}
        )
        return dict(strict_json.strict(public))

    def __str__(self) -> str:
        return audits.format_audit(self)

    def _repr_html_(self) -> str | None:
        try:
            return page.of_audit(self)
        except ImportError:
            return None  # without the `html` extra, notebooks fall back on text

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
