"""Says where a 0 or a slightly negative number came from."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from nanguard._arrays.predicates import is_inexact
from nanguard._diagnosis.explain import captured, describe, facts, saturation
from nanguard._diagnosis.explain.evidence import Evidence, once
from nanguard._diagnosis.explain.facts import Fact, equation, fact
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
    """

    how: str = ""
    facts: tuple[Fact, ...] = ()


@once
def of_zero(evidence: Evidence, position: int) -> Story:
    """A sum of zeros has many stories. Its first and last terms are tried."""
    chain = evidence.chain(position)
    story = _of_zero(evidence, chain)
    if "reduce_sum" in chain.names and story.how in _PLAIN:
        other = _of_zero(evidence, evidence.chain(position, last=True))
        story = other if other.how not in _PLAIN else story
    if story.how in ("", "difference") and (rounded := saturation.behind(evidence, position)):
        return Story("cancellation", (*story.facts, saturation.as_fact(rounded)))
    return story


def _of_zero(evidence: Evidence, chain: Chain, subject: str = "The 0") -> Story:
    for step in chain.steps:
        if step.op.name in ("add", "max") and step.results[0].dtype == jnp.float16:
            sources = (evidence.lineage.follow(x) for x in step.inputs if x.value == 0)
            if any(map(_is_scalar_constant, sources)):
                sentence = f"""The constant at {describe.place(step.op)} is 0 in float16, as is any
                    below 3e-8."""
                return Story("lost epsilon", (fact("constant", sentence, step.op, value=0),))
    total = next(
        (x for x in chain.steps if x.op.name == "reduce_sum" and x is not chain.source), None
    )
    sums: tuple[Fact, ...] = ()
    if total is not None:
        sentence = f"{subject} is a sum of zeros at {describe.place(total.op)}, and"
        sums, subject = (fact("sum of zeros", sentence, total),), "one"
    if chain.given is not None:
        return Story("exact", (*sums, _of_given(evidence, chain, chain.given, subject)))
    story = Story() if chain.source is None else _of_source(evidence, chain.source, subject)
    return story._replace(facts=sums + story.facts) if story.facts else story


def _of_given(evidence: Evidence, chain: Chain, given: Element, subject: str) -> Fact:
    if isinstance(const := given.atom, Var):
        path = evidence.path_of(const)
        sentence = f"{subject} comes from the argument {path}{facts.at_index(given)}."
        return facts.in_argument(sentence, path, given)
    if segment := next((step for step in chain.steps if step.op.name == "scatter-add"), None):
        where = describe.place(segment.op)
        return fact(
            "exact", f"{subject} is an element that nothing is added to at {where}.", segment
        )
    if not const.aval.shape:
        return fact(
            "constant", f"{subject} is a constant at {describe.place(const)}.", const, value=0
        )
    name = captured.name_of(const, evidence.replay.fn)
    array = f"the captured array {name}" if name else "a captured array"
    sentence = f"{subject} is in {array}, at {list(given.index)}."
    return fact("captured", sentence, index=given.index, value=0)


def _of_source(evidence: Evidence, source: ElementOp, subject: str) -> Story:
    place = describe.place(source.op)
    where = "on the same line" if place == describe.place(evidence.op) else f"at {place}"
    found = f"{where}: {equation(source)}."
    values = [x.value for x in source.inputs]
    if not is_inexact(source.results[0]):
        return Story("exact", (fact("exact", f"{subject} is exact, and arises {found}", source),))
    if source.op.record.underflows and np.isfinite(values).all():
        said = fact("underflow", f"{subject} is an underflow {found}", source)
        return Story("underflow", (said,))
    if source.op.name not in ("add", "sub"):
        return Story("", (fact("exact", f"{subject} arises {found}", source),))
    if not any(values):
        said = fact("exact", f"{subject} arises {found}", source)
        earlier = evidence.lineage.follow(source.inputs[0])
        first = Story() if subject == "The first" else _of_zero(evidence, earlier, "The first")
        return Story("difference", (said, *first.facts))
    if (step := _rounded_off(evidence, source)) is None:
        said = fact("difference", f"{subject} is a difference of equal numbers {found}", source)
        return Story("difference", (said,))
    said = fact("difference", f"{subject} is a cancellation {found}", source)
    lost = f"One of its terms was rounded off at {describe.place(step.op)}: {equation(step)}."
    return Story("cancellation", (said, fact("rounded", lost, step)))


def _is_scalar_constant(chain: Chain) -> bool:
    steps = chain.steps
    is_cast = all(step.op.name in ("convert_element_type", "broadcast_in_dim") for step in steps)
    first = steps[-1].op.inputs[0] if steps else chain.given.atom if chain.given else None
    return is_cast and isinstance(first, Const) and not first.aval.shape


def _rounded_off(evidence: Evidence, difference: ElementOp) -> ElementOp | None:
    """Where an operand of a subtraction lost what set it apart."""
    for operand in difference.inputs:
        for step in evidence.lineage.follow(operand).steps[:_NEAR]:
            if step.op.record.limits:
                is_at_limit = abs(step.element.value) in (1, 2)
                if is_at_limit and np.isfinite(x := step.inputs[0].value) and x != 0:
                    return step
                break
            if step.op.name in ("add", "sub"):
                small = min(step.inputs, key=lambda x: abs(x.value))
                is_absorbed = abs(step.element.value) == max(abs(x.value) for x in step.inputs)
                source = evidence.lineage.follow(small).source if is_absorbed else None
                underflowed = source is not None and source.op.record.underflows
                if is_absorbed and (small.value != 0 or underflowed):
                    return step
    return None


@once
def of_negative(evidence: Evidence, position: int) -> Story:
    chain = evidence.chain(position)
    for step in chain.steps:
        if step.op.name not in ("add", "sub") or not is_inexact(step.results[0]):
            continue
        share = abs(step.element.value) / max(abs(x.value) for x in step.inputs)
        found = f"at {describe.place(step.op)}: {equation(step)}."
        if share <= min(float(jnp.finfo(step.results[0].dtype).eps) * _ROUNDING_ERRORS, 0.02):
            sentence = f"It is within rounding of 0, from a cancellation {found}"
            return Story("cancellation", (fact("difference", sentence, step),))
        if share < 0.5:
            return Story("difference", (fact("negative", f"It turns negative {found}", step),))
    if (given := chain.given) is not None and isinstance(given.atom, Var):
        path, value = evidence.path_of(given.atom), text.number(given.value)
        sentence = f"Its sign comes from the argument {path}{facts.at_index(given)}, {value}."
        return Story("exact", (facts.in_argument(sentence, path, given),))
    if (source := chain.source) is not None:
        sentence = f"It turns negative at {describe.place(source.op)}: {equation(source)}."
        return Story("exact", (fact("negative", sentence, source),))
    return Story()
