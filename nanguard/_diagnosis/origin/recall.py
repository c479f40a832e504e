"""Gets back values that a replay has dropped, by running it again as far as they are made."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nanguard._diagnosis.origin import rules
from nanguard._diagnosis.origin.birth import Birth
from nanguard._diagnosis.origin.passes import Pass
from nanguard._diagnosis.origin.search import Search
from nanguard._errors import CannotReplay
from nanguard._execution.executor import Finished, Path
from nanguard._program.interpreter import Progress, Tagged
from nanguard._program.ir import Atom, Branch, Const, Loop, Mapped, Op, Program, Var

_MOST_PASSES = 6
_SPARE_BYTES = 32 << 20
_SPARE_VALUES = 256


class Recall:
    """Each pass also keeps the values just before those asked for, as they are asked for next.

    A `context` is a path that ends in a loop iteration, an arm or a `shard_map`; or is empty.
    """

    def __init__(
        self, search: Search, birth: Birth | None, most_passes: int = _MOST_PASSES
    ) -> None:
        self.search = search
        self._passes_left = most_passes
        self._known: dict[tuple[Path, Atom], Any] = {}
        if birth and isinstance(source := birth.path[-1], Op):
            atoms, arrays = (*source.inputs, *source.outputs), (*birth.operands, *birth.results)
            self._known = {(birth.path[:-1], a): x for a, x in zip(atoms, arrays, strict=True)}

    def program(self, context: Path) -> Program:
        program = self.search.program
        for position, step in enumerate(context):
            if isinstance(step, Loop | Mapped):
                program = step.body
            elif isinstance(step, Branch):
                program = step.branches[context[position + 1]]  # type: ignore[index]
        return program

    def values(self, context: Path, atoms: Sequence[Atom]) -> list[Any]:
        """Inside a `shard_map`, all but constants come stacked by device."""
        if not context:
            inputs = zip(self.search.program.inputs, self.search.inputs, strict=True)
            self._known.update({((), var): value for var, value in inputs})
        if missing := [a for a in atoms if isinstance(a, Var) and (context, a) not in self._known]:
            self._fetch(context, missing)
        return [a.value if isinstance(a, Const) else self._known[context, a] for a in atoms]

    def _fetch(self, context: Path, missing: list[Var]) -> None:
        if not self._passes_left:
            raise CannotReplay("following a value further back would take too many replays")
        self._passes_left -= 1
        spare = (
            v for v in _before(self.program(context), missing) if (context, v) not in self._known
        )
        wanted = list(dict.fromkeys([*missing, *spare]))
        walk = _Keeping(self.search, context, wanted)
        walk.winner()
        kept = {(context, var): walk.notes[i] for i, var in enumerate(wanted) if i in walk.notes}
        if any((context, var) not in kept for var in missing):
            raise CannotReplay("a replay did not come to the value that was wanted")
        self._known.update(kept.items())


def _before(program: Program, variables: list[Var]) -> Iterator[Var]:
    """The values that feed these, nearest first, as many as are cheap to keep."""
    queue, seen, room = collections.deque(variables), set(variables), _SPARE_BYTES
    while queue and len(seen) < _SPARE_VALUES:
        maker = program.makers.get(queue.popleft())
        for var in (*maker.inputs, *maker.outputs) if maker else ():
            if isinstance(var, Var) and var not in seen and rules.takes_tags(var.aval):
                seen.add(var)
                if (size := var.aval.size * var.aval.dtype.itemsize) <= room:
                    room -= size
                    queue.append(var)
                    yield var


class _Keeping(Pass):
    """A pass that opens one context, and keeps some of its values by their place in `wanted`."""

    def __init__(self, search: Search, context: Path, wanted: list[Var]) -> None:
        super().__init__(search, context)
        self.wanted = {var: i for i, var in enumerate(wanted)}

    def is_decided(self, next_op: Op) -> bool:
        return False

    def start(self, op: Loop, inputs: list[Tagged]) -> Progress:
        """The pass ends inside the iteration in focus, so nobody misses the rows before it."""
        progress, done = super().start(op, inputs), self.arm_or_iteration_in_focus(op)
        carry = self.search.carries.get((*self.path, op, done)) if self.eager else None
        return progress if carry is None else Progress(np.int32(done), carry, progress.stacked)

    def observe(self, var: Var, x: Tagged) -> Tagged:
        x = super().observe(var, x)
        if self.path == self.focus and var in self.wanted:
            self.notes[self.wanted.pop(var)] = x.value
            if self.eager and not self.wanted:
                raise Finished
        return x
