"""One run of the program, which labels the births inside a focus."""

from __future__ import annotations

import bisect
import collections
import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nanguard._arrays.predicates import is_inexact
from nanguard._compat import jaxprs
from nanguard._diagnosis.origin import inner_loops, op_by_op, rules, skimming, tagger, tags
from nanguard._diagnosis.origin.birth import Birth
from nanguard._diagnosis.origin.tagger import Tagger
from nanguard._errors import CannotReplay
from nanguard._execution.executor import Finished, Path
from nanguard._program.interpreter import Interpreter, Progress, Tagged
from nanguard._program.ir import Branch, Loop, Op, Program, Var

if TYPE_CHECKING:
    from nanguard._diagnosis.origin.search import Search

_WHILE_LABELS = 1 << 20  # a compiled pass cannot wait to see how long a `while` runs
_SECOND_KIND = 1 << 27  # added to the labels of elements whose kind, NaN or Inf, ranks second
_SMALL_CARRY = 1 << 20  # elements
_ARRAYS = "the focus's operands and results"  # a key among the notes


class Blocks(NamedTuple):
    """How the focus's elements get labels: `count` runs of `size` elements, from `start` on."""

    start: Any
    size: Any
    count: Any

    def narrowed(self, label: int) -> Blocks:
        """The block with this label, divided again."""
        start = self.start + label % _SECOND_KIND * self.size
        return Blocks(start, math.ceil(self.size / self.count), self.count)


class _Claim(NamedTuple):
    """Labels from `first` on: one for a primitive, or one for each iteration from `start` on."""

    first: int
    path: Path
    start: int


