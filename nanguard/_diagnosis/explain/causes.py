"""Decides `Report.cause` from the evidence. Where that falls short, the cause is unknown."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from nanguard._diagnosis.explain import derivatives
from nanguard._diagnosis.explain.evidence import Evidence
from nanguard._diagnosis.origin import op_by_op, rules
from nanguard._program.idioms import EXTREMA
from nanguard._program.ir import Const

_Test = Callable[..., Any]


def _each(names: str, test: _Test) -> dict[str, _Test]:
    return dict.fromkeys(names.split(), test)


# Each test takes the operands of one element, with subnormals as the device reads them.
_POLES = {
    **_each("div rem", lambda x, y: y == 0),
    **_each("log log2 rsqrt reciprocal integer_pow", lambda x: x == 0),
    **_each("log1p log2p1", lambda x: x == -1),
    **_each("atanh erf_inv", lambda x: abs(x) == 1),
    **_each("lgamma digamma", lambda x: x <= 0 and x == round(x)),
    **_each("polygamma zeta", lambda n, x: x <= 0 and x == round(x)),
    **_each("pow", lambda x, y: x == 0),
}
_OUTSIDE_DOMAIN = {
    **_each("sqrt rsqrt log log2", lambda x: x < 0),
    **_each("log1p log2p1", lambda x: x < -1),
    **_each("acos asin acospi asinpi atanh atanpi erf_inv", lambda x: abs(x) > 1),
    **_each("acosh", lambda x: x < 1),
    **_each("pow", lambda x, y: x < 0 and y != round(y)),
    **_each("igamma igammac", lambda a, x: a <= 0 or x < 0),
    **_each("regularized_incomplete_beta", lambda a, b, x: min(a, b) <= 0 or not 0 <= x <= 1),
}
# With finite operands, and no pole, these fail only by growing too large.
_GROWING = """
    abs add add_any conv_general_dilated convert_element_type cosh cumprod cumsum div dot_general
    exp exp2 exp2m1 expm1 fft fma fmuladd integer_pow lgamma mul one_minus_square pow psum
    psum_invariant ragged_dot_general reciprocal reduce_precision reduce_prod reduce_scatter
    reduce_sum reduce_window_sum scatter-add scatter-mul scatter-sub sinh square sub
    triangular_solve
""".split()  # noqa: SIM905
# Where the derivative of one of these divides by 0, its value is infinite too.
_INFINITE_AT_ZERO = ("atanh", "div", "integer_pow", "lgamma", "log", "log1p", "log2", "rsqrt")


def decide(evidence: Evidence) -> str:
    if evidence.where is not None:
        return "masked_gradient"
    if evidence.is_input:
        return "bad_input"
    if evidence.birth.written or evidence.bad_operand is not None:
        return _of_constant(evidence)
    if evidence.op.name in EXTREMA:
        return "empty_reduction"
    if evidence.wrap is not None:
        return "integer_overflow"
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
    reduced = [op, *(x for x, _ in evidence.passage if x.site.outside_jax == op.site.outside_jax)]
    if evidence.birth.written:
        return "bad_constant"
    if any(x.name in EXTREMA for x in reduced):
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
    name = evidence.op.name
    values = [0 if evidence.is_zero(value) else value for value in evidence.values]
    if any(isinstance(value, complex) for value in values):
        is_pole = name in ("div", "log", "pow", "integer_pow", "rsqrt") and 0 in values
        return "pole" if is_pole else "overflow" if name in _GROWING else "unknown"
    if name in _POLES and _POLES[name](*values):
        return "pole"
    if name in _OUTSIDE_DOMAIN and _OUTSIDE_DOMAIN[name](*values):
        return "outside_domain"
    # Of an array that could not be looked into, a written Inf may be the real reason.
    is_seen = evidence.step is not None or rules.is_elementwise(evidence.op)
    is_finite = is_seen or all(map(op_by_op.is_finite, evidence.birth.operands))
    return "overflow" if name in _GROWING and is_finite else "unknown"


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
    return cause == "pole" and function.name not in _INFINITE_AT_ZERO
