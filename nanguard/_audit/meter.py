"""Runs a program and measures each operation, keeping only the values that are still needed."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nanguard._arrays.predicates import is_inexact
from nanguard._audit import readings
from nanguard._audit.places import AuditRun, Place, Places
from nanguard._audit.readings import NEW, OLD, Reading, Sums
from nanguard._compat import jits
from nanguard._diagnosis.origin import op_by_op, tagger, tags
from nanguard._diagnosis.origin.tagger import Question, Tagger
from nanguard._execution.executor import Session
from nanguard._program.interpreter import Interpreter, Progress, Tagged
from nanguard._program.ir import Loop, Mapped, Op, Var

_QUESTION = Question(blames_libraries=False)
_ELEMENTS_PER_DISPATCH = 20_000  # computing so many takes about as long as starting an operation


def _is_measured(op: Op) -> bool:
    """A `where` computes nothing, but its constant may not fit a narrower dtype."""
    if op.programs:
        return isinstance(op, Loop) and op.may_never_end
    constants = readings.scalar_constants(op)
    return tagger.can_give_birth(op) or any(x not in (0, 1) and np.isfinite(x) for x in constants)


class Meter(AuditRun, op_by_op.TaggingExecutor):
    """Op by op, so that no fusion hides an overflow. Long loops and `shard_map`s run compiled.

    Attributes:
        work: What it ran op by op, in units of one small operation.
        argument_sizes: The largest finite magnitude of each float argument, masks aside.
    """

    def __init__(self, session: Session, places: Places) -> None:
        op_by_op.TaggingExecutor.__init__(self, session, {}, _QUESTION)
        self.places, self.label, self.work = places, NEW, 0.0
        self.argument_sizes: dict[str, float] = {}
        self.finite_masks = readings.finite_masks(places.trace.for_replay)
        self.readings: dict[Place, dict[Op, Reading]] = collections.defaultdict(dict)

    def arguments(self, program: Any, values: Sequence[Any]) -> list[Tagged]:
        named = zip(self.places.trace.input_paths, values, strict=True)
        self.argument_sizes = {
            path: readings.largest(x) for path, x in named if readings.is_real(x)
        }
        is_bad = [is_inexact(x) and not op_by_op.is_finite(x) for x in values]
        return [
            Tagged(x, tags.of_source(x, OLD) if bad else None)
            for x, bad in zip(values, is_bad, strict=True)
        ]

    def observe(self, var: Var, x: Tagged) -> Tagged:
        return op_by_op.without_clean_tag(super().observe(var, x))

    def primitive(self, op: Op, inputs: list[Tagged]) -> list[Tagged]:
        results = super().primitive(op, inputs)
        sizes = (getattr(x.aval, "size", 0) for x in (*op.inputs, *op.outputs))
        self.work += 1 + sum(sizes) / _ELEMENTS_PER_DISPATCH
        if _is_measured(op):
            self._note(op, jax.device_get(readings.read(op, inputs, results, self.finite_masks)))
        return list(map(_aged, results))

    def _note(self, op: Op, reading: Reading) -> None:
        line = self.readings[self.places.of(self.path, op)]
        line[op] = line.get(op, Reading()).plus(reading)

    def loop(self, op: Loop, inputs: list[Tagged]) -> list[Tagged]:
        results = super().loop(op, inputs)
        if op.may_never_end:
            was_cut = self.goes_on(op, inputs, Progress(0, results, []))
            self._note(op, Reading.of(Sums(cuts=was_cut)))
        return results

    def mapped(self, op: Mapped, inputs: list[Tagged]) -> list[Tagged]:
        meter = self.unopened(op, 0)
        meter.state, results = jits.plain_jit(meter.with_state(functools.partial(meter.step, op)))(
            meter.state, inputs
        )
        self.take_over(op, meter, None)
        return results  # type: ignore[no-any-return]

    def unopened(self, op: Op, start: int) -> Interpreter:
        return _StagedMeter(_measured_inside(op), self.finite_masks)

    def take_over(self, op: Op, unopened: Interpreter, done: Any) -> None:
        for inner, reading in zip(
            _measured_inside(op), jax.device_get(unopened.state), strict=True
        ):
            self._note(inner, reading)


def _measured_inside(op: Op) -> list[Op]:
    return [inner for program in op.programs for inner in program.walk() if _is_measured(inner)]


class _StagedMeter(Tagger):
    """Takes the readings inside a compiled loop, and sums them over its iterations."""

    def __init__(self, ops: list[Op], masks: tuple[float, ...]) -> None:
        super().__init__({}, _QUESTION, [Reading() for _ in ops], NEW)
        self.positions = {op: position for position, op in enumerate(ops)}
        self.finite_masks = masks

    def primitive(self, op: Op, inputs: list[Tagged]) -> list[Tagged]:
        results = super().primitive(op, inputs)
        if op in self.positions:
            self._note(op, readings.read(op, inputs, results, self.finite_masks))
        return list(map(_aged, results))

    def is_stuck(self, op: Loop, inputs: list[Tagged], progress: Progress) -> Any:
        test = self.inherited_test(op, inputs, progress)
        return False if test.tag is None else (test.tag != tags.CLEAN).any()

    def loop(self, op: Loop, inputs: list[Tagged]) -> list[Tagged]:
        end = self.advance(op, inputs, self.start(op, inputs), op.length)
        if op in self.positions:
            was_cut = jnp.any(self.inherited_test(op, inputs, end).value)
            self._note(op, Reading.of(Sums(cuts=was_cut), xp=jnp))
        return end.carry + end.stacked

    def _note(self, op: Op, reading: Reading) -> None:
        position, self.state = self.positions[op], list(self.state)
        self.state[position] = self.state[position].plus(reading, jnp)

    def local_state(self) -> list[Reading]:
        return [Reading() for _ in self.state]

    def merge_states(self, stacked: list[Reading]) -> None:
        totals = [Reading(x.vector.sum(0), x.absmax.max()) for x in stacked]
        self.state = [old.plus(new, jnp) for old, new in zip(self.state, totals, strict=True)]


def _aged(x: Tagged) -> Tagged:
    return x if x.tag is None else Tagged(x.value, tags.library_for(x.tag).asarray(x.tag | OLD))
