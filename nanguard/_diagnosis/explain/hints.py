"""The hint for each cause: facts from the evidence, and only advice that keeps results right."""

import inspect
import math
from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from nanguard._diagnosis.explain import captured, describe, wraps, zeros
from nanguard._diagnosis.explain.evidence import Evidence
from nanguard._program import source_lines
from nanguard._program.ir import Const
from nanguard._render import text

_Hint = Callable[[Evidence], str]
_HINTS: dict[str, _Hint] = {}

ROUNDING = (
    "Compiled, operations are fused and round differently, and here that decides between a number "
    "and NaN or Inf. Look for a difference of large or nearly equal numbers here, or before."
)
_SAFE_ARGUMENT = "`jnp.where(ok, f(jnp.where(ok, x, 1.0)), other)`"
_LOGARITHMS = ("log", "log2", "log1p")
_EXPONENTIALS = ("exp", "exp2", "expm1", "sinh", "cosh")
_FROM_LOGS = {
    "logistic": "Take `jax.nn.log_sigmoid` of the logits instead.",
    "cdf": "Use the distribution's `logcdf` or `logsf` instead.",
    "softmax": "Take `jax.nn.log_softmax` of the logits instead.",
    "sum of exp": "Take `jax.nn.logsumexp` of the exponents instead.",
    "product": "Add the logs of the factors instead.",
}
_WITHOUT_SUBTRACTING = {
    "logistic": "log(1 - sigmoid(x)) is `jax.nn.log_sigmoid(-x)`.",
    "tanh": "log(1 - tanh(x)**2) is `2 * (jnp.log(2) - x - jax.nn.softplus(-2 * x))`.",
    "exp": "Write 1 - exp(x) as `-jnp.expm1(x)`.",
    "cos": "Write 1 - cos(x) as `2 * jnp.sin(x / 2)**2`.",
    "cdf": "Use the other tail: `sf` or `logsf` in place of `cdf`.",
}


def explain(cause: str, evidence: Evidence) -> str:
    return " ".join(_HINTS[cause](evidence).split())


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


def _hint(cause: str) -> Callable[[_Hint], _Hint]:
    def register(hint: _Hint) -> _Hint:
        _HINTS[cause] = hint
        return hint

    return register


@_hint("unknown")
def _unknown(evidence: Evidence) -> str:
    return f"{evidence.op.name} gave this value itself. Its operands are in report.origin.operands."


@_hint("rounding")
def _rounding(evidence: Evidence) -> str:
    return ROUNDING


@_hint("bad_input")
def _bad_input(evidence: Evidence) -> str:
    if evidence.kind == "inf" and np.isfinite(passed := evidence.as_passed):
        return f"""You passed {text.number(passed)}, which became Inf when JAX cast
            {evidence.input_path} to {evidence.dtype}. Scale or replace such values first, or set
            `jax_enable_x64`."""
    return f"""The fault is older than this call. Look at what produced {evidence.input_path}: the
        data loader, a restored checkpoint, or an earlier step that was not watched."""


@_hint("bad_constant")
def _bad_constant(evidence: Evidence) -> str:
    value, element = text.KINDS[evidence.kind], evidence.constant()
    if element is None or not isinstance(const := element.atom, Const) or not const.aval.shape:
        return f"This {value} is a constant that the code writes, not the result of arithmetic."
    name = captured.name_of(const, evidence.replay.fn) or f"of type {text.type_name(const.aval)}"
    count = int((~np.isfinite(np.asarray(const.value))).sum())
    return f"""The captured array {name} holds {text.number(element.value)} at
        {list(element.index)} ({count} of its {const.aval.size} elements are not finite). Look at
        where it is built."""


@_hint("mask")
def _mask(evidence: Evidence) -> str:
    written = given.atom if (given := evidence.constant()) else None
    where = f" at {describe.place(written)}" if isinstance(written, Const) else ""
    fact = f"An Inf that is written{where} became NaN here"
    if evidence.op.name == "sub":
        return f"""{fact}: inf - inf, as when a softmax row is masked throughout. For that, pass
            the mask as `jax.nn.softmax(x, where=mask)`, which gives such a row zeros."""
    if evidence.op.name == "mul":
        return f"{fact}: 0 * inf. Write `w * x` as `w * jnp.where(w == 0, 0, x)`."
    return f"{fact}."


