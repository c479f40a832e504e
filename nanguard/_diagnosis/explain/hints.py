"""The hint for each cause: the facts of the evidence. Edits are the catalogue's, in `fixes`."""

import math
from collections.abc import Callable, Iterator

import jax.numpy as jnp
import numpy as np

from nanguard._diagnosis.explain import calls, describe, given, saturation, wraps, zeros
from nanguard._diagnosis.explain.evidence import Evidence
from nanguard._diagnosis.explain.facts import Sentence, fact
from nanguard._program.ir import Const, Op
from nanguard._render import text

ROUNDING = (
    fact(
        "origin",
        """Compiled, operations are fused and round differently, and here that decides between a
        number and NaN or Inf.""",
    ),
    "Look for a difference of large or nearly equal numbers here, or before.",
)
_LOGARITHMS = ("log", "log2", "log1p")
_EXPONENTIALS = ("exp", "exp2", "expm1", "sinh", "cosh")


def explain(cause: str, evidence: Evidence) -> Iterator[Sentence]:
    if cause in ("outside_domain", "pole", "overflow"):
        yield calls.in_words(evidence) or ""
    yield from _HINTS[cause](evidence)


def could_be_meant(cause: str, evidence: Evidence) -> bool:
    """Whether working programs return such a value on purpose."""
    if cause == "bad_input":
        came_as_inf = evidence.kind == "inf" and not np.isfinite(evidence.as_passed)
        return came_as_inf and evidence.is_only_passed_on
    if cause == "library_gave_up":
        is_padding = not evidence.condition() and evidence.is_only_passed_on
        return evidence.kind == "inf" and (_is_log_density(evidence) or is_padding)
    if cause != "pole" or evidence.op.name not in _LOGARITHMS or evidence.op.backward:
        return cause == "bad_constant"
    is_loss = any(not var.aval.shape for var in evidence.search.targets)
    return not is_loss and zeros.of_zero(evidence, 0).how == "exact"


def _is_log_density(evidence: Evidence) -> bool:
    names = (code.co_name for code, _ in evidence.op.site.library_calls)
    return any(name.startswith(("logp", "log_prob", "log_softmax")) for name in names)


def _unknown(evidence: Evidence) -> Iterator[Sentence]:
    yield fact("origin", f"{evidence.op.name} gave this value itself.")
    yield "Its operands are in report.origin.operands."


def _outside_domain(evidence: Evidence) -> Iterator[Sentence]:
    name, value, function = evidence.op.name, evidence.values[0], evidence.function
    if function is not None and function.name != name:
        sentence = f"The argument of {function.name} is outside the range where it is defined."
        yield fact("derivative", sentence, function)
    elif name in ("acos", "asin", "atanh", "erf_inv"):
        yield fact("origin", f"{name} is defined from -1 to 1, and got {value:.9g}.")
        is_near = abs(value) - 1 <= 8 * float(jnp.finfo(evidence.dtype).eps)
        if is_near and (rounded := saturation.behind(evidence, 0)):
            yield saturation.as_fact(rounded)
    elif name not in ("sqrt", "rsqrt", "pow", *_LOGARITHMS):
        values = ", ".join(map(text.number, evidence.values))
        yield fact("origin", f"{name} is not defined at {values}.")
    else:
        what = "A fractional power" if name == "pow" else name
        yield fact("origin", f"{what} is not defined for {text.number(value)}.")
        yield from zeros.of_negative(evidence, 0).facts


def _pole(evidence: Evidence) -> Iterator[Sentence]:
    name, values = evidence.op.name, evidence.values
    position = evidence.op.record.pole_operand
    if (value := values[position]) != 0 and evidence.is_zero(value):
        yield fact("origin", f"{text.number(value)} is subnormal, and XLA reads that as 0.")
    elif value != 0:
        yield fact("origin", f"{name} is infinite at {text.number(value)}.")
        if rounded := saturation.behind(evidence, position):
            yield saturation.as_fact(rounded)
    elif (evidence.function.name if evidence.function else name) in _LOGARITHMS:
        yield fact("origin", "This is the log of 0.")
        yield from (story := zeros.of_zero(evidence, position)).facts
        yield "An epsilon would change the result." * (story.how in ("underflow", "cancellation"))
    else:
        yield fact("origin", "This is 0 / 0." if values == [0, 0] else "This divides by 0.")
        total = evidence.chain(0).source if values == [0, 0] else None
        if total is not None and total.op.name == "reduce_sum" and not total.operands[0].size:
            sentence = f"It comes from a sum over an empty array at {describe.place(total.op)}."
            yield fact("empty sum", sentence, total)
            return
        yield from zeros.of_zero(evidence, position).facts


def _singular_derivative(evidence: Evidence) -> Iterator[Sentence]:
    if (function := evidence.function) is None:
        yield fact("origin", "A derivative rule divides by 0 here.")
        yield "If it is a custom one, it needs that case."
    elif (name := function.name) in ("eig", "eigh", "svd"):
        values = "singular values" if name == "svd" else "eigenvalues"
        sentence = f"""The derivative of {name}'s vectors divides by the gaps between {values}, and
            one gap or value is 0."""
        yield fact("derivative", sentence, function)
        yield f"A second derivative of the {values} needs it too."
    elif name == "qr":
        sentence = "The derivative of qr needs a matrix of full rank, and this one is singular."
        yield fact("derivative", sentence, function)
    elif name == "pow" and evidence.op.name == "log":
        sentence = """The derivative of a power by its exponent needs the log of the base, here
            negative."""
        yield fact("derivative", sentence, function)
    elif (value := evidence.values[position := -1 if evidence.op.name == "div" else 0]) != 0:
        sentence = f"The derivative of {name} is beyond {evidence.dtype} at {text.number(value)}."
        yield fact("derivative", sentence, function)
        floor = evidence.chain(position).given
        if floor and isinstance(floor.atom, Const) and floor.value == value:
            sentence = f"""That is the floor at {describe.place(floor.atom)}: enough for the value,
                and too small for its derivative."""
            yield fact("constant", sentence, floor.atom, value=value)
    else:
        kin = " (and so of a norm or a standard deviation)" if name == "sqrt" else ""
        sentence = f"""At {function.record.steep_at} the value is finite, but the derivative of
            {name}{kin} that is taken here is not."""
        yield fact("derivative", sentence, function)


