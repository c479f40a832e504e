"""Finds a NaN that picked the finite operand on which an operation then failed.

Tags end at a finite value, or every mask that is built from NaN padding would be to blame for all
that follows. So this goes backwards, and only along the 0 or the sign that did the harm.
"""

import dataclasses
from typing import Any

import numpy as np

from nanguard._arrays.predicates import is_inexact
from nanguard._diagnosis.explain.evidence import Evidence, once
from nanguard._diagnosis.explain.lineage import Chain, Element, ElementOp, Lineage, kind_of
from nanguard._diagnosis.origin import tags
from nanguard._diagnosis.origin.birth import Birth
from nanguard._diagnosis.origin.tagger import Question, Tagger
from nanguard._execution.executor import Path
from nanguard._program.interpreter import Tagged, evaluate
from nanguard._program.ir import Const, Loop, Mapped, Op, Var


@once
def birth_behind(evidence: Evidence) -> Birth | None:
    """The birth of a NaN that picked the operand at fault, if one did."""
    if evidence.step is None or any(type(x) is Mapped for x in evidence.birth.path):
        return None
    chains = [evidence.chain(i) for i, x in enumerate(evidence.step.inputs) if _is_harmful(x)]
    if bad := _nan_behind(evidence.lineage, chains):
        return _birth_of(evidence.lineage, bad)
    return _nan_in_test(evidence.lineage, chains)


def _birth_of(lineage: Lineage, bad: Element) -> Birth | None:
    chain = lineage.follow(bad)
    if chain.source and (inf := lineage.feeder(chain.source, "inf")):
        made = lineage.follow(inf)
        is_written = made.given is not None and isinstance(made.given.atom, Const)
        chain = chain if is_written else made
    if chain.given and isinstance(argument := chain.given.atom, Var):
        (value,) = map(np.asarray, lineage.recall.values((), [argument]))
        flat_index = int(np.ravel_multi_index(chain.given.index, value.shape))
        return Birth((argument,), False, [], [value], 0, flat_index, {})
    return chain.source.as_birth() if chain.source else None


def _is_harmful(operand: Element) -> bool:
    return kind_of(operand.value) in ("zero", "negative")


def _nan_behind(lineage: Lineage, chains: list[Chain]) -> Element | None:
    """The NaN that a comparison or an `argmax` read."""
    for chain in chains:
        for step in chain.steps:
            if _blends(step):
                break
            for choice in [*_choices(step), *[step.element] * _orders(step.op)]:
                if found := _nan_read_for(lineage, choice):
                    return found
    return None


def _nan_in_test(lineage: Lineage, chains: list[Chain]) -> Birth | None:
    """The birth of a NaN that stopped a `while` before it had changed the operand.

    A result that the loop did compute may be the right one, however the loop ended.
    """
    for chain in (chain for chain in chains if not any(map(_blends, chain.steps))):
        ends = [chain.last] if chain.last else []
        if chain.source and chain.source.op.name == "sub":  # such as how far a solver has come
            ends = chain.source.inputs
        for result, op in map(lineage.made_by, ends):
            if isinstance(op, Loop) and _was_stopped(lineage, op, result):
                found = _birth_of_answer(lineage, op, result.context)
                return found if found and not found.written else None
    return None


def _was_stopped(lineage: Lineage, op: Loop, result: Element) -> bool:
    if op.test is None or result.atom not in op.outputs or op.has_lanes or not op.may_never_end:
        return False
    start = op.initial_carry[op.outputs.index(result.atom)]
    if lineage.read(result.context, start, result.index).value != result.value:
        return False
    operands = [
        Tagged(x, tags.of_source(x, tags.DTYPE(0)) if is_inexact(x) else None)
        for x in _last_tested(lineage, op, result.context)
    ]
    (answer,) = Tagger({}, Question(), label=tags.DTYPE(0)).run(op.test, operands)
    is_spoilt = answer.tag is not None and bool(answer.tag < tags.INF)
    return is_spoilt and _might_have_helped(lineage, op, result)


def _last_tested(lineage: Lineage, op: Loop, context: Path) -> list[Any]:
    return lineage.recall.values(context, [*op.inputs[: op.test_consts], *op.outputs])


def _might_have_helped(lineage: Lineage, op: Loop, result: Element) -> bool:
    """False if one more iteration, with no NaN in it, leaves the element as harmful as it is."""
    consts = op.inputs[op.test_consts :][: op.body_consts]
    values = lineage.recall.values(result.context, [*consts, *op.outputs])
    output = op.body.outputs[op.outputs.index(result.atom)]  # type: ignore[arg-type]
    part = op.body.slice((), [output])
    read = (x for var, x in zip(op.body.inputs, values, strict=True) if var in part.used)
    if any(np.isnan(x).any() for x in filter(is_inexact, read)):
        return True
    if any(isinstance(inner, Loop) and inner.may_never_end for inner in part.walk()):
        return True
    after = np.asarray(evaluate(part, values)[0])[result.index]
    return bool(after != result.value and not np.real(after) < np.real(result.value) < 0)


def _birth_of_answer(lineage: Lineage, op: Loop, context: Path) -> Birth | None:
    assert op.test is not None
    if not isinstance(answer := op.test.outputs[0], Var):
        return None
    search = dataclasses.replace(lineage.recall.search, targets={answer: True})
    if found := search.run():
        return found
    # A search sees no births in the test that comes before the first iteration.
    inputs = _last_tested(lineage, op, context)
    none_legal = [False] * len(inputs)
    found = dataclasses.replace(search, program=op.test, inputs=inputs, legal_inf=none_legal).run()
    if found is None or isinstance(found.path[0], Var):
        return None
    return dataclasses.replace(found, path=(*context, op, 0, *found.path))


def _orders(op: Op) -> bool:
    return op.record.family == "ordering" or op.name in ("argmax", "argmin")


def _blends(step: ElementOp) -> bool:
    """Whether it mixes many elements, of which the one that is followed may be only one."""
    return not (step.inputs or step.op.record.only_moves_data or step.op.name == "gather")


def _choices(step: ElementOp) -> list[Element]:
    if step.op.name == "select_n":
        return step.inputs[:1]
    if step.op.name == "dynamic_slice":
        return [step.operand(position, ()) for position in range(1, len(step.operands))]
    return step.gather_indices() if step.op.name == "gather" else []


def _nan_read_for(lineage: Lineage, choice: Element) -> Element | None:
    step = lineage.maker(choice)
    if step is None or not _orders(step.op):
        return None
    if step.inputs:
        return next((x for x in step.inputs if np.isnan(x.value)), None)
    index, (axis,) = step.element.index, step.op.params["axes"]
    winner = step.operand(0, (*index[:axis], step.element.value, *index[axis:]))
    return winner if np.isnan(winner.value) else None