@_hint("empty_reduction")
def _empty_reduction(evidence: Evidence) -> str:
    fact = "A max or min over no elements is infinite."
    if evidence.op.name.startswith("reduce_window"):
        return f"{fact} This window holds only padding: pad by less than the window's size."
    return f"""{fact} Here a segment or a mask selects none. Give that case its value with
        `jnp.where(count > 0, result, 0)`."""


@_hint("outside_domain")
def _outside_domain(evidence: Evidence) -> str:
    name, value = evidence.op.name, evidence.values[0]
    if evidence.function is not None and evidence.function.name != name:
        return f"The argument of {evidence.function.name} is outside the range where it is defined."
    if name in ("acos", "asin", "atanh", "erf_inv"):
        fact = f"{name} is defined from -1 to 1, and got {value:.9g}."
        is_rounding = abs(value) - 1 <= 8 * float(jnp.finfo(evidence.dtype).eps)
        advice = "Rounding can do that: clip with `jnp.clip(x, -1, 1)`."
        return f"{fact} {advice}" if is_rounding and name in ("acos", "asin") else fact
    if name not in ("sqrt", "rsqrt", "pow", *_LOGARITHMS):
        return f"{name} is not defined at {', '.join(map(text.number, evidence.values))}."
    story = zeros.of_negative(evidence, 0)
    what = "A fractional power" if name == "pow" else name
    fact = f"{what} is not defined for {text.number(value)}. {story.sentence}"
    if story.how != "cancellation" or name == "log1p":
        return fact
    clamp = "" if name != "sqrt" else " If 0 is close enough, use `jnp.maximum(x, 0)`."
    return f"{fact} Subtract before squaring, as `jnp.var` does.{clamp}"


@_hint("pole")
def _pole(evidence: Evidence) -> str:
    name, values = evidence.op.name, evidence.values
    position = evidence.op.record.pole_operand
    if values[position] != 0 and evidence.is_zero(values[position]):
        return f"{text.number(values[position])} is subnormal, and XLA reads that as 0."
    if values[position] != 0:
        return f"{name} is infinite at {text.number(values[position])}. {_limit(evidence)}"
    function = evidence.function.name if evidence.function else name
    story = zeros.of_zero(evidence, position)
    if function in _LOGARITHMS:
        return f"This is the log of 0. {story.sentence} {_for_log(evidence, story)}"
    total = evidence.chain(0).source if values == [0, 0] else None
    if total is not None and total.op.name == "reduce_sum" and not total.operands[0].size:
        return f"This is 0 / 0, from a sum over an empty array at {describe.place(total.op)}."
    fact = "This is 0 / 0." if values == [0, 0] else "This divides by 0."
    return f"{fact} {story.sentence} {_for_division(evidence, story)}"


def _limit(evidence: Evidence) -> str:
    """For an argument of 1 or -1 that is only a rounded one."""
    chain = evidence.chain(0)
    if chain.source is not None and chain.source.op.name == "neg":
        chain = evidence.lineage.follow(chain.source.inputs[0])
    for step in chain.steps[:8] if abs(evidence.values[0]) == 1 else ():
        if step.op.name in ("logistic", "tanh", "erf"):
            is_sigmoid = (evidence.op.name, step.op.name) == ("log1p", "logistic")
            advice = _WITHOUT_SUBTRACTING["logistic"] if is_sigmoid else ""
            where = describe.place(step.op)
            return f"Rounding made it so at {where}: {zeros.equation(step)}. {advice}"
    return ""


def _for_log(evidence: Evidence, story: zeros.Story) -> str:
    maker = evidence.nan_maker()
    if story.how == "cancellation":
        advice = _WITHOUT_SUBTRACTING.get(story.through[0], "")
        return f"{advice} An epsilon would not bring the lost digits back."
    if story.how == "exact" and maker is not None and maker.name == "mul" and not maker.backward:
        return "For p * log(q), `jax.scipy.special.xlogy(p, q)` gives 0 where p is 0."
    if story.how != "underflow":
        return ""
    source = story.through[-1]
    if source in ("exp", "div") and "div" in story.through:
        source = "softmax" if "exp" in story.through else source
    elif source == "exp" and "reduce_sum" in story.through:
        source = "sum of exp"
    elif source in ("mul", "reduce_prod", "cumprod"):
        source = "product"
    advice = _FROM_LOGS.get(source, "Work with logs from there on.")
    return f"{advice} An epsilon would change the result."


