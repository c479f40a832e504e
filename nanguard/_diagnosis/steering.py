"""Finds a NaN that picked the finite operand on which an operation then failed.

Tags end at a finite value, or every mask that is built from NaN padding would be to blame for all
that follows. So this goes backwards, and only along the 0 or the sign that did the harm.
"""

import numpy as np

from nanguard._arrays.predicates import is_inexact
from nanguard._diagnosis import rules, tags
from nanguard._diagnosis.lineage import Chain, Element, Lineage, Step, kind_of
from nanguard._diagnosis.tagger import Question, Tagger
from nanguard._program.interpreter import Tagged
from nanguard._program.ir import Atom, Loop, Program

_ORDERING = ("lt", "le", "gt", "ge", "argmax", "argmin")


def is_harmful(operand: Element) -> bool:
    return kind_of(operand.value) in ("zero", "negative")


def nan_behind(lineage: Lineage, chains: list[Chain]) -> Element | None:
    """The NaN that a comparison or an `argmax` read."""
    for chain in chains:
        for step in chain.steps:
            if _blends(step):
                break
            for choice in [*_choices(step), *[step.element] * (step.op.name in _ORDERING)]:
                if found := _nan_read_for(lineage, choice):
                    return found
    return None


def spoilt_test(lineage: Lineage, chains: list[Chain]) -> Atom | None:
    """The answer of a `while`'s test, if a NaN stopped the loop before it had changed the operand.

    A result that the loop did compute may be the right one, however the loop ended.
    """
    for chain in (chain for chain in chains if not any(map(_blends, chain.steps))):
        ends = [chain.last] if chain.last else []
        if chain.source and chain.source.op.name == "sub":  # such as how far a solver has come
            ends = chain.source.inputs
        for result, op in map(lineage.made_by, ends):
            if isinstance(op, Loop) and op.test and _was_stopped(lineage, op, op.test, result):
                return op.test.outputs[0]
    return None


def _was_stopped(lineage: Lineage, op: Loop, test: Program, result: Element) -> bool:
    if result.atom not in op.outputs or op.has_lanes or not op.may_never_end:
        return False
    start = op.initial_carry[op.outputs.index(result.atom)]
    if lineage.read(result.context, start, result.index).value != result.value:
        return False
    values = lineage.recall.values(result.context, [*op.inputs[: op.test_consts], *op.outputs])
    operands = [
        Tagged(x, tags.of_source(x, tags.DTYPE(0)) if is_inexact(x) else None) for x in values
    ]
    (answer,) = Tagger({}, Question(), label=tags.DTYPE(0)).run(test, operands)
    return answer.tag is not None and bool(answer.tag < tags.INF)


def _blends(step: Step) -> bool:
    """Whether it mixes many elements, of which the one that is followed may be only one."""
    return not (step.inputs or rules.only_moves_data(step.op) or step.op.name == "gather")


def _choices(step: Step) -> list[Element]:
    if step.op.name == "select_n":
        return step.inputs[:1]
    if step.op.name == "dynamic_slice":
        return [step.operand(position, ()) for position in range(1, len(step.operands))]
    return step.gather_indices() if step.op.name == "gather" else []


def _nan_read_for(lineage: Lineage, choice: Element) -> Element | None:
    step = lineage.maker(choice)
    if step is None or step.op.name not in _ORDERING:
        return None
    if step.inputs:
        return next((x for x in step.inputs if np.isnan(x.value)), None)
    index, (axis,) = step.element.index, step.op.params["axes"]
    winner = step.operand(0, (*index[:axis], step.element.value, *index[axis:]))
    return winner if np.isnan(winner.value) else None
