"""Rules for elements that the step discards, and for the constants that mask them."""

import ast
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

from nanguard._diagnosis.fixes import caveats, editing, terms
from nanguard._diagnosis.fixes.editing import Candidate
from nanguard._diagnosis.fixes.fault import Fault
from nanguard._diagnosis.fixes.reading import Place
from nanguard._diagnosis.fixes.rule import Context, Form, Rule, ndim, never
from nanguard._diagnosis.fixes.terms import Key, Term
from nanguard._program.ir import Const, Op

# A value at which each function and its derivative are finite. For the rest, 1 is one.
_SAFE = dict.fromkeys(
    ("exp", "exp2", "expm1", "sinh", "cosh", "log1p", "acos", "asin", "atanh", "erf_inv"), 0
) | {"acosh": 2}


def _is_float_array(term: Term) -> bool:
    return isinstance(term.seen, jax.ShapeDtypeStruct) and jnp.issubdtype(
        term.seen.dtype, jnp.inexact
    )


def _shape(term: Term) -> tuple[int, ...]:
    return term.seen.shape if terms.is_array(term.seen) else ()


def _operands(place: Place) -> Iterator[tuple[Term, list[Key]]]:
    """The expression as written, with each choice of its operands that might be made safe."""
    is_assignment = isinstance(place.node, ast.AugAssign)
    term = place.term if is_assignment else place.scope.by_syntax(place.node)
    keys = [key for key, x in term.arguments.items() if isinstance(x.seen, jax.ShapeDtypeStruct)]
    keys = [key for key in keys if _is_float_array(term[key]) or term.head]
    keys = keys[::-1] if term.head in ("divide", "multiply") else keys
    yield from ((term, [key]) for key in keys[:3])
    if len(keys) > 1:
        yield term, keys


def _with_parts(term: Term, parts: dict[Key, Term]) -> Term:
    return dataclasses.replace(term, parts={**(term.parts or {}), **parts}, aliases=())


def _shielded(context: Context, formula: str, condition: Term, where: Place) -> Iterator[Candidate]:
    """Put `formula` around an operand of the origin, or of the call that leads there."""
    op = context.fault.onward[0]
    in_sight = (x for x in context.stack(op) if where.scope.function in x.scope.file.around(x.node))
    for place in itertools.islice(in_sight, 1):
        for term, keys in _operands(place):
            is_known = terms.head_of(op.name, ".lax") == term.head
            safe = [_SAFE.get(op.name, 0 if context.fault.evidence.is_input else 1)]
            for value in map(terms.number, safe if is_known else dict.fromkeys([*safe, 0.5, 1])):
                bound = {k: {"c": _lined_up(condition, term[k]), "x": term[k]} for k in keys}
                parts = {k: terms.filled(formula, safe=value, **x) for k, x in bound.items()}
                candidate = editing.edited({place: _with_parts(term, parts)})
                yield candidate._replace(caveat=caveats.of_changed_value(place, [where]))


def _lined_up(condition: Term, operand: Term) -> Term:
    """A condition on rows needs axes for their elements, as for the argument of a norm."""
    rows, shape = _shape(condition), _shape(operand)
    if rows and len(rows) < len(shape) and shape[: len(rows)] == rows:
        return terms.filled(f"c[...{', None' * (len(shape) - len(rows))}]", c=condition)
    return condition


def _discarded(context: Context) -> Iterator[Candidate]:
    fault, where = context.fault, context.fault.evidence.where()
    failed = [x.term for op in fault.onward[:1] for x in context.stack(op)]
    for place in context.places([where] if where else []):
        for bound in terms.matches("jnp.where(c, a, b)", place.term):
            sides = {"a": "jnp.where(c, x, safe)", "b": "jnp.where(c, safe, x)"}
            holding = [x for x in sides if any(map(bound[x].holds, failed))]
            for side in (holding or sides) if not any(map(bound["c"].holds, failed)) else ():
                yield from _shielded(context, sides[side], bound["c"], place)


def _products(fault: Fault) -> list[Op]:
    """The product that may have a weight of 0: the one that made NaN of Inf, or else the first."""
    evidence = fault.evidence
    if fault.cause == "mask":
        return [op for op in fault.origin if op.name == "mul"]
    if evidence.kind == "inf":
        return [op for op in fault.onward if op.name == "mul" and op is evidence.nan_maker()]
    return [op for op in fault.onward[not evidence.is_input : 5] if op.name == "mul"][:1]