def _masked_gradient(evidence: Evidence) -> Iterator[Sentence]:
    where = evidence.where()
    assert where is not None
    sentence = f"""The `where` at {describe.place(where)} discards this element, but the gradient
        still passes through it, and its zero cotangent times NaN or Inf is NaN."""
    yield fact("discards", sentence, where)


def _overflow(evidence: Evidence) -> Iterator[Sentence]:
    op, largest = evidence.op, float(jnp.finfo(evidence.dtype).max)
    if op.name in _EXPONENTIALS and not isinstance(evidence.values[0], complex):
        bound = math.log(largest, 2 if op.name == "exp2" else math.e)
        yield fact("origin", f"{op.name} overflows {evidence.dtype} above about {bound:.1f}.")
        maker = evidence.nan_maker()
        if maker and maker.name == "mul" and not maker.backward and maker is _next(evidence):
            yield fact("reaches", f"It is multiplied by 0 at {describe.place(maker)}.", maker)
        return
    sums = "" if evidence.values else ", or a partial sum,"
    yield fact(
        "origin", f"The result{sums} is beyond {evidence.dtype}'s largest value, {largest:.3g}."
    )
    is_square = op.name in ("square", "integer_pow") or len(set(op.inputs)) < len(op.inputs)
    roots = [x for x, _ in evidence.passage()[:6] if x.name in ("sqrt", "rsqrt")]
    if op.name == "convert_element_type":
        yield "The format has no Inf, so it gives NaN." if evidence.kind == "nan" else ""
        yield _for_cast(evidence)
    elif is_square and roots:
        yield fact("reaches", "It is squared for a root.", roots[0])
    elif op.site.on_cotangents and any(isinstance(step, int) for step in evidence.birth.path):
        yield fact("origin", "This is a cotangent on its way back through a loop.")


def _for_cast(evidence: Evidence) -> str:
    if evidence.op.site.on_cotangents:
        return f"""The backward pass casts the gradient back to {evidence.dtype} here. If the loss
            is scaled, lower the scale or let it adapt."""
    if name := calls.name_of(evidence):
        wide = evidence.op.inputs[0].aval.dtype
        return f"`{name}` computes in {wide} and casts back."
    return "If the values are scaled for this cast, look at that scale."


def _next(evidence: Evidence) -> Op | None:
    return next((op for op, _ in evidence.passage() if not op.record.only_moves_data), None)


def _integer_overflow(evidence: Evidence) -> Iterator[Sentence]:
    step, symptom = evidence.step, evidence.symptom
    assert step is not None and symptom is not None
    true = wraps.true_result(step)
    sentence = f"""The true result, about {true:.4g}, does not fit {evidence.dtype} and wrapped to
        {step.element.value}, and for that {symptom.op.name} failed."""
    yield fact("wrap", sentence, step, true=true)


def _index_out_of_range(evidence: Evidence) -> Iterator[Sentence]:
    assert evidence.stray_index is not None
    index, axis = evidence.stray_index
    size = evidence.op.inputs[0].aval.shape[axis]
    which = f"The index {index.value}" if index.value >= 0 else "A negative index"
    sentence = f"{which} is out of range for an axis of size {size}, and the lookup fills in NaN."
    yield fact("index", sentence, evidence.op, value=index.value, size=size)
    yield "Correct the indices or the table's size: clipping would read the wrong entry."


def _singular_matrix(evidence: Evidence) -> Iterator[Sentence]:
    if evidence.op.name in _LOGARITHMS:
        yield fact("origin", "The matrix is singular, so the log of its determinant is infinite.")
    elif evidence.op.name != "cholesky":
        yield fact("origin", "The matrix is singular.")
    elif evidence.matrix is None:
        yield fact("origin", "The matrix is not positive definite.")
    else:
        low, high = map(float, np.linalg.eigvalsh(evidence.matrix)[[0, -1]])
        noise = len(evidence.matrix) * float(jnp.finfo(evidence.dtype).eps) * abs(high)
        sentence = f"""The matrix is not positive definite: its eigenvalues run from {low:.3g} to
            {high:.3g}."""
        yield fact("eigenvalues", sentence, evidence.op, low=low, high=high)
        if low < -noise or high <= 0:
            yield "That is more than rounding, so look at how it is built."
        else:
            yield f"""It is singular to {evidence.dtype}'s precision. Adding {2 * noise:.1g} to its
                diagonal, in all, covers the worst rounding in a factorisation of that size."""


_HINTS: dict[str, Callable[[Evidence], Iterator[Sentence]]] = {
    "bad_constant": given.bad_constant,
    "bad_input": given.bad_input,
    "empty_reduction": given.empty_reduction,
    "index_out_of_range": _index_out_of_range,
    "integer_overflow": _integer_overflow,
    "library_gave_up": given.library_gave_up,
    "mask": given.mask,
    "masked_gradient": _masked_gradient,
    "outside_domain": _outside_domain,
    "overflow": _overflow,
    "pole": _pole,
    "rounding": lambda evidence: iter(ROUNDING),
    "singular_derivative": _singular_derivative,
    "singular_matrix": _singular_matrix,
    "unknown": _unknown,
}
