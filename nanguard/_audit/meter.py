"""Runs a program and measures each operation, keeping only the values that are still needed."""

import collections
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nanguard._arrays.predicates import is_in_host_memory, is_inexact
from nanguard._compat import jits
from nanguard._diagnosis.origin import op_by_op, tagger, tags
from nanguard._diagnosis.origin.tagger import Question, Tagger
from nanguard._execution import retype
from nanguard._execution.budget import Budget
from nanguard._execution.executor import Session
from nanguard._program import primitives
from nanguard._program.interpreter import Interpreter, Progress, Tagged
from nanguard._program.ir import Const, Loop, Mapped, Op, Program, Var

# An operation in a loop meets its own earlier births, so there every label is aged at once.
_NEW, _OLD = tags.DTYPE(0), tags.DTYPE(1)

_MASK_BELOW = -1e9
_NEAR_MASK = 0.01
_CHUNK = 1 << 18
_QUESTION = Question(blames_libraries=False)


class Reading(NamedTuple):
    """Floats, as a long loop's counts outgrow int32."""

    elements: Any = np.float32(0)
    nan: Any = np.float32(0)
    inf: Any = np.float32(0)
    underflows: Any = np.float32(0)
    rounded_away: Any = np.float32(0)
    cuts: Any = np.float32(0)  # for a loop: how often it was left because a NaN kept it going
    absmax: Any = np.float64(0)

    def plus(self, other: "Reading", xp: Any = np) -> "Reading":
        sums = [a + b for a, b in zip(self[:-1], other[:-1], strict=True)]
        return Reading(*sums)._replace(absmax=xp.maximum(self[-1], other[-1]))


def run(
    program: Program, inputs: Sequence[Any], on_output: Callable[[int, Any], None]
) -> dict[Op, Reading]:
    """Each output goes to `on_output`, with its position, and is not kept."""
    meter = _EagerMeter(program, on_output)
    meter.execute(Program(program.inputs, program.ops, []), inputs)
    for position, atom in enumerate(program.outputs):
        if isinstance(atom, Const):
            on_output(position, atom.value)
    return meter.readings


def _finite_masks(program: Program) -> tuple[float, ...]:
    """The huge negative constants, such as `finfo.min`, that code writes in place of -inf."""
    atoms = (atom for op in program.walk() for atom in op.inputs)
    scalars = [a for a in atoms if isinstance(a, Const) and _is_real(a.aval) and not a.aval.shape]
    return tuple(
        {
            float(const.value)
            for const in scalars
            if -np.inf < float(const.value) <= _MASK_BELOW
            or float(const.value) == float(jnp.finfo(jnp.float16).min)
        }
    )


def _is_real(x: Any) -> bool:
    return is_inexact(x) and jnp.issubdtype(x.dtype, jnp.floating)


def _is_measured(op: Op) -> bool:
    return (
        op.may_never_end if isinstance(op, Loop) else not op.programs and tagger.can_give_birth(op)
    )


class _EagerMeter(op_by_op.TaggingExecutor):
    """Op by op, so that no fusion hides an overflow. Long loops and `shard_map`s run compiled."""

    def __init__(self, program: Program, on_output: Callable[[int, Any], None]) -> None:
        super().__init__(Session(Budget(math.inf)), {}, _QUESTION)
        self.label, self.finite_masks = _NEW, _finite_masks(program)
        self.outputs = {atom: position for position, atom in enumerate(program.outputs)}
        self.on_output = on_output
        self.readings: dict[Op, Reading] = collections.defaultdict(Reading)

    def arguments(self, program: Program, values: Sequence[Any]) -> list[Tagged]:
        is_bad = [is_inexact(x) and not op_by_op.is_finite(x) for x in values]
        return [
            Tagged(x, tags.of_source(x, _OLD) if bad else None)
            for x, bad in zip(values, is_bad, strict=True)
        ]

    def observe(self, var: Var, x: Tagged) -> Tagged:
        if var in self.outputs:
            self.on_output(self.outputs[var], x.value)
        return op_by_op.without_clean_tag(x)

    def primitive(self, op: Op, inputs: list[Tagged]) -> list[Tagged]:
        results = super().primitive(op, inputs)
        if _is_measured(op):
            reading = jax.device_get(_read(op, inputs, results, self.finite_masks))
            self.readings[op] = self.readings[op].plus(reading)
        return list(map(_aged, results))

    def loop(self, op: Loop, inputs: list[Tagged]) -> list[Tagged]:
        results = super().loop(op, inputs)
        if op.may_never_end:
            was_cut = self.goes_on(op, inputs, Progress(0, results, []))
            self.readings[op] = self.readings[op].plus(Reading(cuts=np.float32(was_cut)))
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
            self.readings[inner] = self.readings[inner].plus(reading)


def _measured_inside(op: Op) -> list[Op]:
    return [inner for program in op.programs for inner in program.walk() if _is_measured(inner)]