def _weighted(context: Context) -> Iterator[Candidate]:
    fault = context.fault
    failed = [x.term for op in fault.onward[:1] for x in context.stack(op)]
    for place in context.places(_products(fault)):
        both = [x for x in terms.matches("weight * x", place.term) if ndim(x["weight"]) is not None]
        for bound in [x for x in both if any(map(x["x"].holds, failed))] or both:
            weight = bound["weight"]
            is_unused = dataclasses.replace(
                terms.filled("weight == 0", weight=weight), seen=weight.seen
            )
            is_per_element = any(_shape(x) == _shape(place.term) for x in failed)
            if is_per_element and place.term.key not in {x.key for x in failed}:
                yield from _shielded(context, "jnp.where(c, safe, x)", is_unused, place)
            product = terms.filled("weight * jnp.where(weight == 0, 0, x)", **bound)
            yield editing.edited({place: product})


def _makes_nan_of_inf(fault: Fault) -> bool:
    maker = fault.evidence.nan_maker()
    return (
        maker is not None
        and maker.name == "mul"
        and not maker.backward
        and maker in fault.onward[1:2]
    )


def _is_only_in_the_gradient(fault: Fault) -> bool:
    """Whether the value's way to the results soon turns into the backward pass."""
    evidence = fault.evidence
    if fault.cause not in ("outside_domain", "pole", "overflow", "bad_input"):
        return fault.cause == "masked_gradient"
    if not evidence.is_input and evidence.op.site.on_cotangents:
        return fault.cause == "pole"
    later = [op for op, _ in evidence.passage() if not op.only_moves_or_casts]
    return any(op.backward for op in later[:3])


def _not_differentiated(context: Context) -> Iterator[Candidate]:
    """Whatever discards the elements, this gives the same values, so it hides none that is kept."""
    for place in context.places(context.fault.onward[:3]):
        for term, keys in list(_operands(place))[-1:]:
            if len({ndim(term), *(ndim(term[key]) or ndim(term) for key in keys)}) > 1:
                continue
            value = "value = jax.lax.stop_gradient(term); is_finite = jnp.isfinite(value)"
            for safe in (1, 0.5):
                parts = {
                    key: terms.filled(
                        f"{value}; jnp.where(is_finite, x, {safe})", term=term, x=term[key]
                    )
                    for key in keys
                }
                whole = terms.filled(
                    f"{value}; jnp.where(is_finite, safe, value)",
                    term=term,
                    safe=_with_parts(term, parts),
                )
                yield editing.edited({place: whole})


DISCARDED_BRANCH = Rule(
    name="discarded-branch",
    explanation="""A second `where` gives the discarded elements an operand inside the function's
        domain.""",
    is_exact=True,
    fits=lambda fault: fault.cause == "masked_gradient",
    forms=(
        Form(
            "jnp.where(x > 0, jnp.log(x), 0)",
            "jnp.where(x > 0, jnp.log(jnp.where(x > 0, x, 1)), 0)",
            under_grad=True,
            x=[0, -1, 2],
            gives=0,
        ),
    ),
    edits=_discarded,
    overrules=True,
)
UNUSED_ELEMENTS = Rule(
    name="unused-elements",
    explanation="""The values stay the same. It chooses a gradient of 0 for those that are not
        finite.""",
    is_exact=False,
    fits=_is_only_in_the_gradient,
    is_advised=never,
    forms=(
        Form(
            "jnp.nansum(jnp.sqrt(x))",
            "value = jax.lax.stop_gradient(jnp.sqrt(x)); is_finite = jnp.isfinite(value); "
            "jnp.nansum(jnp.where(is_finite, jnp.sqrt(jnp.where(is_finite, x, 1)), value))",
            under_grad=True,
            x=[-1, 4],
            gives=2,
        ),
    ),
    edits=_not_differentiated,
)
MASK_FIRST = Rule(
    name="mask-first",
    explanation="The mask also goes in front of the overflow, as 0 * inf is NaN.",
    is_exact=True,
    fits=lambda fault: fault.cause == "overflow" and _products(fault),
    is_advised=lambda fault: _makes_nan_of_inf(fault) and fault.origin[0].name == "exp",
    forms=(
        Form(
            "mask * jnp.exp(x)",
            "mask * jnp.exp(jnp.where(mask == 0, 0, x))",
            mask="jnp.array([0.0, 1.0])",
            x=[150, 1],
        ),
    ),
    edits=_weighted,
    needs_proof=True,
)
ZERO_WEIGHT = Rule(
    name="zero-weight",
    explanation="It chooses 0 for a term whose weight is 0, whatever the other factor is.",
    is_exact=False,
    fits=lambda fault: (
        fault.cause in ("pole", "outside_domain", "mask", "bad_input") and _products(fault)
    ),
    is_advised=lambda fault: fault.cause == "mask" and fault.origin[0].name == "mul",
    forms=(
        Form(
            "w * x", "w * jnp.where(w == 0, 0, x)", w=[0, 2], x="jnp.array([-jnp.inf, 3])", gives=0
        ),
    ),
    edits=_weighted,
)


