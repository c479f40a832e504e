"""Finds the birth that reaches a target, in a few passes that each keep only live values.

A pass labels the births inside its `focus`, in order. A loop iteration runs compiled and gets one
label. The label that reaches the target becomes the next pass's focus, until that is one operation;
a last pass labels its elements.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from nanguard._diagnosis import tags
from nanguard._diagnosis.budget import Budget
from nanguard._diagnosis.passes import Birth, Pass, Path
from nanguard._diagnosis.tagger import Targets
from nanguard._program.ir import Loop, Program


class ReturnsConstant(Exception):
    """The bad value reached the target without passing through any operation."""


class Search:
    """Runs passes until one element is left. `focus` is how far it has come, if cut short."""

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Any],
        legal_inf: Sequence[bool],
        targets: Targets,
        budget: Budget,
    ) -> None:
        self.program = program.needed_for(targets)
        self.positions = {op: position for position, op in enumerate(self.program.ops)}
        self.last_use = {atom: i for op, i in self.positions.items() for atom in op.inputs}
        self.inputs = inputs
        self.legal_inf = legal_inf
        self.targets = targets
        self.budget = budget
        self.focus: Path = ()
        self.reached_target = False
        self.compiled_loops: dict[Loop, Callable[..., Any]] = {}

    def run(self, *, compiled: bool, unprobed: Collection[str] = ()) -> Birth | None:
        """Return None if the replay is finite, or its passes disagree."""
        self.focus = ()
        while True:
            walk = Pass(self, unprobed)
            winner = walk.run_compiled() if compiled else walk.run_eagerly()
            label = winner & int(tags.LABEL)
            self.reached_target = winner != tags.CLEAN
            if label == tags.UNREAD and self.reached_target:
                raise ReturnsConstant
            if label >= tags.ELSEWHERE:
                return None
            if walk.labels_elements:
                return walk.birth(label, written=bool(winner & int(tags.WRITTEN)))
            self.focus = walk.path_of(label)
