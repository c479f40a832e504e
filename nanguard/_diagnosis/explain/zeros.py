"""Says where a 0 or a slightly negative number came from, and how that line can be mended."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from nanguard._arrays.predicates import is_inexact
from nanguard._diagnosis.explain import captured, describe
from nanguard._diagnosis.explain.evidence import Evidence
from nanguard._diagnosis.explain.lineage import Chain, Element, ElementOp
from nanguard._program.ir import Const, Var
from nanguard._render import text

_PLAIN = ("", "exact", "difference")
_NEAR = 8  # steps
_ROUNDING_ERRORS = 64  # units in the last place, that a difference of sums can be off by


class Story(NamedTuple):
    """How a number came about.

    Attributes:
        how: "underflow", "cancellation" (rounding made two numbers equal), "difference" (they may
            really be equal), "lost epsilon", "exact", or "" if that is not known.
        through: For an underflow the primitives from there on; for a cancellation, the function
            that reached its limit.
    """

    how: str = ""
    sentence: str = ""
    through: tuple[str, ...] = ()


def of_zero(evidence: Evidence, position: int) -> Story:
    """A sum of zeros has many stories. Its first and last terms are tried."""
    chain = evidence.chain(position)
    story = _of_zero(evidence, chain)
    if "reduce_sum" in chain.names and story.how in _PLAIN:
        other = _of_zero(evidence, evidence.chain(position, last=True))
        story = other if other.how not in _PLAIN else story
    return story


def _of_zero(evidence: Evidence, chain: Chain) -> Story:
    for step in chain.steps:
        if step.op.name in ("add", "max") and step.results[0].dtype == jnp.float16:
            sources = (evidence.lineage.follow(x) for x in step.inputs if x.value == 0)
            if any(map(_is_scalar_constant, sources)):
                sentence = f"The constant at {describe.place(step.op)} is 0 in float16, as is any "
                return Story("lost epsilon", f"{sentence}below 3e-8.")
    total = next((step for step in chain.steps if step.op.name == "reduce_sum"), None)
    subject = (
        f"The 0 is a sum of zeros at {describe.place(total.op)}, and one" if total else "The 0"
    )
    if chain.given is not None and isinstance(chain.given.atom, Var):
        return Story("exact", f"{subject} comes from {_argument(evidence, chain.given)}.")
    if chain.given is not None and isinstance(const := chain.given.atom, Const):
        if segment := next((step for step in chain.steps if step.op.name == "scatter-add"), None):
            where = describe.place(segment.op)
            return Story("exact", f"{subject} is an element that nothing is added to at {where}.")
        if const.aval.shape:
            name = captured.name_of(const, evidence.replay.fn)
            array = f"the captured array {name}" if name else "a captured array"
            return Story("exact", f"{subject} is in {array}, at {list(chain.given.index)}.")
        return Story("exact", f"{subject} is a constant at {describe.place(const)}.")
    if (source := chain.source) is None:
        return Story()
    found = f"at {describe.place(source.op)}: {equation(source)}."
    values = [x.value for x in source.inputs]
    if not is_inexact(source.results[0]):
        return Story("exact", f"{subject} is exact, from {found[3:]}")
    if source.op.record.underflows and np.isfinite(values).all():
        through = ("cdf",) if _is_in_cdf(source) else tuple(chain.names)
        return Story("underflow", f"{subject} is an underflow {found}", through)
    if source.op.name in ("add", "sub"):
        sentence = f"{subject} is a cancellation {found}"
        if (rounded := _rounded_off(evidence, source)) is None:
            return Story("difference", sentence)
        step, function = rounded
        sentence += f" The difference was rounded away at {describe.place(step.op)}"
        return Story("cancellation", f"{sentence}: {equation(step)}.", (function,))
    return Story("", f"{subject} arises {found}")


def _is_in_cdf(step: ElementOp) -> bool:
    names = {code.co_name for code, _ in step.op.site.library_calls}
    return not names.isdisjoint(("cdf", "ndtr"))


def _is_scalar_constant(chain: Chain) -> bool:
    steps = chain.steps
    is_cast = all(step.op.name in ("convert_element_type", "broadcast_in_dim") for step in steps)
    first = steps[-1].op.inputs[0] if steps else chain.given.atom if chain.given else None
    return is_cast and isinstance(first, Const) and not first.aval.shape


def _rounded_off(evidence: Evidence, difference: ElementOp) -> tuple[ElementOp, str] | None:
    """Where an operand of a subtraction lost what set it apart, and the function that it lost."""
    for operand in difference.inputs:
        for step in evidence.lineage.follow(operand).steps[:_NEAR]:
            if step.op.record.limits:
                is_at_limit = abs(step.element.value) in (1, 2)
                if is_at_limit and np.isfinite(x := step.inputs[0].value) and x != 0:
                    return step, "cdf" if _is_in_cdf(step) else step.op.name
                break
            if step.op.name in ("add", "sub"):
                small = min(step.inputs, key=lambda x: abs(x.value))
                is_absorbed = abs(step.element.value) == max(abs(x.value) for x in step.inputs)
                source = evidence.lineage.follow(small).source if is_absorbed else None
                underflowed = source is not None and source.op.record.underflows
                if is_absorbed and (small.value != 0 or underflowed):
                    return step, "cdf" if _is_in_cdf(step) else ""
    return None


def of_negative(evidence: Evidence, position: int) -> Story:
    chain = evidence.chain(position)
    for step in chain.steps:
        if step.op.name not in ("add", "sub") or not is_inexact(step.results[0]):
            continue
        share = abs(step.element.value) / max(abs(x.value) for x in step.inputs)
        found = f"at {describe.place(step.op)}: {equation(step)}."
        if share <= min(float(jnp.finfo(step.results[0].dtype).eps) * _ROUNDING_ERRORS, 0.02):
            return Story("cancellation", f"It is within rounding of 0, from a cancellation {found}")
        if share < 0.5:
            return Story("difference", f"It turns negative {found}")
    if chain.given is not None and isinstance(chain.given.atom, Var):
        value = text.number(chain.given.value)
        return Story("exact", f"Its sign comes from {_argument(evidence, chain.given)}, {value}.")
    if chain.source is not None:
        found = f"{describe.place(chain.source.op)}: {equation(chain.source)}"
        return Story("exact", f"It turns negative at {found}.")
    return Story()


def _argument(evidence: Evidence, element: Element) -> str:
    assert isinstance(element.atom, Var)
    index = f" at {list(element.index)}" if element.index else ""
    return f"the argument {evidence.path_of(element.atom)}{index}"


def equation(step: ElementOp) -> str:
    values = [x.value for x in step.inputs]
    shown = list(map(text.number, values))
    if len(set(shown)) < len(set(values)):  # they differ in a digit that would not be shown
        shown = [f"{value:.9g}" for value in values]
    operands = shown or list(map(text.type_name, step.operands))
    call = text.application(step.op.name, operands, infix=bool(shown))
    return f"{call} = {text.number(step.element.value)}"
