"""Whether an operation belongs to a derivative, and whether a `where` was meant to shield it."""

from collections.abc import Sequence

import numpy as np

from nanguard._compat import jaxprs
from nanguard._diagnosis.explain.lineage import Element, ElementOp, Lineage
from nanguard._diagnosis.origin.birth import Birth
from nanguard._diagnosis.origin.recall import Recall
from nanguard._diagnosis.origin.search import Search
from nanguard._program.ir import Atom, Op, Program


def function_of(program: Program, op: Op) -> Op | None:
    """The steep function whose derivative `op` is a term of, in any mode and at any order.

    JAX gives a derivative's operations the call stack of the function, and puts them after it.
    """
    if not op.site.differentiated or not op.record.is_derivative_term:
        return None
    ops = list(program.walk())
    if angle := next(
        (x for x in ops if x.name == "atan2" and x.site.outside_jax == op.site.outside_jax), None
    ):
        return angle  # its rule comes first, and takes a root
    earlier = [x for x in ops[: ops.index(op)] if _is_steep(x) and not x.site.on_cotangents]
    same = [x for x in earlier if x.site.calls == op.site.calls]
    if not op.backward:  # a `custom_vjp` gives one stack to all that it holds, a whole solver even
        bodies = (program, *(inner for x in ops for inner in x.programs))
        beside = next(body.ops for body in bodies if op in body.ops)
        same = [x for x in same if x in beside]
    same = [x for x in same if x.name != "div"] or same  # `eigh`, for one, first halves a + a.T
    if not same and op.backward:  # a rule that calls `jax.numpy` has frames of its own
        same = [x for x in earlier if x.site.outside_jax == op.site.outside_jax and not x.backward]
        return same[-1] if same else None
    # A Python loop repeats a call stack too, but with another operand.
    is_repeat = same and same[0].name == op.name and not op.site.on_cotangents
    casts: dict[Atom, Atom]
    casts = {x.outputs[0]: x.inputs[0] for x in ops if x.name == "convert_element_type"}
    operands = [casts.get(x.inputs[0], x.inputs[0]) for x in (op, *same)]
    if is_repeat and operands[0] not in operands[1:]:
        return same[0] if op.name == "div" and op.backward else None
    return same[0] if same else None


def _is_steep(op: Op) -> bool:
    return bool(op.record.steep_at) and (op.name != "abs" or op.inputs[0].aval.dtype.kind == "c")


def is_custom_rule(op: Op) -> bool:
    """For an operation with no `function_of`: whether it is a derivative's all the same."""
    is_recomputed = op.site.transposed and not op.site.on_cotangents
    return op.backward and not is_recomputed


def discarding_where(
    program: Program, search: Search, birth: Birth, passage: Sequence[Op]
) -> Op | None:
    """The `where` whose zero cotangent is the first to meet the birth's NaN or Inf."""
    ops = list(search.program.walk())
    values = {op.site.calls for op in program.walk() if _is_select(op, on_cotangents=False)}
    # The rules of `abs` and `relu` select too, but only among cotangents.
    wheres = {
        op
        for op in ops
        if _is_select(op, on_cotangents=True)
        and (op.site.calls in values or jaxprs.is_in_where(op.site.calls))
    }
    touched = [step for step in (*birth.path, *passage) if isinstance(step, Op)]
    if not wheres or not any(op.site.transposed for op in touched):
        return None
    source = birth.path[-1]
    is_product = isinstance(source, Op) and source.site.on_cotangents and source.name == "div"
    meeting = birth if is_product else search.asking(births="cotangent").run()
    if meeting is None or not _involves(meeting, birth):
        return None
    lineage = Lineage(Recall(search, meeting), meeting)
    for zero in _zero_factors(lineage, lineage.of_birth()):
        for step in lineage.follow(zero).steps:
            if step.op in wheres and _picks_a_fill(lineage, step):
                return step.op
    return None


def _is_select(op: Op, *, on_cotangents: bool) -> bool:
    return op.name == "select_n" and op.site.on_cotangents == on_cotangents


def _involves(meeting: Birth, birth: Birth) -> bool:
    """Whether the meeting is with this birth's values, or in the derivative of its operation."""
    holder, product, source = meeting.path[0], meeting.path[-1], birth.path[-1]
    assert isinstance(holder, Op) and isinstance(product, Op)
    is_own = isinstance(source, Op) and source.site.calls == product.site.calls
    return is_own or holder is birth.path[0] or not birth.carriers.keys().isdisjoint(holder.inputs)


def _picks_a_fill(lineage: Lineage, select: ElementOp) -> bool:
    """The side of a transposed `where` that was not taken gets a constant 0."""
    chosen = lineage.follow(select.inputs[1 + int(select.inputs[0].value)])
    return chosen.given is not None and set(chosen.names) <= {"broadcast_in_dim", "pvary"}


def _zero_factors(lineage: Lineage, product: ElementOp) -> list[Element]:
    """A product's operands that are 0 at every bad element. Else a `where` is not the cause."""
    (result,) = product.results
    if product.inputs:
        bad = ~np.isfinite(result)
        factors = product.operands[:1] if product.op.name == "div" else product.operands
        zero = [not np.broadcast_to(x, bad.shape)[bad].any() for x in factors]
        return [x for x, is_zero in zip(product.inputs, zero, strict=False) if is_zero]
    bad_element = lineage.feeder(product, "nan") or lineage.feeder(product, "inf")
    if product.op.name != "dot_general" or bad_element is None:
        return []
    own = product.op.inputs.index(bad_element.atom)
    summed, batch = product.op.params["dimension_numbers"]
    paired = [(*batch[side], *summed[side]) for side in (own, 1 - own)]
    is_bad, is_not_zero = ~np.isfinite(product.operands[own]), product.operands[1 - own] != 0
    if (_along(is_bad, paired[0]) & _along(is_not_zero, paired[1])).any():
        return []
    places = {theirs: bad_element.index[ours] for ours, theirs in zip(*paired, strict=True)}
    index = tuple(places.get(axis, 0) for axis in range(is_not_zero.ndim))
    return [product.operand(1 - own, index)]


def _along(flags: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Whether any flag is set, for each position on the given axes."""
    moved = np.moveaxis(flags, axes, range(len(axes)))
    return np.asarray(moved.any(axis=tuple(range(len(axes), flags.ndim))))