def _for_division(evidence: Evidence, story: zeros.Story) -> str:
    if story.how == "cancellation" and story.through[0] in ("exp", "cos", "cdf"):
        return _WITHOUT_SUBTRACTING[story.through[0]]
    if story.how == "underflow" and story.through[-1] == "exp" and "reduce_sum" in story.through:
        return "Normalise once, from the exponents: `jax.nn.softmax(logits, where=mask)`."
    called = [code.co_name for code, _ in evidence.op.site.library_calls[-1:]]
    is_users = set(called) <= {"op", "divide", "true_divide"} and evidence.function is None
    if story.how in ("exact", "difference") and evidence.values == [0, 0] and is_users:
        return "If the result should be 0 then, divide by `jnp.where(d == 0, 1, d)`."
    return ""


@_hint("singular_derivative")
def _singular_derivative(evidence: Evidence) -> str:
    if (function := evidence.function) is None:
        return "A derivative rule divides by 0 here. If it is a custom one, it needs that case."
    name = function.name
    if name in ("eig", "eigh", "svd"):
        values = "singular values" if name == "svd" else "eigenvalues"
        return f"""The derivative of {name}'s vectors divides by the gaps between {values}, and one
            gap or value is 0. A second derivative of the {values} needs it too. Where a function
            can be written without the decomposition, as with `trace` or `slogdet`, do that."""
    if name == "qr":
        return "The derivative of qr needs a matrix of full rank, and this one is singular."
    if name == "pow" and evidence.op.name == "log":
        return "The derivative of a power by its exponent needs the log of the base, here negative."
    position = -1 if evidence.op.name == "div" else 0
    if (value := evidence.values[position]) != 0:
        floor = evidence.chain(position).given
        fact = f"The derivative of {name} is beyond {evidence.dtype} at {text.number(value)}."
        if not (floor and isinstance(floor.atom, Const) and floor.value == value):
            return fact
        enough = 10 ** math.ceil(math.log10(float(jnp.finfo(evidence.dtype).tiny)) / 2)
        return f"""{fact} That is the floor at {describe.place(floor.atom)}: enough for the value,
            and too small for its derivative. One of {enough:g} is safe."""
    point = function.record.steep_at
    kin = " (and so of a norm or a standard deviation)" if name == "sqrt" else ""
    return f"""At {point} the value is finite, but the derivative of {name}{kin} that is taken
        here is not. To get 0 for it there, and the same values, keep the point out of the function:
        {_SAFE_ARGUMENT.replace("1.0", "0.5" if name in ("acos", "asin") else "2.0")}."""


@_hint("masked_gradient")
def _masked_gradient(evidence: Evidence) -> str:
    where = evidence.where()
    assert where is not None
    fact = f"""The `where` at {describe.place(where)} discards this element, but the
        gradient still passes through it, and its zero cotangent times NaN or Inf is NaN."""
    if evidence.is_input:
        return f"""{fact} Replace the bad elements of {evidence.input_path} before any arithmetic,
            with `jnp.where(ok, x, 0)`, and keep the mask."""
    return f"{fact} Make the argument safe too, with a second `where`: {_SAFE_ARGUMENT}."


@_hint("overflow")
def _overflow(evidence: Evidence) -> str:
    op, largest = evidence.op, float(jnp.finfo(evidence.dtype).max)
    later = [x for x, _ in evidence.passage()]
    if op.name in _EXPONENTIALS and not isinstance(evidence.values[0], complex):
        bound = math.log(largest, 2 if op.name == "exp2" else math.e)
        fact = f"{op.name} overflows {evidence.dtype} above about {bound:.1f}."
        return f"{fact} {_for_exponential(evidence) if op.name == 'exp' else ''}"
    sums = "" if evidence.values else ", or a partial sum,"
    fact = f"The result{sums} is beyond {evidence.dtype}'s largest value, {largest:.3g}."
    if op.name == "convert_element_type":
        no_inf = "The format has no Inf, so it gives NaN." if evidence.kind == "nan" else ""
        return f"{fact} {no_inf} Divide by a scale before the cast, and multiply by it afterwards."
    is_square = op.name in ("square", "integer_pow") or len(set(op.inputs)) < len(op.inputs)
    if is_square and any(x.name in ("sqrt", "rsqrt") for x in later[:6]):
        return (
            f"{fact} It is squared for a root: divide by `jnp.abs(x).max()` first, and scale back."
        )
    if op.site.on_cotangents and any(isinstance(step, int) for step in evidence.birth.path):
        return f"{fact} This is a cotangent on its way back through a loop."
    return fact


