"""`audit`: runs a step once, and groups what its operations did by source line and scope."""

import collections
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from nanguard._arrays.predicates import is_inexact
from nanguard._arrays.screening import undisturbed
from nanguard._audit import meter
from nanguard._audit.meter import Reading
from nanguard._audit.result import Audit, AuditLine
from nanguard._errors import CannotReplay, UsageError
from nanguard._program import capture, source_lines
from nanguard._program.ir import Op
from nanguard._roles import Roles
from nanguard._runners import fitting
from nanguard._trouble import hides_frames
from nanguard._watch import api
from nanguard._watch.wrapper import bare
from nanguard.report import ArraySummary, Frame

_NARROW = ("float16", "float8_e5m2", "float8_e4m3fn")  # widest range first
_TIGHT_HEADROOM = 16
_NOTABLE_UNDERFLOW = 0.01
_NOTABLE_LOSS = (
    0.25  # in a narrow dtype. In float32 it is mostly an epsilon, which is meant to be lost
)


@hides_frames
def audit(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Audit:
    """Find faults that never reach the output, and how close each line is to its dtype's limits.

    Runs `fn` once, op by op, with no side effects and no donation. Print the result for a table.
    """
    if not callable(fn):
        raise UsageError(f"audit needs a function, and got {type(fn).__name__}.")
    options = api.options_of(fn)
    with undisturbed():
        try:
            trace = capture.capture(bare(fn), (args, kwargs))
            program = trace.for_replay
        except CannotReplay as error:
            raise UsageError(f"Cannot audit {options.name}: {error}.") from error
        selection = fitting.fitted(options, Roles.of_trace(trace)).selection
        inputs = [leaf for _, leaf in capture.traced_inputs(fn, (args, kwargs))]
        bad: list[ArraySummary] = []
        readings = meter.run(
            program,
            [jnp.asarray(value) for value in trace.input_values(inputs)],
            lambda i, output: bad.extend(selection.confirm([(trace.output_paths[i], output)])),
        )
    by_line: dict[Any, dict[Op, Reading]] = collections.defaultdict(dict)
    for op, reading in readings.items():
        if reading.elements:
            frame = op.site.user_frame or Frame()
            by_line[frame.file, frame.line, op.site.scope, op.backward][op] = reading
    return Audit(
        function=options.name,
        outputs_finite=not bad,
        lines=tuple(sorted(map(_line, by_line.values()), key=_badness)),
        endless_loops=tuple(op.site.user_frame or Frame() for op in readings if readings[op].cuts),
    )


def _line(readings: dict[Op, Reading]) -> AuditLine:
    worst = min(readings, key=lambda op: (not readings[op].nan, _headroom(op, readings[op])))
    frame = worst.site.user_frame
    absmax = max(float(reading.absmax) for reading in readings.values())
    overflowed = [_limit(_dtype(op)) for op, reading in readings.items() if _overflows(op, reading)]
    return AuditLine(
        file=frame.file if frame else None,
        line=frame.line if frame else None,
        source=source_lines.source_line(frame) if frame else None,
        scope=worst.site.scope,
        phase="backward" if worst.backward else "forward",
        primitive=worst.name,
        dtype=str(_dtype(worst)),
        nan=sum(int(reading.nan) for reading in readings.values()),
        inf=sum(int(reading.inf) for reading in readings.values()),
        absmax=absmax,
        headroom=min(_headroom(*pair) for pair in readings.items()),
        underflow=max(float(r.underflows / r.elements) for r in readings.values()),
        rounded_away=max(float(r.rounded_away / r.elements) for r in readings.values()),
        would_overflow=tuple(
            name
            for name in _NARROW
            if absmax > _limit(name) or any(limit >= _limit(name) for limit in overflowed)
        ),
    )


def _badness(line: AuditLine) -> tuple[Any, ...]:
    """Births first; then lines near either end of their range; then the rest by headroom."""
    is_tight = line.headroom < _TIGHT_HEADROOM or line.underflow > _NOTABLE_UNDERFLOW
    is_tight |= line.rounded_away > _NOTABLE_LOSS and jnp.dtype(line.dtype).itemsize < 4
    return not (line.nan or line.inf), not is_tight, line.headroom, -line.nan - line.inf


def _overflows(op: Op, reading: Reading) -> bool:
    is_cast_without_inf = op.name == "convert_element_type" and reading.nan
    return bool(reading.inf or is_cast_without_inf)


def _headroom(op: Op, reading: Reading) -> float:
    if _overflows(op, reading):
        return 0.0
    return _limit(_dtype(op)) / float(reading.absmax) if reading.absmax else math.inf


def _dtype(op: Op) -> Any:
    return next(var.aval.dtype for var in op.outputs if is_inexact(var.aval))


def _limit(dtype: Any) -> float:
    return float(jnp.finfo(dtype).max)
