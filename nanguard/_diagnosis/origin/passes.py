"""One run of the program, which labels the births inside a focus."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nanguard._arrays.predicates import is_inexact
from nanguard._arrays.statistics import unravel
from nanguard._compat import jaxprs
from nanguard._diagnosis.origin import op_by_op, rules, tagger, tags
from nanguard._diagnosis.origin.tagger import Question, Tagger, Targets, picked_by
from nanguard._errors import CannotReplay
from nanguard._program.interpreter import ENDLESS, Interpreter, Progress, Tagged
from nanguard._program.ir import Branch, Loop, Mapped, Op, Var

if TYPE_CHECKING:
    from nanguard._diagnosis.origin.search import Search

# Operations from the outermost in, each loop or branch followed by its iteration or arm; or one
# input of the program.
Path = tuple[Op | Var | int, ...]

_COMPILED_WHILE_LABELS = 1 << 20  # a compiled pass cannot wait to see how long a `while` runs
_SECOND_KIND = 1 << 27  # added to the labels of elements whose kind, NaN or Inf, ranks second
_CHUNKS = 16  # a scan runs in parts, so that Ctrl-C and the timeout can end it
_LONGEST_WHILE_CHUNK = 1024
_FEW_ITERATIONS = 32  # running so many op by op costs about as much as compiling one with tags
_LONG_BODY = 64  # operations


class Decided(Exception):
    """Nothing that is left to run can change which birth wins."""


class Blocks(NamedTuple):
    """How the focus's elements get labels: `count` runs of `size` elements, from `start` on."""

    start: Any
    size: Any
    count: Any

    def narrowed(self, label: int) -> Blocks:
        """The block with this label, divided again."""
        start = self.start + label % _SECOND_KIND * self.size
        return Blocks(start, math.ceil(self.size / self.count), self.count)


@dataclasses.dataclass
class Birth:
    """The element that is to blame. Inside `shard_map`, arrays are stacked by device."""

    path: Path
    written: bool
    operands: list[Any]
    results: list[Any]
    position: int  # which of the results holds it
    flat_index: int
    carriers: dict[Var, str]  # the values that hold its descendants, as "nan" or "inf"

    @property
    def result(self) -> Any:
        return self.results[self.position]

    @property
    def index(self) -> tuple[int, ...]:
        return unravel(self.flat_index, self.result.shape)


