"""Finds the birth in the step as it really ran: op by op if that agrees with it, else compiled."""

import dataclasses
from typing import NamedTuple

import numpy as np

from nanguard._diagnosis.origin import fusion, op_by_op
from nanguard._diagnosis.origin.birth import Birth
from nanguard._diagnosis.origin.recall import Recall
from nanguard._diagnosis.origin.search import Search
from nanguard._diagnosis.trial import Trial
from nanguard._errors import CannotReplay
from nanguard._trouble import Contained


class Located(NamedTuple):
    """`birth` is None if the step fails only compiled, and any probe makes that go away."""

    birth: Birth | None
    recall: Recall
    is_compiled_only: bool


class Locator:
    """`search` is the one that is running, whose focus says how far it has come."""

    def __init__(self, trial: Trial, search: Search) -> None:
        self._trial, self.search = trial, search

    def run(self) -> Located:
        is_compiled = self._trial.replay.trace().compiled
        if suspect := self.search.run():
            recall = Recall(self.search, suspect)
            if not (is_compiled and _may_vanish(recall, suspect)):
                return Located(suspect, recall, False)
        fails_op_by_op = self.search.reached_target
        self._trial.confirm_repeatable()
        birth = self._with_compiled_operands() if is_compiled and not fails_op_by_op else None
        birth = birth or self._compiled()
        if birth is None and fails_op_by_op:
            raise CannotReplay("the replays of this step, op by op and compiled, disagree")
        if birth is None and not is_compiled:
            raise CannotReplay(
                "a replay is finite: the function may use numpy, host randomness or outside state"
            )
        return Located(birth, Recall(self.search, birth), not fails_op_by_op)

    def _with_compiled_operands(self) -> Birth | None:
        """It is mostly a scalar that rounds otherwise, and the rest can still run op by op."""
        self.search = dataclasses.replace(self.search, pinned=fusion.failing_operands(self.search))
        return self.search.run() if self.search.pinned else None

    def _compiled(self) -> Birth | None:
        self.search = dataclasses.replace(self.search, compiled=True, pinned={})
        if birth := self.search.run():
            return birth
        # A probe on a product keeps it out of a fused multiply-add, so try without those.
        self.search = self.search.asking(unprobed=("mul", "square", "integer_pow", "neg"))
        return _unless_inherited(self.search.run())


def _may_vanish(recall: Recall, birth: Birth) -> bool:
    with Contained():
        return fusion.may_vanish(recall, birth)
    return False


def _unless_inherited(birth: Birth | None) -> Birth | None:
    """With a bad operand, the real birth was at an operation that had no probe."""
    if birth is None:
        return None
    values = birth.operand_values()
    is_birth = np.isfinite(values).all() if values else all(map(op_by_op.is_finite, birth.operands))
    return birth if is_birth else None