class Pass(op_by_op.TaggingExecutor):
    """One run of the program, which narrows the search by a level.

    Take `scan(body, ...)` that makes NaN in a `log` at iteration 700. The first pass gives each
    iteration a label, and finds that 700's reaches the target. The second labels the operations of
    that iteration, and finds the `log`. The third labels the elements of its result.

    Its `notes` hold the `tags.least` of each variable that has tags.
    """

    def __init__(self, search: Search, focus: Path, blocks: Blocks | None = None) -> None:
        super().__init__(search.session, search.targets, search.question, focus)
        self.search = search
        self.blocks = blocks  # set if the focus is one operation or input
        self.next_label = 0
        self.claims: list[_Claim] = []
        self.eventful_iterations: collections.Counter[Loop] = collections.Counter()
        # A live value that holds an earlier birth than the best so far.
        self.earlier_birth: Any = None

    def winner(self) -> int:
        """Run the program, and return the best tag that reaches a target."""
        self.execute(self.search.program, self.search.inputs, compiled=self.search.compiled)
        return int(self.state)

    # Labels

    def is_in_focus(self, path: Path) -> bool:
        return path[: len(self.focus)] == self.focus

    def claim(self, path: Path, count: int = 1, start: int = 0) -> Any:
        """The first of `count` labels for the births at `path`."""
        if not self.is_in_focus(path):
            return tags.ELSEWHERE
        first, self.next_label = self.next_label, self.next_label + count
        if self.next_label >= tags.UNSURE:
            raise CannotReplay("the step has too many loop iterations to tell apart")
        self.claims.append(_Claim(first, path, start))
        return tags.DTYPE(first)

    def path_of(self, label: int) -> Path:
        position = bisect.bisect(self.claims, label, key=lambda claim: claim.first) - 1
        first, path, start = self.claims[position]
        return (*path, start + label - first) if isinstance(path[-1], Loop | Branch) else path

    def unopened(self, op: Op, start: int) -> Interpreter:
        path = (*self.path, op)
        if self.arm_or_iteration_in_focus(op) is not None or not self.is_in_focus(path):
            return _Numbering(self, op, tags.ELSEWHERE, 0)
        count = len(op.programs) if not isinstance(op, Loop) else op.length or _WHILE_LABELS
        return _Numbering(self, op, int(self.claim(path, count, start)) - start, 1)

    def take_over(self, op: Op, unopened: Interpreter, done: Any) -> None:
        self.state = unopened.state
        if self.eager and unopened.settings.stride:  # only now is it known how many were needed
            self.next_label = self.claims[-1].first + int(done) - self.claims[-1].start

    # Evaluation

    def arguments(self, program: Program, values: Sequence[Any]) -> list[Tagged]:
        return list(map(self.argument, program.inputs, values, self.search.legal_inf))

    def argument(self, var: Var, value: Any, inf_is_legal: bool) -> Tagged:
        if not is_inexact(var.aval) or (self.eager and op_by_op.is_finite(value)):
            return Tagged(value)
        tag = tags.of_source(value, self.claim((var,)))
        if inf_is_legal:
            tag = tags.where(tags.is_inf(tag), tags.INF | tags.WRITTEN | tags.UNREAD, tag)
        x = Tagged(value, self.masks.of_source(tag))
        return self.label_elements([], [x], False)[0] if self.focus == (var,) else x

    def step(self, op: Op, inputs: list[Tagged]) -> list[Tagged]:
        if self.eager and not self.path and self.is_decided(op):
            raise Finished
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
            live = (var for var in self.notes if last_use.get(var, -1) >= position)
            self.earlier_birth = next((x for x in live if self.notes[x][1] < self.state), None)
        return self.earlier_birth is None

    def primitive(self, op: Op, inputs: list[Tagged]) -> list[Tagged]:
        self.label = self.claim(path := (*self.path, op))
        results = super().primitive(op, inputs)
        if not self.blocks or path != self.focus:
            return results
        # Within one solve or factorisation, the Inf came before the NaN.
        return self.label_elements(inputs, results, not op.record.is_elementwise)

    def label_elements(
        self, inputs: list[Tagged], results: list[Tagged], inf_first: bool
    ) -> list[Tagged]:
        """Replace the focus's one label, which is 0, with a label for each block of elements."""
        assert self.blocks is not None
        self.notes[_ARRAYS] = [x.value for x in inputs], [x.value for x in results]
        labelled, offset = [], 0
        for x in results:
            if x.tag is not None and is_inexact(x.value):
                device = jnp.uint32(lax.axis_index(self.device_axes)) if self.device_axes else 0
                first = tags.DTYPE(offset) + device * tags.DTYPE(x.value.size)
                x = Tagged(x.value, _label_elements(x.tag, first, self.blocks, inf_first))
            labelled.append(x)
            offset += x.value.size * (lax.axis_size(self.device_axes) if self.device_axes else 1)
        return labelled

    def observe(self, var: Var, x: Tagged) -> Tagged:
        if self.search.pinned and (self.path, var) in self.search.pinned:
            return Tagged(self.search.pinned[self.path, var])
        if x.tag is None:
            return x
        if not self.eager:
            if self.blocks:
                self.notes[var] = tagger.least(x.tag)
            return super().observe(var, x)
        if (least := op_by_op.least(x.tag))[1] == tags.CLEAN:
            return Tagged(x.value)
        self.notes[var] = least
        if var in self.targets:
            self.state = min(self.state, self.birth_at_target(var, least))
        return x

    def loop(self, op: Loop, inputs: list[Tagged]) -> list[Tagged]:
        is_aside = self.eager and self.arm_or_iteration_in_focus(op) is None
        if is_aside and self.search.may_skim(op) and inner_loops.is_worth_compiling(op, self.path):
            return inner_loops.results(self, op, inputs) or super().loop(op, inputs)
        return super().loop(op, inputs)

    def open_iteration(self, op: Loop, inputs: list[Tagged], progress: Progress) -> Progress:
        is_small = sum(x.value.size for x in progress.carry) <= _SMALL_CARRY
        if is_small and (done := int(progress.done)) == self.arm_or_iteration_in_focus(op):
            self.search.carries[*self.path, op, done] = progress.carry
        return super().open_iteration(op, inputs, progress)

    def fast_forward(
        self, op: Loop, inputs: list[Tagged], progress: Progress, stop: int
    ) -> Progress:
        if self.eager and self.search.may_skim(op):
            progress, is_done = skimming.skim(self, op, inputs, progress, stop)
            if is_done:
                return progress
        return super().fast_forward(op, inputs, progress, stop)

    def birth(self, label: int, written: bool) -> Birth:
        # A report names the device, also of a value that numpy computed in its place.
        operands, results = jax.tree.map(
            lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), self.notes.pop(_ARRAYS)
        )
        assert self.blocks is not None
        place, position = self.blocks.narrowed(label).start, 0
        while place >= results[position].size:
            place, position = place - results[position].size, position + 1
        carriers: dict[Any, str] = {}
        for var, least in self.notes.items():
            of_nan, of_any = _over_devices(least) & tags.LABEL
            if min(of_nan, of_any) < tags.UNSURE:
                carriers[var] = "nan" if of_nan < tags.UNSURE else "inf"
        return Birth(self.focus, written, operands, results, position, place, carriers)


