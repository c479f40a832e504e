"""Decides `Report.cause` from the evidence. Where that falls short, the cause is unknown."""

import jax.numpy as jnp
import numpy as np

from nanguard._diagnosis.explain import derivatives, saturation
from nanguard._diagnosis.explain.evidence import Evidence
from nanguard._diagnosis.origin import op_by_op
from nanguard._program.ir import Const


def decide(evidence: Evidence, *, is_compiled_only: bool) -> str:
    # Behind a saturated function, the compiler's rounding only gives the last push.
    position = evidence.op.record.pole_operand if evidence.search.pinned else None
    if is_compiled_only and (position is None or not saturation.behind(evidence, position)):
        return "rounding"
    if evidence.is_wrap:
        return "integer_overflow"
    if evidence.where() is not None:
        return "masked_gradient"
    if evidence.is_input:
        return "bad_input"
    if evidence.is_constant:
        return _of_constant(evidence)
    if evidence.op.record.is_extremum:
        return "empty_reduction"
    if evidence.stray_index is not None:
        return "index_out_of_range"
    if _is_singular(evidence):
        is_qr = evidence.function is not None and evidence.function.name == "qr"
        return "singular_derivative" if is_qr else "singular_matrix"
    cause = _of_arithmetic(evidence)
    return "singular_derivative" if _only_derivative_fails(evidence, cause) else cause


def _of_constant(evidence: Evidence) -> str:
    op, given = evidence.op, evidence.bad_operand
    if evidence.kind == "nan" and given is not None and not np.isnan(given):
        return "mask"
    reduced = [op, *(x for x, _ in evidence.passage() if x.site.outside_jax == op.site.outside_jax)]
    if evidence.birth.written:
        return "bad_constant"
    if any(x.record.is_extremum for x in reduced):
        return "empty_reduction"
    return "library_gave_up"


def _is_singular(evidence: Evidence) -> bool:
    op = evidence.op
    if op.name == "cholesky":
        return all(map(op_by_op.is_finite, evidence.birth.operands))
    if op.name == "triangular_solve":
        if op.params["unit_diagonal"] or evidence.matrix is None:
            return False
        pivots = np.abs(np.diagonal(evidence.matrix))
        return bool(pivots.min() <= pivots.max() * float(jnp.finfo(evidence.dtype).eps))
    if _of_arithmetic(evidence) != "pole" or evidence.function is not None:
        return False
    source = evidence.chain(-1).steps[-1:]  # as in `slogdet`, which takes the log of a pivot
    return any(step.op.name == "lu" for step in source)


def _of_arithmetic(evidence: Evidence) -> str:
    record = evidence.op.record
    values = [0 if evidence.is_zero(value) else value for value in evidence.values]
    if any(isinstance(value, complex) for value in values):
        is_pole = record.has_edge and values[record.pole_operand] == 0
        return "pole" if is_pole else "overflow" if record.overflows else "unknown"
    if record.has_pole_at(*values):
        return "pole"
    if record.is_undefined_at(*values):
        return "outside_domain"
    # Of an array that could not be looked into, a written Inf may be the real reason.
    is_seen = evidence.step is not None or record.is_elementwise
    is_finite = is_seen or all(map(op_by_op.is_finite, evidence.birth.operands))
    return "overflow" if record.overflows and is_finite else "unknown"


def _only_derivative_fails(evidence: Evidence, cause: str) -> bool:
    op, function = evidence.op, evidence.function
    if function is None:
        return cause == "pole" and derivatives.is_custom_rule(op)
    if cause == "overflow":  # by a divisor near 0, and not by a cotangent that was huge already
        small = abs(evidence.values[-1 if op.name == "div" else 0]) if evidence.values else 1
        return bool(small < 1 and (op.name != "div" or abs(evidence.values[0]) * small < 1))
    if cause == "outside_domain":  # the derivative by the exponent takes the log of the base
        return function.name == "pow" and op.name == "log"
    if function.name == "pow" and isinstance(exponent := function.inputs[1], Const):
        return cause == "pole" and bool(np.all(np.asarray(exponent.value) >= 0))
    return cause == "pole" and function.record.is_finite_where_steep
