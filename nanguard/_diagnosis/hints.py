"""The likely cause and the usual fix, from the operation at fault and its operands."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from nanguard.report import Origin


@dataclasses.dataclass(frozen=True)
class _Fault:
    """The facts that a hint may rest on."""

    origin: Origin
    values: Sequence[Any]  # the operands at the culprit element, if the operation is elementwise
    dtype: Any
    differentiated: frozenset[str]  # the forward primitives of the same call, if this is backward

    @property
    def limit(self) -> str:
        return f"{self.dtype}'s largest value, {float(jnp.finfo(self.dtype).max):.3g}"


_Hint = Callable[[_Fault], str | None]
_BY_PRIMITIVE: dict[str, _Hint] = {}

_DOUBLE_WHERE = (
    "A `where` on the result does not protect the gradient: make the argument safe first, as in "
    "`f(jnp.where(ok, x, 1.0))`."
)
_DERIVATIVES = {
    "sqrt": "The derivative of sqrt (and so of a norm or a standard deviation) is infinite at 0. "
    "Add an epsilon under the root, as in `jnp.sqrt(jnp.sum(x * x) + 1e-12)`.",
    "rsqrt": "The derivative of rsqrt overflows near 0. Add an epsilon to its argument.",
    "acos": "The derivative of arccos is infinite at 1 and -1. Clip its argument inside them.",
    "asin": "The derivative of arcsin is infinite at 1 and -1. Clip its argument inside them.",
    "atan2": "The angle of the point (0, 0) has no derivative. " + _DOUBLE_WHERE,
    "log": "The derivative of log is 1 / x, and x is 0. " + _DOUBLE_WHERE,
    "pow": "A power below 1 has an infinite derivative at 0. Add an epsilon to the base.",
    "eigh": "The derivative of eigh divides by the gaps between eigenvalues, and two are equal. "
    "Perturb the matrix to part them, or differentiate only the eigenvalues.",
    "svd": "The derivative of svd divides by the gaps between singular values, and two are equal "
    "or zero. Perturb the matrix, or use `compute_uv=False`.",
}


def for_input(origin: Origin) -> str:
    return (
        f"The fault is older than this call. Look at what produced {origin.input}: the data "
        "loader, a restored checkpoint, or an earlier step that was not watched."
    )


def for_constant(origin: Origin) -> str:
    if origin.kind == "inf":
        return "This Inf is a constant that the code writes, not the result of arithmetic."
    return (
        "This NaN is a constant that the code writes or captures. Replace it before it is "
        "returned, or pass `ignore=` for a leaf that holds NaN on purpose."
    )


def for_legal_inf(paths: Sequence[str]) -> str:
    return f" If the Inf is meant to be there, pass `allow_inf={list(paths)!r}`."


def for_operation(
    origin: Origin, values: Sequence[Any], dtype: Any, differentiated: frozenset[str]
) -> str:
    fault = _Fault(origin, values, dtype, differentiated)
    specific = _BY_PRIMITIVE.get(origin.primitive or "", lambda fault: None)
    return _from_mask(fault) or _from_derivative(fault) or specific(fault) or _general(fault)


def _from_mask(fault: _Fault) -> str | None:
    has_inf = any(operand.posinf or operand.neginf for operand in fault.origin.operands)
    if fault.origin.kind != "nan" or not (
        np.isinf(fault.values).any() if fault.values else has_inf
    ):
        return None
    if fault.origin.primitive == "sub":
        return (
            "Both sides are the same written Inf, as when every position of a softmax row is "
            "masked (a padding row, say). Mask with a large finite value such as "
            "`jnp.finfo(dtype).min`, or let each row keep one position."
        )
    return (
        "A written Inf, such as a mask, became NaN here (0 * inf, or inf - inf). Apply the mask "
        "with `jnp.where`, or use a large finite value such as `jnp.finfo(dtype).min`."
    )


def _from_derivative(fault: _Fault) -> str | None:
    is_singular = 0 in fault.values or (fault.origin.primitive == "rsqrt" and fault.values)
    if not (fault.differentiated and is_singular):
        return None
    known = (hint for name, hint in _DERIVATIVES.items() if name in fault.differentiated)
    return next(known, "The derivative here divides by zero. " + _DOUBLE_WHERE)


def _general(fault: _Fault) -> str:
    if fault.origin.kind == "nan" and _has_inf(fault.dtype):
        return (
            f"{fault.origin.primitive} is not defined for these operands. Check their range "
            "(exc.report.origin.operands), and clip or mask them first."
        )
    if fault.dtype.itemsize < 4:
        remedy = "Do this part in float32, or scale the operands down first."
    else:
        remedy = (
            "Values this large come from inputs that are not normalised, or from a run that is "
            "diverging: check the data's scale, lower the learning rate, or clip gradients."
        )
    return f"The result of {fault.origin.primitive} is beyond {fault.limit}. {remedy}"


def _has_inf(dtype: Any) -> bool:
    return bool(np.isinf(np.array(math.inf).astype(dtype)))


def _hint(names: str) -> Callable[[_Hint], _Hint]:
    def register(hint: _Hint) -> _Hint:
        _BY_PRIMITIVE.update(dict.fromkeys(names.split(), hint))
        return hint

    return register


@_hint("div rem")
def _division(fault: _Fault) -> str | None:
    numerator, divisor = fault.values
    if abs(divisor) >= float(jnp.finfo(jnp.float32).tiny):
        return None
    if fault.dtype == jnp.float16:
        return (
            "The divisor is 0. In float16 anything below 6e-8 is 0, an epsilon of 1e-8 too. Use "
            "float32 here, or an epsilon of 1e-4."
        )
    if numerator == 0:
        return (
            "This is 0 / 0, as in a mean over an empty mask, or normalising something constant. "
            "Add an epsilon to the divisor, or bound it with `jnp.maximum`."
        )
    return "The divisor is 0. Add an epsilon to it, or bound it with `jnp.maximum`."


@_hint("log log2 log1p")
def _logarithm(fault: _Fault) -> str:
    edge = -1 if fault.origin.primitive == "log1p" else 0
    if fault.origin.kind == "nan":
        return f"The argument is below {edge}. Find out why, or bound it with `jnp.maximum`."
    return (
        "This is the log of 0, often a probability that underflowed. Use `jax.nn.log_softmax` or "
        "`log_sigmoid` on the logits, `jax.scipy.special.xlogy` for p * log(p), or add an epsilon."
    )


@_hint("sqrt rsqrt")
def _root(fault: _Fault) -> str:
    if fault.origin.kind == "inf":
        return "This is 1 / sqrt(0). Add an epsilon that the dtype can hold to the argument."
    return (
        f"The argument is negative ({fault.values[0]:.3g}). If rounding did that, as it can to "
        "E[x^2] - E[x]^2, clamp it with `jnp.maximum(x, 0)`."
    )


@_hint("exp exp2 expm1 sinh cosh")
def _exponential(fault: _Fault) -> str:
    base = 2 if fault.origin.primitive == "exp2" else math.e
    largest = math.log(float(jnp.finfo(fault.dtype).max), base)
    return (
        f"{fault.origin.primitive} overflows {fault.dtype} above about {largest:.1f}. Subtract "
        "the maximum first (`jax.nn.softmax` and `logsumexp` do), or clip the argument."
    )


@_hint("pow integer_pow")
def _power(fault: _Fault) -> str | None:
    if fault.values[0] == 0:
        return "A negative power of 0 divides by zero. Add an epsilon to the base."
    if fault.origin.kind == "nan":
        return "A negative base has no fractional power. Clamp the base, or raise its magnitude."
    return None


@_hint("acos asin atanh erf_inv")
def _inverse(fault: _Fault) -> str:
    return (
        f"{fault.origin.primitive} needs an argument inside (-1, 1), and got {fault.values[0]!r}. "
        "Clip it to a little inside that range."
    )


@_hint("convert_element_type")
def _cast(fault: _Fault) -> str:
    no_inf = "" if _has_inf(fault.dtype) else " The format has no Inf, so it overflows to NaN."
    return f"The value is beyond {fault.limit}.{no_inf} Scale or clip it before the cast."


@_hint("gather")
def _lookup(fault: _Fault) -> str:
    table, indices = fault.origin.operands[:2]
    return (
        f"An index is out of range, which fills the result with NaN: the indices run from "
        f"{indices.min:g} to {indices.max:g}, and the array has shape {table.shape}."
    )


@_hint("cholesky")
def _cholesky(fault: _Fault) -> str:
    return (
        "The matrix is not positive definite. Add more jitter to its diagonal, work in float64, "
        "or build it as `a @ a.T`."
    )


@_hint("triangular_solve lu")
def _solve(fault: _Fault) -> str:
    return (
        "The matrix is singular, or nearly so. Add a ridge to its diagonal, or use "
        "`jnp.linalg.lstsq` or `pinv`."
    )
