"""Decides how each part of a program runs: op by op, or compiled."""

import collections
import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nanguard._arrays.predicates import is_on_device
from nanguard._compat import jaxprs, jits
from nanguard._execution import kernels
from nanguard._execution.budget import Budget
from nanguard._program.interpreter import ENDLESS, Interpreter, Progress, Tagged
from nanguard._program.ir import Branch, Const, Loop, Mapped, Op, Program, Var

# Operations from the outermost in, each loop or branch followed by its iteration or arm; or one
# input of the program.
Path = tuple[Op | Var | int, ...]

FEW_ITERATIONS = 32  # running so many op by op costs about as much as compiling one

_CHUNKS = 16  # a scan runs in parts, so that Ctrl-C and the timeout can end it
_LONGEST_WHILE_CHUNK = 1024


class Finished(Exception):
    """An analysis raises this when it has seen enough."""


@dataclasses.dataclass
class _CompiledLoop:
    advance: Callable[..., tuple[Any, Progress]]
    tagged_inputs: set[int]


@dataclasses.dataclass
class Session:
    """What the runs of one diagnosis or audit share: the time, and the loops that are compiled."""

    budget: Budget
    loops: dict[tuple[Loop, object], _CompiledLoop] = dataclasses.field(default_factory=dict)


class Executor(Interpreter):
    """Runs a program outside any trace. By itself it only computes; an analysis subclasses it.

    Straight-line code and short loops are *opened*: they run op by op, through this object's own
    `primitive` and `observe`. A long loop runs compiled, through the interpreter that `unopened`
    gives for it. The iterations and arms on the way to the `focus` are always opened.

    A `shard_map` must be traced, and so must everything if the compiler's rounding is wanted. Then
    `eager` is False, and only the way to the focus is opened.

    Attributes:
        path: Where the run is now.
        notes: Arrays that the analysis keeps. Those from inside a `shard_map` come out stacked by
            device; those from a loop's iteration are dropped, unless that leads to the focus.
    """

    def __init__(self, session: Session, focus: Path = ()) -> None:
        self.session, self.focus = session, focus
        self.eager = True
        self.path: Path = ()
        self.device_axes: tuple[Any, ...] = ()
        self.notes: dict[Hashable, Any] = {}
        self._opened_iterations: collections.Counter[Loop] = collections.Counter()

    # For subclasses

    def arguments(self, program: Program, values: Sequence[Any]) -> list[Tagged]:
        return [Tagged(value) for value in values]

    def unopened(self, op: Op, start: int) -> Interpreter:
        """The interpreter for a branch's arms, or a loop's iterations from `start` on."""
        return Interpreter()

    def take_over(self, op: Op, unopened: Interpreter, done: Any) -> None:
        """Learn what that interpreter has found, after `done` iterations in all."""

    # Running

    def execute(self, program: Program, values: Sequence[Any], *, compiled: bool = False) -> Any:
        """Gives the outputs, or None if the analysis has ended the run."""

        def run(values: Sequence[Any]) -> list[Any]:
            return [x.value for x in self.run(program, self.arguments(program, values))]

        values = [
            kernels.as_operand(x, v.aval) for x, v in zip(values, program.inputs, strict=True)
        ]
        with contextlib.suppress(Finished):
            return self.staged(program.size, run, values) if compiled else run(values)
        return None

    def step(self, op: Op, inputs: list[Tagged]) -> list[Tagged]:
        if self.eager:
            self.session.budget.check()
        return super().step(op, inputs)

    def constant(self, const: Const) -> Tagged:
        x = super().constant(const)
        return Tagged(kernels.as_operand(x.value, const.aval), x.tag) if self.eager else x

    def compute(self, op: Op, operands: Sequence[Any]) -> list[Any]:
        return kernels.run(op, operands) if self.eager else op.apply(operands)

    def unobserved(self) -> Interpreter:
        return Executor(self.session) if self.eager else super().unobserved()

    def arm_or_iteration_in_focus(self, op: Op) -> Any:
        path = (*self.path, op)
        return self.focus[len(path)] if self.focus[: len(path)] == path else None

    def within(self, steps: Path, fn: Callable[..., Any], *args: Any) -> Any:
        outer, self.path = self.path, self.path + steps
        result = fn(*args)
        self.path = outer
        return result

    def branch(self, op: Branch, inputs: list[Tagged]) -> list[Tagged]:
        arm = 0 if len(op.branches) == 1 else self.arm_or_iteration_in_focus(op)
        if self.eager:
            arm = int(np.clip(np.asarray(inputs[0].value), 0, len(op.branches) - 1))
        if arm is not None:
            results = self.within((op, arm), self.run, op.branches[arm], inputs[1:])
            return self.picked_by(inputs[0], results)
        results = (unopened := self.unopened(op, 0)).branch(op, inputs)
        self.take_over(op, unopened, None)
        return results

    # Tracing

    def staged(self, size: int, fn: Callable[..., Any], *args: Any) -> Any:
        """Compile `fn`, which runs `size` operations, and bring its notes back out."""
        self.session.budget.check(ahead=size * self.seconds_to_compile)
        keys: list[Hashable] = []
        self.eager = False
        traced = jits.plain_jit(self.with_state(self._noting(fn, keys)))
        state, (result, notes) = traced(self.state, *args)
        self.eager, self.state = True, jax.device_get(state)
        self.notes.update(zip(keys, notes, strict=True))
        return result

    def _noting(self, fn: Callable[..., Any], keys: list[Hashable]) -> Callable[..., Any]:
        """Make `fn` also return its notes, which cannot leave a trace any other way."""

        def run(*args: Any) -> tuple[Any, list[Any]]:
            outer, self.notes = self.notes, {}
            result = fn(*args)
            own, self.notes = self.notes, outer
            keys[:] = own
            return result, list(own.values())

        return run

    def mapped(self, op: Mapped, inputs: list[Tagged]) -> list[Tagged]:
        if self.eager:
            return self.staged(op.body.size, functools.partial(self.mapped, op), inputs)
        outer_axes, keys = self.device_axes, list[Hashable]()
        self.device_axes += jaxprs.manual_axes(op.eqn)
        body = self._noting(functools.partial(self.within, (op,), self.run, op.body), keys)
        results, notes = self.map_over_devices(op, inputs, body)
        self.device_axes = outer_axes
        self.notes.update(zip(keys, notes, strict=True))
        return results

    # Loops

    def loop(self, op: Loop, inputs: list[Tagged]) -> list[Tagged]:
        end = ENDLESS if op.length is None else op.length
        progress, focus = self.start(op, inputs), self.arm_or_iteration_in_focus(op)
        if self.eager:
            progress = self.run_until(op, inputs, progress, end)
            return progress.carry + progress.stacked
        if focus is not None:
            progress = self.fast_forward(op, inputs, progress, focus)
            progress = self.within((op, focus), self.iterate, op, inputs, progress)
        progress = self.fast_forward(op, inputs, progress, end)
        return progress.carry + progress.stacked

    def run_until(self, op: Loop, inputs: list[Tagged], progress: Progress, end: int) -> Progress:
        """Outside a trace: iterate until `end` iterations are done, or a `while` ends."""
        focus, allowed = self.arm_or_iteration_in_focus(op), self.iterations_worth_opening(op)
        while (done := int(progress.done)) < end:
            needed = 1 if op.length is None else op.length - done
            if done == focus or self._opened_iterations[op] + needed <= allowed:
                if not self.goes_on(op, inputs, progress):
                    break
                self._opened_iterations[op] += 1
                progress = self.open_iteration(op, inputs, progress)
                continue
            stop = focus if focus is not None and done < focus < end else end
            if (progress := self.fast_forward(op, inputs, progress, stop)).done < stop:
                break
            self._opened_iterations[op] = allowed  # what is compiled stays compiled
        return progress

    def iterations_worth_opening(self, op: Loop) -> int:
        """Compiling takes the loops inside it too. If it is opened, those decide for themselves."""
        inside = sum(x.body.size for x in op.body.ops if isinstance(x, Loop))
        return FEW_ITERATIONS * max(op.body.size, 1) // max(op.body.size - inside, 1)

    def room_for(self, aval: Any, neighbours: Sequence[Tagged]) -> Any:
        is_placed = any(is_on_device(x.value) and x.value.committed for x in neighbours)
        if self.eager and kernels.suits_numpy(aval) and not is_placed:
            return np.zeros(aval.shape, aval.dtype)
        return super().room_for(aval, neighbours)

    def open_iteration(self, op: Loop, inputs: list[Tagged], progress: Progress) -> Progress:
        done, kept = int(progress.done), self.notes
        if done != self.arm_or_iteration_in_focus(op):
            self.notes = {}  # the same variables hold other values in each iteration
        progress = self.within((op, done), self.iterate, op, inputs, progress)
        self.notes = kept
        return progress

    def fast_forward(
        self, op: Loop, inputs: list[Tagged], progress: Progress, stop: int
    ) -> Progress:
        """Run a loop unopened, until `stop` iterations are done or it ends."""
        unopened = self.unopened(op, int(progress.done) if self.eager else 0)
        if self.eager:
            progress = self.run_compiled(unopened, op, inputs, progress, stop)
        else:
            progress = unopened.advance(op, inputs, progress, stop)
        self.take_over(op, unopened, progress.done)
        return progress

    def run_compiled(
        self, unopened: Interpreter, op: Loop, inputs: list[Tagged], progress: Progress, stop: int
    ) -> Progress:
        """A loop is compiled once for each kind of interpreter, however many runs follow."""
        if (compiled := self.session.loops.get(key := (op, unopened.kind))) is None:
            self.session.budget.check(ahead=op.body.size * unopened.seconds_to_compile)
            advance = jits.plain_jit(functools.partial(_advance, unopened, op), donate_argnums=0)
            compiled = self.session.loops[key] = _CompiledLoop(advance, set())
        # Whatever would change the arguments' types would compile the loop again.
        initial = range(op.test_consts + op.body_consts, len(inputs))[: op.carried]
        inputs = [Tagged(None) if i in initial else x for i, x in enumerate(inputs)]
        compiled.tagged_inputs.update(i for i, x in enumerate(inputs) if x.tag is not None)
        inputs = [
            self.filled([x])[0] if i in compiled.tagged_inputs else x for i, x in enumerate(inputs)
        ]
        chunk = math.ceil(op.length / _CHUNKS) if op.length else 1
        while (done := int(progress.done)) < stop:
            self.session.budget.check()
            until = np.int32(min(done + chunk, stop))
            given = inputs, progress[:2], unopened.state, unopened.settings, until
            state, progress = compiled.advance(*_alike((progress.stacked, *given)))
            unopened.state = jax.device_get(state)
            if (progress := progress._replace(done=np.asarray(progress.done))).done < until:
                break
            if op.length is None:
                chunk = min(2 * chunk, _LONGEST_WHILE_CHUNK)
        return jax.tree.map(kernels.on_host, progress)


def _advance(
    template: Interpreter,
    op: Loop,
    stacked: list[Tagged],
    inputs: list[Tagged],
    done_and_carry: Any,
    state: Any,
    settings: Any,
    stop: Any,
) -> tuple[Any, Progress]:
    unopened = copy.copy(template)
    unopened.state, unopened.settings = state, settings
    done, carry = done_and_carry
    progress = unopened.advance(op, inputs, Progress(done, carry, stacked), stop)
    return unopened.state, progress


def _alike(arguments: Any) -> Any:
    """With no weak types; and if one array is committed to one device, with all of them there."""
    leaves, tree = jax.tree.flatten(arguments)
    leaves = [jnp.asarray(x, x.dtype) if getattr(x, "weak_type", False) else x for x in leaves]
    placed = {d for x in leaves if is_on_device(x) and x.committed for d in x.sharding.device_set}
    if len(placed) == 1:
        leaves = [
            x if is_on_device(x) and x.committed else jax.device_put(x, *placed) for x in leaves
        ]
    return jax.tree.unflatten(tree, leaves)