class Pass(Tagger):
    """One run of the program, which narrows the search by a level.

    Take `scan(body, ...)` that makes NaN in a `log` at iteration 7. The first pass gives each
    iteration a label, and finds that 7's reaches the target. The second labels the operations of
    that iteration, and finds the `log`. The third labels the elements of its result.
    """

    def __init__(self, search: Search, focus: Path, blocks: Blocks | None = None) -> None:
        super().__init__(search.targets, search.question)
        self.search = search
        self.focus = focus
        self.blocks = blocks  # set if the focus is one operation or input
        self.eager = True
        self.path: Path = ()
        self.device_axes: tuple[Any, ...] = ()
        self.next_label = 0
        self.units: list[tuple[int, Path]] = []
        self.least: dict[Var, Any] = {}
        self.captured: Any = None
        # A live value that holds an earlier birth than the best so far.
        self.earlier_birth: Any = None

    def winner(self) -> int:
        """Run the program, and return the best tag that reaches a target."""
        if self.search.compiled:
            self.staged(self.run_program, self.search.inputs)
        else:
            with contextlib.suppress(Decided):
                self.run_program(self.search.inputs)
        return int(self.state)

    def run_program(self, values: Sequence[Any]) -> None:
        program = self.search.program
        arguments = zip(program.inputs, values, self.search.legal_inf, strict=True)
        self.run(program, [self.argument(*argument) for argument in arguments])

    def staged(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Compile `fn`, and bring what it notes on the way back out."""
        self.search.budget.check()
        new: list[Var] = []

        def traced(state: Any, *args: Any) -> Any:
            state, (result, noted) = self.with_state(self.noting(fn, new))(state, *args)
            return state, result, noted

        self.eager = False
        state, result, noted = jax.jit(traced)(self.state, *args)
        self.eager, self.state = True, np.asarray(state)
        self.keep(new, jax.device_get(noted[0]), noted[1])
        return result

    def noting(self, fn: Callable[..., Any], new: list[Var]) -> Callable[..., Any]:
        """Make `fn` also return its notes, which cannot leave a trace any other way."""

        def run(*args: Any) -> tuple[Any, Any]:
            outer = self.least, self.captured
            self.least, self.captured = {}, None
            result = fn(*args)
            new[:] = self.least if self.blocks else []
            noted = [self.least[var] for var in new], self.captured
            self.least, self.captured = outer
            return result, noted

        return run

    def keep(self, new: list[Var], least: Sequence[Any], captured: Any) -> None:
        self.least.update(zip(new, least, strict=True))
        self.captured = captured or self.captured

    # Labels

    def claim(self, path: Path, count: int) -> tuple[Any, Any]:
        """The first of `count` labels for the births at `path`, and the step between them."""
        if path[: len(self.focus)] != self.focus:
            return tags.ELSEWHERE, tags.DTYPE(0)
        first, self.next_label = self.next_label, self.next_label + count
        if self.next_label >= tags.UNSURE:
            raise CannotReplay("the step has too many loop iterations to tell apart")
        self.units.append((first, path))
        return tags.DTYPE(first), tags.DTYPE(1)

    def path_of(self, label: int) -> Path:
        first, path = self.units[bisect.bisect(self.units, label, key=lambda unit: unit[0]) - 1]
        return (*path, label - first) if isinstance(path[-1], Loop | Branch) else path

    def opened(self, op: Op) -> Any:
        """The iteration or arm of `op` that holds the focus, if one does."""
        path = (*self.path, op)
        return self.focus[len(path)] if self.focus[: len(path)] == path else None

    def within(self, steps: Path, fn: Callable[..., Any], *args: Any) -> Any:
        outer, self.path = self.path, self.path + steps
        result = fn(*args)
        self.path = outer
        return result

    # Evaluation

    def argument(self, var: Var, value: Any, inf_is_legal: bool) -> Tagged:
        is_source = is_inexact(var.aval) and self.question.births != "cotangent"
        if is_source and not isinstance(value, jax.Array):
            with np.errstate(over="ignore"):  # JAX narrows a float64 on its way in
                value = np.asarray(value, var.aval.dtype)
        if not is_source or (self.eager and op_by_op.is_finite(value)):
            return Tagged(value)
        tag = tags.of_source(value, self.claim((var,), 1)[0])
        if inf_is_legal:
            tag = jnp.where(jnp.isinf(value), tags.INF | tags.WRITTEN | tags.UNREAD, tag)
        x = Tagged(jnp.asarray(value), tag)
        return self.label_elements([], [x], False)[0] if self.focus == (var,) else x

    def step(self, op: Op, inputs: list[Tagged]) -> list[Tagged]:
        if self.eager:
            self.search.budget.check()
            if not self.path and self.is_decided(op):
                raise Decided
        return super().step(op, inputs)

    def is_decided(self, next_op: Op) -> bool:
        """Later births lose to one that has reached a target, so only live earlier ones can win.

        With a bad loss, this spares the whole backward pass.
        """
        if self.state >= tags.UNSURE:
            return False
        if self.blocks:  # any element that arrives will do
            return True
        position, last_use = self.search.positions[next_op], self.search.last_use
        if last_use.get(self.earlier_birth, -1) < position:
            live = (var for var in self.least if last_use.get(var, -1) >= position)
            self.earlier_birth = next(
                (var for var in live if self.least[var][1] < self.state), None
            )
        return self.earlier_birth is None

    def primitive(self, op: Op, inputs: list[Tagged]) -> list[Tagged]:
        if op.is_fatal_check:
            return []
        path = (*self.path, op)
        inputs, label = self.prepared(op, inputs, self.claim(path, 1)[0])
        if self.eager:
            results, least = op_by_op.apply(op, inputs, label)
        else:
            results, least = self.apply(op, inputs, label), []
        if (
            path != self.focus or not self.blocks
        ):  # the focus gets other tags below, one for each element
            self.least.update(zip(op.outputs, least, strict=False))
            return results
        # Within one solve or factorisation, the Inf came before the NaN.
        return self.label_elements(inputs, results, not op.record.is_elementwise)

    def label_elements(
        self, inputs: list[Tagged], results: list[Tagged], inf_first: bool
    ) -> list[Tagged]:
        """Replace the focus's one label, which is 0, with a label for each block of elements."""
        assert self.blocks is not None
        # A report names the device, also of a value that numpy computed in its place.
        self.captured = jax.tree.map(
            jnp.asarray, ([x.value for x in inputs], [x.value for x in results])
        )
        labelled, offset = [], 0
        for x in results:
            if x.tag is not None and is_inexact(x.value):
                device = lax.axis_index(self.device_axes) if self.device_axes else 0
                first = tags.DTYPE(offset) + jnp.uint32(device) * tags.DTYPE(x.value.size)
                x = Tagged(x.value, _label_elements(x.tag, first, self.blocks, inf_first))
            labelled.append(x)
            offset += x.value.size * (lax.axis_size(self.device_axes) if self.device_axes else 1)
        return labelled

    def full_tag(self, x: Tagged) -> Any:
        if self.eager and rules.takes_tags(x.value):
            return op_by_op.full_tag(x)
        return super().full_tag(x)

    def observe(self, var: Var, x: Tagged) -> Tagged:
        if x.tag is None:
            return x
        if not self.eager:
            self.least[var] = tagger.least(x.tag)
            return super().observe(var, x)
        if var not in self.least:
            self.least[var] = op_by_op.least(x.tag)
        if var in self.targets:
            self.state = min(self.state, self.birth_at_target(var, self.least[var]))
        return Tagged(x.value) if self.least[var][1] == tags.CLEAN else x

    def without_births(self) -> Tagger:
        return (op_by_op.OpByOp if self.eager else Tagger)({}, self.question, label=tags.CLEAN)

    def unobserved(self) -> Interpreter:
        return self.without_births() if self.eager else super().unobserved()

    def branch(self, op: Branch, inputs: list[Tagged]) -> list[Tagged]:
        arm = self.opened(op)
        if len(op.branches) == 1:
            arm = 0
        elif self.eager:
            arm = int(np.clip(np.asarray(inputs[0].value), 0, len(op.branches) - 1))
        if arm is not None:
            results = self.within((op, arm), self.run, op.branches[arm], inputs[1:])
            return picked_by(inputs[0], results)
        first, stride = self.claim((*self.path, op), len(op.branches))
        taken = jnp.clip(inputs[0].value, 0, len(op.branches) - 1).astype(tags.DTYPE)
        unopened = Tagger(self.targets, self.question, self.state, first + stride * taken)
        results = unopened.branch(op, inputs)
        self.state = unopened.state
        return results

    def mapped(self, op: Mapped, inputs: list[Tagged]) -> list[Tagged]:
        if self.eager:
            return self.staged(functools.partial(self.mapped, op), inputs)
        outer_axes = self.device_axes
        new: list[Var] = []
        self.device_axes += jaxprs.manual_axes(op.eqn)
        body = self.noting(functools.partial(self.within, (op,), self.run, op.body), new)
        results, (least, captured) = self.map_over_devices(op, inputs, body)
        self.device_axes = outer_axes
        self.keep(new, [stacked.min(axis=0) for stacked in least], captured)
        return results

    def loop(self, op: Loop, inputs: list[Tagged]) -> list[Tagged]:
        end = ENDLESS if op.length is None else op.length
        progress, iteration = self.start(op, inputs), self.opened(op)
        if self.eager and _is_cheaper_op_by_op(op):
            progress = self.first_iterations(op, inputs, progress)
            if not self.goes_on(op, inputs, progress):
                return progress.carry + progress.stacked
        if iteration is None or (self.eager and iteration < progress.done):
            count = _COMPILED_WHILE_LABELS if op.length is None else op.length
            first, stride = self.claim((*self.path, op), count)
            progress = self.fast_forward(op, inputs, progress, end, first, stride)
            if self.eager and stride:
                self.next_label = int(first) + int(progress.done)
        else:
            outside = tags.ELSEWHERE, tags.DTYPE(0)
            progress = self.fast_forward(op, inputs, progress, iteration, *outside)
            progress = self.within((op, iteration), self.iterate, op, inputs, progress)
            progress = self.fast_forward(op, inputs, progress, end, *outside)
        return progress.carry + progress.stacked

    def first_iterations(self, op: Loop, inputs: list[Tagged], progress: Progress) -> Progress:
        while progress.done < _FEW_ITERATIONS and self.goes_on(op, inputs, progress):
            done, kept = int(progress.done), self.least
            if done != self.opened(op):  # the same variables hold other values in each iteration
                self.least = {}
            progress = self.within((op, done), self.iterate, op, inputs, progress)
            self.least = kept
        return progress

    def fast_forward(
        self, op: Loop, inputs: list[Tagged], progress: Progress, end: int, *labels: Any
    ) -> Progress:
        """Run iterations compiled, giving each one label."""
        advance: Any = functools.partial(_advance_unopened, op, self.targets, self.question)
        if not self.eager:
            self.state, progress = advance(
                progress.stacked, self.state, inputs, progress[:2], end, *labels
            )
            return progress
        advance = self.search.compiled_loops.setdefault(op, jax.jit(advance, donate_argnums=0))
        chunk = math.ceil(op.length / _CHUNKS) if op.length else 1
        while (done := int(np.asarray(progress.done))) < end:
            self.search.budget.check()
            stop = np.int32(min(done + chunk, end))
            state, progress = advance(
                progress.stacked, self.state, inputs, progress[:2], stop, *labels
            )
            self.state = np.asarray(state)
            if np.asarray(progress.done) < stop:
                break
            if op.length is None:
                chunk = min(2 * chunk, _LONGEST_WHILE_CHUNK)
        return progress

    def birth(self, label: int, written: bool) -> Birth:
        operands, results = self.captured
        assert self.blocks is not None
        place, position = self.blocks.narrowed(label).start, 0
        while place >= results[position].size:
            place, position = place - results[position].size, position + 1
        carriers = {
            var: "nan" if of_nan & tags.LABEL < tags.UNSURE else "inf"
            for var, (of_nan, of_any) in self.least.items()
            if min(of_nan & tags.LABEL, of_any & tags.LABEL) < tags.UNSURE
        }
        return Birth(self.focus, written, operands, results, position, place, carriers)


def _is_cheaper_op_by_op(op: Loop) -> bool:
    return (op.length or 0) <= _FEW_ITERATIONS and op.body.size >= _LONG_BODY


def _label_elements(tag: Any, first: Any, blocks: Blocks, inf_first: bool) -> Any:
    with jaxprs.on_mesh_of(tag):
        return _relabel(
            tag, jaxprs.for_this_mesh(first), Blocks(*map(tags.DTYPE, blocks)), inf_first
        )


@functools.partial(jax.jit, static_argnums=3)
def _relabel(tag: Any, first: Any, blocks: Blocks, inf_first: bool) -> Any:
    place = first + rules.flat_indices(tag.shape)
    block = (place - blocks.start) // blocks.size
    is_second = (tag & tags.INF == 0) == inf_first
    label = block + jnp.where(is_second, tags.DTYPE(_SECOND_KIND), tags.DTYPE(0))
    label = jnp.where((place >= blocks.start) & (block < blocks.count), label, tags.ELSEWHERE)
    return jnp.where(tag & tags.LABEL == 0, tag | label, tag)


def _advance_unopened(
    op: Loop,
    targets: Targets,
    question: Question,
    stacked: list[Tagged],
    state: Any,
    inputs: list[Tagged],
    done_and_carry: Any,
    stop: Any,
    first: Any,
    stride: Any,
) -> tuple[Any, Progress]:
    unopened = Tagger(targets, question, state)

    def iterate(op: Loop, inputs: list[Tagged], progress: Progress) -> Progress:
        unopened.label = first + stride * progress.done.astype(tags.DTYPE)
        return unopened.iterate(op, inputs, progress)

    done, carry = done_and_carry
    progress = unopened.advance(op, inputs, Progress(done, carry, stacked), stop, iterate)
    return unopened.state, progress