def _over_devices(least: Any) -> np.ndarray:
    if isinstance(least, jax.Array) and not least.is_fully_addressable:
        least = _least_of_all(least)
    return np.asarray(least).reshape(-1, 2).min(axis=0)  # type: ignore[no-any-return]


_least_of_all = jax.jit(lambda least: least.min(axis=tuple(range(least.ndim - 1))))


class _Numbers(NamedTuple):
    first: Any
    stride: Any
    masks: tagger.Masks


class _Numbering(Tagger):
    """Gives each iteration or arm of one operation a label, `stride` more than the one before."""

    def __init__(self, outer: Pass, op: Op, first: Any, stride: int) -> None:
        inside = {var: outer.targets[var] for var in op.defined() if var in outer.targets}
        super().__init__(inside, outer.question, outer.state)
        self.op = op
        self.settings = _Numbers(tags.DTYPE(int(first) % 2**32), tags.DTYPE(stride), self.masks)

    def number(self, count: Any) -> None:
        first, stride, self.masks = self.settings
        self.label = first + stride * count.astype(tags.DTYPE)

    def iterate(self, op: Loop, inputs: list[Tagged], progress: Progress) -> Progress:
        if op is self.op:
            self.number(progress.done)
        return super().iterate(op, inputs, progress)

    def branch(self, op: Branch, inputs: list[Tagged]) -> list[Tagged]:
        if op is self.op:
            self.number(jnp.clip(inputs[0].value, 0, len(op.branches) - 1))
        return super().branch(op, inputs)


def _label_elements(tag: Any, first: Any, blocks: Blocks, inf_first: bool) -> Any:
    blocks = Blocks(*map(tags.DTYPE, blocks))
    if type(tag) is np.ndarray and not isinstance(first, jax.Array):
        place = np.arange(tag.size, dtype=tags.DTYPE).reshape(tag.shape)
        with np.errstate(over="ignore"):
            return _relabelled(tag, first + place, blocks, inf_first)
    with jaxprs.on_mesh_of(tag):
        return _relabel(tag, jaxprs.for_this_mesh(first), blocks, inf_first)


@functools.partial(jax.jit, static_argnums=3)
def _relabel(tag: Any, first: Any, blocks: Blocks, inf_first: bool) -> Any:
    return _relabelled(tag, first + rules.flat_indices(tag.shape), blocks, inf_first)


def _relabelled(tag: Any, place: Any, blocks: Blocks, inf_first: bool) -> Any:
    block = (place - blocks.start) // blocks.size
    is_second = (tag & tags.INF == 0) == inf_first
    label = block + tags.where(is_second, tags.DTYPE(_SECOND_KIND), tags.DTYPE(0))
    label = tags.where((place >= blocks.start) & (block < blocks.count), label, tags.ELSEWHERE)
    return tags.where(tag & tags.LABEL == 0, tag | label, tag)
