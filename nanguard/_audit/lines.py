"""Makes an `Audit` of what the meter has read."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from nanguard._arrays.predicates import is_inexact
from nanguard._audit.accuracy import Accuracy
from nanguard._audit.meter import Meter
from nanguard._audit.places import Place
from nanguard._audit.ports import Port
from nanguard._audit.readings import FLUSHED_UP_TO, NARROW, Reading, scalar_constants
from nanguard._audit.result import Audit, AuditLine
from nanguard._execution import retype
from nanguard._program import source_lines
from nanguard._program.ir import Op
from nanguard.report import Frame

_TIGHT_HEADROOM = 16
_NOTABLE_SHARE = 0.05
_NOTABLE_UNDERFLOW = 0.01
_NOTABLE_LOSS = 0.25  # in a narrow dtype. In float32 it is mostly an epsilon, meant to be lost


def audit_of(name: str, is_finite: bool, meter: Meter, port: Port, accuracy: Accuracy) -> Audit:
    lines = {
        place: _line(place, measured, port, accuracy.shares.get(place))
        for place, readings in meter.readings.items()
        if (measured := {op: x for op, x in readings.items() if x.sums.elements})
    }
    by_share = sorted(lines.values(), key=lambda x: x.error_share or 0)
    worst_of_line = {(x.file, x.line): x for x in by_share}
    return Audit(
        function=name,
        outputs_finite=is_finite,
        lines=tuple(sorted(lines.values(), key=lambda x: _badness(x, accuracy.is_small))),
        endless_loops=endless_loops(meter),
        reference=accuracy.reference,
        reason=accuracy.reason,
        errors=accuracy.errors,
        widen=tuple(worst_of_line[x] for x in accuracy.widen if x in worst_of_line),
        errors_if_widened=accuracy.errors_if_widened,
        _worst=accuracy.worst,
        _is_accurate=accuracy.is_small,
        _is_reference_partial=accuracy.is_partial,
        _large_arguments=tuple(
            path for path, x in meter.argument_sizes.items() if x > _limit("float16")
        ),
    )


def endless_loops(meter: Meter) -> tuple[Frame, ...]:
    cut = (op for line in meter.readings.values() for op, x in line.items() if x.sums.cuts)
    return tuple(dict.fromkeys(op.site.user_frame or Frame() for op in cut))


def _line(
    place: Place, readings: Mapping[Op, Reading], port: Port, share: float | None
) -> AuditLine:
    sums = {op: reading.sums for op, reading in readings.items()}
    headrooms = {op: _headroom(op, reading) for op, reading in readings.items()}
    worst = min(
        readings, key=lambda op: (not sums[op].nan, headrooms[op], op.record.only_moves_data)
    )
    frame = worst.site.user_frame
    narrowed = {op: x for op, x in readings.items() if not port.stays_wide(op)}
    typical = [2 ** (x.log_sizes / x.nonzero) for op in narrowed if (x := sums[op]).nonzero]
    constants = [x for op in narrowed for x in port.constants(op)]
    # What overflowed was larger than its dtype's limit, by an unknown amount.
    largest = [
        _limit(_dtype(op)) * 1.001 if sums[op].overflows else x.absmax for op, x in narrowed.items()
    ]
    return AuditLine(
        file=frame.file if frame else None,
        line=frame.line if frame else None,
        source=source_lines.source_line(frame) if frame else None,
        scope=place.scope,
        layer=place.layer,
        phase="backward" if place.backward else "forward",
        primitive=worst.name,
        dtype=str(_dtype(worst)),
        nan=sum(int(x.nan) for x in sums.values()),
        inf=sum(int(x.inf) for x in sums.values()),
        absmax=max(float(x.absmax) for x in readings.values()),
        headroom=min(headrooms.values()),
        underflow=max(x.underflows / x.elements for x in sums.values()),
        rounded_away=max(x.rounded_away / x.elements for x in sums.values()),
        would_overflow=tuple(x for x in NARROW if max(largest + constants, default=0) > _limit(x)),
        would_underflow=tuple(
            name
            for name in NARROW
            if any(
                getattr(sums[op], name) > sums[op].nonzero / 2 or sums[op].poles for op in narrowed
            )
            or any(x <= FLUSHED_UP_TO[name] for x in constants)
        ),
        error_share=share,
        _overflows=sum(int(x.overflows) for x in sums.values()),
        _lost_updates=max(
            x.rounded_away
            / x.elements
            * (retype.is_narrow(_dtype(op)) and not scalar_constants(op))
            for op, x in sums.items()
        ),
        _range=(min(typical), max(float(x.absmax) for x in narrowed.values())) if typical else None,
        _is_differentiated=any(op.site.differentiated for op in readings),
    )


def _badness(line: AuditLine, is_accurate: bool) -> tuple[Any, ...]:
    """Births; then causes of error; then what is near an end of its range, or would pass one."""
    share = 0 if is_accurate else line.error_share or 0
    is_tight = line.headroom < _TIGHT_HEADROOM or line.underflow > _NOTABLE_UNDERFLOW
    is_tight |= line.rounded_away > _NOTABLE_LOSS and jnp.dtype(line.dtype).itemsize < 4
    return (
        not (line.nan or line.inf),
        -share * (share > _NOTABLE_SHARE),
        "float16" not in line.would_overflow,
        not is_tight,
        "float16" not in line.would_underflow,
        line._range is None,  # it stays in float32, whatever the arguments are
        line.headroom,
        -line.nan - line.inf,
    )


def _headroom(op: Op, reading: Reading) -> float:
    if reading.sums.inf or reading.sums.overflows:
        return 0.0
    return _limit(_dtype(op)) / float(reading.absmax) if reading.absmax else math.inf


def _dtype(op: Op) -> Any:
    return next(x.aval.dtype for x in (*op.outputs, *op.inputs) if is_inexact(x.aval))


def _limit(dtype: Any) -> float:
    return float(jnp.finfo(dtype).max)