def _constants(
    context: Context, const: Const | Op, new: Callable[[float], float | None]
) -> Iterator[Candidate]:
    """Replace the numbers for which `new` gives one, in the expression that first reads `const`."""
    for place in context.stack(const)[:1]:
        numbers = {
            x.key: (x, new(x.seen)) for x in place.term.walk() if isinstance(x.seen, int | float)
        }
        for key, (_, value) in numbers.items():
            if value is not None:
                number = dataclasses.replace(
                    terms.number(value),
                    form=(f"{value:.0e}".replace("e+0", "e").replace("e+", "e"),),
                )
                yield editing.edited({place: place.term.replacing({key: number})})
                return


def _mask_constant(fault: Fault) -> Const | Op | None:
    """A scalar Inf that was written, or the cast that made one of a written number."""
    evidence = fault.evidence
    if fault.cause == "overflow" and evidence.op.name == "convert_element_type":
        is_written = isinstance(x := evidence.op.inputs[0], Const) and not x.aval.shape
        return evidence.op if is_written else None
    element = evidence.constant() if fault.cause in ("mask", "bad_constant") else None
    if element and isinstance(element.atom, Const) and not element.atom.aval.shape:
        return element.atom if math.isinf(abs(element.value)) else None
    return None


def _finite_masks(context: Context, *, is_written_as_inf: bool) -> Iterator[Candidate]:
    if const := _mask_constant(context.fault):
        aval = const.outputs[0].aval if isinstance(const, Op) else const.aval
        largest = float(jnp.finfo(aval.dtype).max)

        def in_range(x: float) -> float | None:
            is_mask = abs(x) > largest and math.isinf(x) == is_written_as_inf
            return math.copysign(1e30 if largest > 1e30 else 3e4, x) if is_mask else None

        yield from _constants(context, const, in_range)


def _floor(fault: Fault) -> Const | None:
    """The constant that the operand of a derivative that overflowed is."""
    evidence = fault.evidence
    if fault.cause != "singular_derivative" or not evidence.values:
        return None
    given = evidence.chain(position := -1 if evidence.op.name == "div" else 0).given
    is_floor = (
        given and isinstance(given.atom, Const) and given.value == evidence.values[position] != 0
    )
    return given.atom if is_floor else None  # type: ignore[union-attr,return-value]


def _higher_floors(context: Context) -> Iterator[Candidate]:
    if const := _floor(context.fault):
        enough = 10.0 ** math.ceil(math.log10(float(jnp.finfo(const.aval.dtype).tiny)) / 2)
        yield from _constants(context, const, lambda x: enough if 0 < x < enough else None)


FINITE_MASK = Rule(
    name="finite-mask",
    explanation="""The mask is finite in its dtype. It chooses equal weights for a row that is
        masked throughout.""",
    is_exact=False,
    fits=_mask_constant,
    is_advised=never,
    forms=(
        Form(
            "jax.nn.softmax(x + jnp.where(keep, 0, -jnp.inf))",
            "jax.nn.softmax(x + jnp.where(keep, 0, -1e30))",
            x=[[1, 1.5], [3, 4]],
            keep="x > 2",
            gives=0.5,
        ),
    ),
    edits=functools.partial(_finite_masks, is_written_as_inf=True),
)
MASK_IN_RANGE = Rule(
    name="mask-in-range",
    explanation="It chooses a mask that the dtype can hold, and so equal weights for an empty row.",
    is_exact=False,
    fits=_mask_constant,
    is_advised=never,
    forms=(
        Form(
            "jax.nn.softmax(jnp.where(x > 2, x, -1e9))",
            "jax.nn.softmax(jnp.where(x > 2, x, -3e4))",
            x="jnp.float16([[1, 1.5], [3, 4]])",
            gives=0.5,
        ),
    ),
    edits=functools.partial(_finite_masks, is_written_as_inf=False),
    overrules=True,
)
HIGHER_FLOOR = Rule(
    name="higher-floor",
    explanation="It chooses a floor that is large enough for the derivative too.",
    is_exact=False,
    fits=_floor,
    forms=(
        Form(
            "x * jax.lax.rsqrt(jnp.maximum(x**2, 1e-30))",
            "x * jax.lax.rsqrt(jnp.maximum(x**2, 1e-18))",
            under_grad=True,
            x=[0, 4],
            gives=0,
        ),
    ),
    edits=_higher_floors,
    overrules=True,
)