class _StagedMeter(Tagger):
    """Takes the readings inside a compiled loop, and sums them over its iterations."""

    def __init__(self, ops: list[Op], masks: tuple[float, ...]) -> None:
        super().__init__({}, _QUESTION, [Reading() for _ in ops], _NEW)
        self.positions = {op: position for position, op in enumerate(ops)}
        self.finite_masks = masks

    def primitive(self, op: Op, inputs: list[Tagged]) -> list[Tagged]:
        results = super().primitive(op, inputs)
        if op in self.positions:
            self._note(op, _read(op, inputs, results, self.finite_masks))
        return list(map(_aged, results))

    def is_stuck(self, op: Loop, inputs: list[Tagged], progress: Progress) -> Any:
        test = self.inherited_test(op, inputs, progress)
        return False if test.tag is None else (test.tag != tags.CLEAN).any()

    def loop(self, op: Loop, inputs: list[Tagged]) -> list[Tagged]:
        end = self.advance(op, inputs, self.start(op, inputs), op.length)
        if op in self.positions:
            was_cut = jnp.any(self.inherited_test(op, inputs, end).value)
            self._note(op, Reading(cuts=was_cut.astype(np.float32)))
        return end.carry + end.stacked

    def _note(self, op: Op, reading: Reading) -> None:
        position, self.state = self.positions[op], list(self.state)
        self.state[position] = self.state[position].plus(reading, jnp)

    def local_state(self) -> list[Reading]:
        return [Reading() for _ in self.state]

    def merge_states(self, stacked: list[Reading]) -> None:
        totals = [Reading(*map(jnp.sum, r))._replace(absmax=r[-1].max()) for r in stacked]
        self.state = [old.plus(new, jnp) for old, new in zip(self.state, totals, strict=True)]


def _aged(x: Tagged) -> Tagged:
    return x if x.tag is None else Tagged(x.value, tags.library_for(x.tag).asarray(x.tag | _OLD))


def _read(op: Op, inputs: list[Tagged], results: list[Tagged], masks: tuple[float, ...]) -> Reading:
    operands = [x.value for x in inputs] if op.record.is_elementwise else []
    exact = None
    if op.record.family == "contraction" and retype.is_narrow(results[0].value):
        exact = retype.FLOAT32.compute(op, [x.value for x in inputs])[0]
    floats = [x for x in results if is_inexact(x.value)]
    settings = op.name, masks
    arrays = operands, floats, exact
    if not all(map(_is_readable_in_place, jax.tree.leaves(arrays))):
        return _compiled_measure(*arrays, *settings)
    with np.errstate(all="ignore"):
        readings = [_measure(*chunk, *settings, np) for chunk in _chunks(*arrays)]
    return functools.reduce(Reading.plus, readings, Reading())


def _is_readable_in_place(x: Any) -> bool:
    return not isinstance(x, jax.core.Tracer) and is_in_host_memory(x)


def _chunks(
    operands: list[Any], results: list[Tagged], exact: Any
) -> Iterator[tuple[Any, Any, Any]]:
    """Slices along the first axis, so that measuring needs little memory of its own."""
    for result in results:
        shape = np.shape(result.value) or (1,)
        leaves, tree = jax.tree.flatten((operands, [result], exact))
        whole = [np.broadcast_to(np.asarray(leaf), shape) for leaf in leaves]
        rows = max(1, _CHUNK // max(1, math.prod(shape[1:])))
        for start in range(0, shape[0], rows):
            yield jax.tree.unflatten(tree, [leaf[start : start + rows] for leaf in whole])


def _measure(
    operands: list[Any],
    results: list[Tagged],
    exact: Any,
    primitive: str,
    masks: tuple[float, ...],
    xp: Any = jnp,
) -> Reading:
    def is_mask(x: Any) -> Any:
        near = [xp.abs(_wide(x) / mask - 1) < _NEAR_MASK for mask in masks if _is_real(x)]
        return functools.reduce(operator.or_, near, np.False_)

    def count(flags: Any) -> Any:
        return xp.sum(flags, dtype=np.float32)

    total, record = Reading(), primitives.RECORDS.get(primitive, primitives.UNKNOWN)
    for value, tag in results:
        counted = ~functools.reduce(operator.or_, map(is_mask, [value, *operands]))
        born = tag is not None and tag & (tags.LABEL | tags.WRITTEN) == _NEW
        sources = [xp.isfinite(x) & (x != 0) for x in operands]
        not_zero = functools.reduce(
            operator.and_, sources, np.bool_(record.underflows and record.is_elementwise)
        )
        not_zero = not_zero if exact is None else exact != 0
        size = xp.where(counted & xp.isfinite(value), xp.abs(_wide(value)), 0).max(initial=0)
        reading = Reading(
            elements=np.float32(value.size),
            nan=count(born & xp.isnan(value)),
            inf=count(born & counted & xp.isinf(value)),
            underflows=count(counted & not_zero & (value == 0)),
            rounded_away=count(counted & _lost_a_term(primitive, operands, value, xp)),
            absmax=size,
        )
        total = total.plus(reading, xp)
    return total


def _lost_a_term(primitive: str, operands: list[Any], result: Any, xp: Any) -> Any:
    if primitive not in ("add", "add_any", "sub"):
        return np.False_
    a, b = operands[0], -operands[1] if primitive == "sub" else operands[1]
    return xp.isfinite(result) & (((result == a) & (b != 0)) | ((result == b) & (a != 0)))


_compiled_measure = jax.jit(_measure, static_argnums=(3, 4))


def _wide(x: Any) -> Any:
    return x.astype(np.float32) if x.dtype.itemsize < 4 else x