def _for_exponential(evidence: Evidence) -> str:
    own = evidence.op.site.outside_jax
    later = [x for x, _ in evidence.passage() if x.name not in ("broadcast_in_dim", "reshape")]
    names, maker = [x.name for x in later], evidence.nan_maker()
    if (
        evidence.op.site.inside
        or evidence.op.backward
        or any(x.site.outside_jax == own for x in later[:1])
    ):
        return ""
    if names[:1] == ["log1p"] or names[:2] == ["add", "log"]:
        return "log(1 + exp(x)) is `jax.nn.softplus(x)`."
    if names[:2] == ["reduce_sum", "log"]:
        return "Use `jax.nn.logsumexp`, which subtracts the maximum first."
    if maker is not None and maker.name == "div" and not maker.backward and maker in later[:3]:
        return "For a ratio of exponentials use `jax.nn.softmax` or `jax.nn.sigmoid`."
    if maker is not None and maker.name == "mul" and not maker.backward and maker is later[0]:
        return f"""It is multiplied by 0 at {describe.place(maker)}. Mask the exponent instead:
            `jnp.exp(jnp.where(mask, x, -jnp.inf))`."""
    return ""


@_hint("integer_overflow")
def _integer_overflow(evidence: Evidence) -> str:
    assert evidence.step is not None and evidence.symptom is not None
    return f"""The true result, about {wraps.true_result(evidence.step):.4g}, does not fit
        {evidence.dtype} and wrapped to {evidence.step.element.value}, on which
        {evidence.symptom.op.name} failed. Convert to a float or a wider integer before this
        line."""


@_hint("index_out_of_range")
def _index_out_of_range(evidence: Evidence) -> str:
    assert evidence.stray_index is not None
    index, axis = evidence.stray_index
    size = evidence.op.inputs[0].aval.shape[axis]
    which = f"The index {index.value}" if index.value >= 0 else "A negative index"
    return f"""{which} is out of range for an axis of size {size}, and the lookup fills in NaN.
        Correct the indices or the table's size: clipping would read the wrong entry."""


@_hint("singular_matrix")
def _singular_matrix(evidence: Evidence) -> str:
    if evidence.op.name in _LOGARITHMS:
        return "The matrix is singular, so the log of its determinant is infinite."
    if evidence.op.name != "cholesky":
        return """The matrix is singular. If the solution of least norm is what you want, use
            `jnp.linalg.lstsq` or `pinv`."""
    fact = "The matrix is not positive definite"
    if evidence.matrix is None:
        return f"{fact}."
    low, *_, high = np.linalg.eigvalsh(evidence.matrix)[[0, -1]]
    noise = len(evidence.matrix) * float(jnp.finfo(evidence.dtype).eps) * abs(high)
    fact += f": its eigenvalues run from {low:.3g} to {high:.3g}."
    if low < -noise or high <= 0:
        return f"{fact} That is more than rounding, so look at how it is built."
    return f"""{fact} It is singular to {evidence.dtype}'s precision. Adding {2 * noise:.1g} to its
        diagonal, in all, changes it by no more than rounding does."""


@_hint("library_gave_up")
def _library_gave_up(evidence: Evidence) -> str:
    codes = [code for code, _ in reversed(evidence.op.site.library_calls)]
    public = (c for c in codes if c.co_name[0] not in "_<" and not c.co_flags & inspect.CO_VARARGS)
    test, name = evidence.condition(), next((code.co_name for code in public), "The library")
    if (inside := evidence.op.site.inside) and not source_lines.is_jax_file(inside.file):
        name = Path(text.library_place(inside)).parts[0].partition(".")[0]
    fact = f"{name} writes this {text.KINDS[evidence.kind]} itself"
    if test is None:
        return f"{fact}, as padding or to mean that it failed. Look at the status that it returns."
    frame = test.op.site.inside
    line = f", in `{frame.source}`" if frame and frame.source else ""
    comparison, _, outcome = zeros.equation(test).rpartition(" = ")
    return f"{fact}, because {comparison} is {outcome.lower()}{line}."


def _is_log_density(evidence: Evidence) -> bool:
    names = (code.co_name for code, _ in evidence.op.site.library_calls)
    return any(name.startswith(("logp", "log_prob", "log_softmax")) for name in names)
