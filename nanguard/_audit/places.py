"""Where in the source and in the model an operation runs, and an executor that keeps track."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nanguard._execution.executor import FEW_ITERATIONS, Executor, Path
from nanguard._program.interpreter import Tagged
from nanguard._program.ir import Atom, Const, Loop, Op, Program, Var
from nanguard._program.trace import Trace
from nanguard.report import Frame

SourceLine = tuple[str | None, int | None]
OnOutput = Callable[[int, Any], object]


class Place(NamedTuple):
    """What tells one `AuditLine` from another."""

    source_line: SourceLine
    scope: str
    backward: bool
    layer: str | None


class Places:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._known: dict[tuple[Path, Op], Place] = {}
        self.scans_layers = functools.cache(self._scans_layers)

    def of(self, path: Path, op: Op) -> Place:
        """`path` has the loops and branches that are open around the operation."""
        if (place := self._known.get((path, op))) is None:
            layer = self.trace.layers.of((*path, op))
            place = self._known[path, op] = Place(
                source_line_of(op), op.site.scope, op.backward, layer
            )
        return place

    def _scans_layers(self, op: Loop) -> bool:
        return bool(op.length and self.trace.layers.scanned_by(op))

    def is_short(self, op: Loop) -> bool:
        return self.scans_layers(op) or 0 < (op.length or 0) <= FEW_ITERATIONS


def source_line_of(op: Op) -> SourceLine:
    frame = op.site.user_frame or Frame()
    return frame.file, frame.line


class AuditRun(Executor):
    """Opens every iteration of a scan over layers, and keeps none of the step's results."""

    places: Places
    _positions: dict[Atom, list[int]]

    def stream(self, inputs: Sequence[Any], on_output: OnOutput) -> None:
        """Each result goes to `on_output` with its position, as soon as it is computed."""
        program, self._on_output = self.places.trace.for_replay, on_output
        self._positions = collections.defaultdict(list)
        for position, atom in enumerate(program.outputs):
            self._positions[atom].append(position)
        self.execute(Program(program.inputs, program.ops, []), inputs)
        for const in (x for x in self._positions if isinstance(x, Const)):
            self._hand_over(const, self.constant(const))

    def observe(self, var: Var, x: Tagged) -> Tagged:
        self._hand_over(var, x)
        return x

    def as_output(self, x: Tagged) -> Any:
        return x.value

    def _hand_over(self, atom: Atom, x: Tagged) -> None:
        for position in self._positions.get(atom, ()):
            self._on_output(position, self.as_output(x))

    def iterations_worth_opening(self, op: Loop) -> int:
        usual = super().iterations_worth_opening(op)
        return usual * (op.length or 0) if self.places.scans_layers(op) else usual
