"""Finds a NaN that picked the finite operand on which an operation then failed.

Tags end at a finite value, or every mask that is built from NaN padding would be to blame for all
that follows. So this goes backwards, and only along the 0 or the sign that did the harm.
"""

import numpy as np

from nanguard._diagnosis import rules
from nanguard._diagnosis.lineage import Element, Lineage, Step, kind_of

_ORDERING = ("lt", "le", "gt", "ge", "argmax", "argmin")


def nan_behind(lineage: Lineage, operands: list[Element]) -> Element | None:
    """The NaN that a comparison or an `argmax` read."""
    for operand in (x for x in operands if kind_of(x.value) in ("zero", "negative")):
        for step in lineage.follow(operand).steps:
            if not (step.inputs or rules.only_moves_data(step.op) or step.op.name == "gather"):
                break  # it blends many elements, of which this may be only one
            for choice in [*_choices(step), *[step.element] * (step.op.name in _ORDERING)]:
                if found := _nan_read_for(lineage, choice):
                    return found
    return None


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
