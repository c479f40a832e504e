"""Finds the birth that reaches a target, in a few passes that each keep only live values.

A pass labels the births inside its `focus`, in order. A loop iteration runs compiled and gets one
label. The label that reaches the target becomes the next pass's focus, until that is one operation;
a last pass labels its elements.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from nanguard._arrays.predicates import is_inexact
from nanguard._diagnosis.origin import rules, skimming, suspects, tagger, tags
from nanguard._diagnosis.origin.birth import Birth
from nanguard._diagnosis.origin.passes import Blocks, Pass
from nanguard._diagnosis.origin.tagger import Question, Targets
from nanguard._errors import CannotReplay
from nanguard._execution.executor import Path, Session
from nanguard._program.interpreter import Tagged
from nanguard._program.ir import Loop, Mapped, Op, Program, Var

_MOST_BLOCKS = 1 << 27


class ReturnsConstant(Exception):
    """The bad value reached the target without passing through any operation."""


class _Unsure(CannotReplay):
    """More suspects met in a primitive with no rule than could be tried."""


@dataclasses.dataclass(eq=False)
class Search:
    """Runs passes until one element is left.

    Attributes:
        program: Only what the targets need.
        legal_inf: For each input, whether its Inf counts as written.
        compiled: Whether a pass runs as one XLA program, or op by op.
        skims: Whether long loops may run without tags, where nothing happens in them.
        pinned: Values to use in place of those that the program computes, by context and variable.
        focus: How far the search has come, if it is cut short.
        carries: What went into the iterations that have been in focus, so that `Recall` can start
            there. Only small ones are kept.
    """

    program: Program
    inputs: Sequence[Any]
    legal_inf: Sequence[bool]
    targets: Targets
    session: Session
    question: Question
    compiled: bool = False
    skims: bool = True
    pinned: Mapping[tuple[Path, Var], Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.positions = {op: position for position, op in enumerate(self.program.ops)}
        self.last_use: dict[Any, int] = {
            atom: i for op, i in self.positions.items() for atom in op.inputs
        }
        self.focus: Path = ()
        self.reached_target = False
        self.has_skimmed = False
        self.carries: dict[Path, list[Tagged]] = {}

    def asking(self, **changes: Any) -> "Search":
        """The same search with another question."""
        return dataclasses.replace(self, question=dataclasses.replace(self.question, **changes))

    def run(self) -> Birth | None:
        """Return None if the replay is finite, or its passes disagree."""
        try:
            birth = self._narrow()
            if not self.has_skimmed or self._stands_without_all_tags(birth):
                return birth
        except (ReturnsConstant, _Unsure):
            if not self.has_skimmed:
                raise
        self.skims = self.has_skimmed = False
        return self._narrow()

    def may_skim(self, op: Loop) -> bool:
        is_searched = any(var in self.targets for var in op.defined() if var not in op.outputs)
        return self.skims and op.body.size >= skimming.LEAST_SIZE and not is_searched

    def _stands_without_all_tags(self, birth: Birth | None) -> bool:
        """A constant may have been picked by a NaN that came and went in a skimmed iteration."""
        if birth is None:
            return self.question.births != "bad"
        source = birth.path[-1]
        return not birth.written and (not isinstance(source, Op) or tagger.can_give_birth(source))

    def _narrow(self) -> Birth | None:
        self.focus = ()
        while not self.focus or isinstance(self.focus[-1], int):
            walk = Pass(self, self.focus)
            if (winner := self._winner(walk)) is None:
                return None
            self.focus = walk.path_of(winner & int(tags.LABEL))
        try:
            return self._element(_MOST_BLOCKS)
        except _Unsure:
            return self._element(suspects.MOST_SUSPECTS // 4)

    def _element(self, count: int) -> Birth | None:
        blocks = Blocks(0, math.ceil(_most_elements(self.focus) / count), count)
        while (winner := self._winner(walk := Pass(self, self.focus, blocks))) is not None:
            label = winner & int(tags.LABEL)
            if blocks.size == 1:
                return walk.birth(label, written=bool(winner & int(tags.WRITTEN)))
            blocks = blocks.narrowed(label)
        return None

    def _winner(self, walk: Pass) -> int | None:
        winner = walk.winner()
        label = winner & int(tags.LABEL)
        self.reached_target = winner != tags.CLEAN
        if label == tags.UNREAD and self.reached_target:
            raise ReturnsConstant
        if label == tags.UNSURE:
            names = sorted({op.name for op in self.program.walk() if _needs_trials(op)})
            raise _Unsure(
                f"it is uncertain: bad values of several origins pass through {', '.join(names)}, "
                "and trying them in turn did not show which one comes out"
            )
        return winner if label < tags.UNSURE else None


def _most_elements(focus: Path) -> int:
    source = focus[-1]
    results = source.outputs if isinstance(source, Op) else [source]
    devices = [step.params["mesh"].size for step in focus if isinstance(step, Mapped)]
    count = sum(var.aval.size for var in results if isinstance(var, Var)) * max(devices, default=1)
    if count >= 2**32:
        raise CannotReplay("the array at fault has too many elements to tell apart")
    return int(count)


def _needs_trials(op: Op) -> bool:
    sides = (any(is_inexact(atom.aval) for atom in atoms) for atoms in (op.inputs, op.outputs))
    return all(sides) and not (op.programs or rules.has_rule(op))
