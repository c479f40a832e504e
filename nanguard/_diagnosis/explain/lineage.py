"""Follows one element backwards: where a 0, a negative, a large value or a constant came from."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from nanguard._arrays.predicates import is_inexact
from nanguard._arrays.statistics import unravel
from nanguard._compat import jaxprs
from nanguard._diagnosis.origin import op_by_op, rules, tags
from nanguard._diagnosis.origin.birth import Birth, broadcast_index, element_of
from nanguard._diagnosis.origin.recall import Recall
from nanguard._errors import CannotReplay
from nanguard._execution.executor import Path
from nanguard._program.interpreter import Tagged
from nanguard._program.ir import Atom, Branch, Const, Loop, Mapped, Op, Program, Var
from nanguard._trouble import Contained

_MOST_STEPS = 48
_MOST_ELEMENTS = 1 << 26  # in one operation's operands, which are copied to the host
_ANSWERS = ("not", "argmax", "argmin")  # beside the comparisons


@dataclasses.dataclass(frozen=True)
class Element:
    """One number of one value, in one loop iteration."""

    context: Path
    atom: Atom
    index: tuple[int, ...]
    value: Any


@dataclasses.dataclass(frozen=True)
class ElementOp:
    """The operation that made an element, with its arrays on the host. A loop has none."""

    element: Element
    op: Op
    operands: list[np.ndarray]
    results: list[np.ndarray]

    @functools.cached_property
    def inputs(self) -> list[Element]:
        """The operands at the element's own position. Empty unless the operation is elementwise."""
        if not (self.op.record.is_elementwise or self.op.name == "select_n"):
            return []
        places = [broadcast_index(self.element.index, x.shape) for x in self.operands]
        return [self.operand(position, index) for position, index in enumerate(places)]

    def gather_indices(self) -> list[Element]:
        """For a gather: the indices that picked the element, one for each indexed axis."""
        index = self.element.index
        row = tuple(index[axis] for axis in rules.index_axes(self.op, len(index)))
        return [self.operand(1, (*row, column)) for column in range(self.operands[1].shape[-1])]

    def as_birth(self) -> Birth:
        position = self.op.outputs.index(self.element.atom)  # type: ignore[arg-type]
        flat_index = int(np.ravel_multi_index(self.element.index, self.results[position].shape))
        path = (*self.element.context, self.op)
        return Birth(path, False, self.operands, self.results, position, flat_index, {})

    def operand(self, position: int, index: tuple[int, ...]) -> Element:
        value = element_of(self.operands[position], index)
        return Element(self.element.context, self.op.inputs[position], index, value)


class End(NamedTuple):
    """Where a walk can go no further. A constant or an argument `is_given`."""

    element: Element
    is_given: bool


@dataclasses.dataclass(frozen=True)
class Chain:
    """The steps that passed an element on, nearest first.

    Attributes:
        source: The last step, if it made such a value from unlike ones: a 0 from no 0.
        given: Or the constant, or the step's argument, that already held it. If both are None,
            the chain could not be followed to its end.
        last: The element at which such a chain stopped.
    """

    steps: list[ElementOp]
    source: ElementOp | None = None
    given: Element | None = None
    last: Element | None = None

    @property
    def names(self) -> list[str]:
        return [step.op.name for step in self.steps]


class Lineage:
    """The ways back from one birth. Each is a `walk`, with its own choice of operands."""

    def __init__(self, recall: Recall, birth: Birth) -> None:
        self.recall = recall
        *context, source = birth.path
        depth = sum(isinstance(step, Mapped) for step in context)
        self._device, index = birth.index[:depth], birth.index[depth:]
        atom = source.outputs[birth.position] if isinstance(source, Op) else source
        assert isinstance(atom, Var)
        self._birth = tuple(context), atom, index, source

    def of_birth(self) -> ElementOp:
        context, atom, index, op = self._birth
        assert isinstance(op, Op)
        return self._step(Element(context, atom, index, None), op)

    def walk(
        self,
        start: Element,
        onward: Callable[[ElementOp], Iterable[Element | None]],
        *,
        enters_loops: bool = True,
        most: int = _MOST_STEPS,
    ) -> Iterator[ElementOp | End]:
        """The steps that led to an element, nearest first. `onward` picks each step's operands."""
        queue, seen = collections.deque([start]), set[object]()
        while queue and len(seen) < most:
            element, step = queue.popleft(), None
            with Contained() as attempt:
                element, op = self._to_maker(element, enters_loops=enters_loops)
                if (place := (element.context, element.atom, element.index)) in seen:
                    continue
                seen.add(place)
                if op is not None:
                    queue.extend(filter(None, onward(step := self._step(element, op))))
            if step is not None:
                yield step
            if step is None or attempt.reason:
                yield End(element, is_given=not attempt.reason)
        yield from (End(element, is_given=False) for element in queue)

    def follow(self, element: Element, *, last: bool = False) -> Chain:
        """From each element, goes on to the one like it among those that fed it.

        A 0 leads to a 0, a negative to the most negative, a positive to the largest, NaN to NaN.
        Among equals, as in a sum of zeros, it takes the first element, or the `last`.
        """
        *before, end = self.walk(element, lambda step: [self._like_result(step, last)])
        steps = [step for step in before if isinstance(step, ElementOp)]
        if isinstance(end, ElementOp):
            return Chain([*steps, end], source=end)
        return Chain(steps, given=end.element) if end.is_given else Chain(steps, last=end.element)

    def maker(self, element: Element) -> ElementOp | None:
        """The nearest step that did more than move or cast the element."""

        def through_copies(step: ElementOp) -> list[Element | None]:
            return [self._like_result(step, False)] if step.op.only_moves_or_casts else []

        *_, end = self.walk(element, through_copies)
        return end if isinstance(end, ElementOp) else None

    def ancestors(self, element: Element) -> Iterator[ElementOp]:
        """The steps through every operand, nearest first. Of many terms, it takes the largest."""

        def every_operand(step: ElementOp) -> list[Element | None]:
            if step.op.name == "select_n":
                return [step.inputs[1 + int(step.inputs[0].value)]]
            positions = [] if step.op.record.mixes_bits else rules.data_positions(step.op)
            return [self._feeder(step, "finite", [i], last=False) for i in positions]

        return (step for step in self.walk(element, every_operand) if isinstance(step, ElementOp))

    def feeder(self, step: ElementOp, kind: str) -> Element | None:
        """The largest element of a `kind` (see `_is_of_kind`) that feeds the step's own."""
        return self._feeder(step, kind, rules.data_positions(step.op), last=False)

    def made_by(self, element: Element) -> tuple[Element, Op | None]:
        """What made the element, taking a loop as one operation. None if it was given."""
        return self._to_maker(element, enters_loops=False)

    def largest_into(self, step: ElementOp) -> Element | None:
        """The largest finite element that fed the step's; for a loop, that went into its body."""
        if not isinstance(step.op, Loop):
            return self.feeder(step, "finite")
        floats = [
            x for x in step.op.inputs[step.op.test_consts :] if is_inexact(x.aval) and x.aval.size
        ]
        if sum(atom.aval.size for atom in floats) > _MOST_ELEMENTS:
            raise CannotReplay("the loop has operands that cannot be copied to the host")
        found, context = [], step.element.context
        for atom, array in zip(floats, self._arrays(context, floats), strict=True):
            index = unravel(int(_ranks(array, "finite").argmin()), array.shape)
            found.append(Element(context, atom, index, element_of(array, index)))
        finite = (x for x in found if np.isfinite(x.value))
        return max(finite, key=lambda x: abs(x.value), default=None)

    def read(self, context: Path, atom: Atom, index: tuple[int, ...] = ()) -> Element:
        return Element(context, atom, index, element_of(self._arrays(context, [atom])[0], index))

    def _like_result(self, step: ElementOp, last: bool) -> Element | None:
        kind, positions = kind_of(step.element.value), rules.data_positions(step.op)
        is_difference = step.op.name == "sub" and not any(map(self._is_constant, step.inputs))
        is_answer = step.op.record.compares or step.op.name in _ANSWERS
        if is_answer or (kind == "zero" and is_difference):
            return None  # an operand that is like the result is so by chance
        is_blend = not (step.inputs or step.op.record.only_moves_data)
        if kind == "zero" and is_blend and not step.op.record.underflows:
            # One 0 among the terms of a sum says nothing.
            mixed = [i for i in positions if self._feeder(step, "not zero", [i], last)]
            is_product = step.op.record.family == "contraction"
            positions = [i for i in positions if i not in mixed] if is_product or not mixed else []
        return self._feeder(step, kind, positions, last)

    def _is_constant(self, element: Element) -> bool:
        return _is_constant(self.recall.program(element.context), element.atom)

    def _feeder(
        self, step: ElementOp, kind: str, positions: list[int], last: bool
    ) -> Element | None:
        # On a tie the newest operand wins: a cotangent is newer than a residual.
        program = self.recall.program(step.element.context)
        makers = [program.makers.get(atom) for atom in step.op.inputs]
        ages = [-program.ops.index(op) if op else 1 for op in makers]
        positions = sorted(
            positions, key=lambda i: (_is_constant(program, step.op.inputs[i]), ages[i])
        )
        positions = [i for i in positions if rules.takes_tags(step.operands[i])]
        if not step.inputs:
            return _by_rule(step, kind, positions, last) if positions else None
        found = [step.inputs[i] for i in positions if _is_of_kind(step.inputs[i].value, kind)]
        if step.op.name == "select_n":
            found = [x for x in found if x is step.inputs[1 + int(step.inputs[0].value)]]
        elif step.op.record.family == "choice":
            found = [x for x in found if x.value == step.element.value or np.isnan(x.value)]
        return max(found, key=lambda x: abs(x.value), default=None)

    def _step(self, element: Element, op: Op) -> ElementOp:
        if isinstance(op, Loop):
            return ElementOp(element, op, [], [])
        atoms = [*op.inputs, *op.outputs]
        is_large = sum(getattr(atom.aval, "size", 0) for atom in atoms) > _MOST_ELEMENTS
        if is_large or not all(rules.takes_tags(atom.aval) for atom in atoms):
            raise CannotReplay(f"{op.name} has operands that cannot be copied to the host")
        arrays = self._arrays(element.context, atoms)
        operands, results = arrays[: len(op.inputs)], arrays[len(op.inputs) :]
        value = element_of(results[op.outputs.index(element.atom)], element.index)  # type: ignore[arg-type]
        return ElementOp(dataclasses.replace(element, value=value), op, operands, results)

    def _arrays(self, context: Path, atoms: list[Atom]) -> list[np.ndarray]:
        values = self.recall.values(context, atoms)
        if any(isinstance(x, jax.Array) and not x.is_fully_addressable for x in values):
            raise CannotReplay("the values are spread over several processes")
        device = self._device[: sum(isinstance(step, Mapped) for step in context)]
        arrays = [np.asarray(x, atom.aval.dtype) for x, atom in zip(values, atoms, strict=True)]
        pairs = zip(arrays, atoms, strict=True)
        return [x if isinstance(atom, Const) else np.asarray(x[device]) for x, atom in pairs]

    def _to_maker(
        self, element: Element, *, enters_loops: bool = True
    ) -> tuple[Element, Op | None]:
        """Step into and out of control flow, as far as a primitive, a constant or an argument."""
        for _ in range(_MOST_STEPS):
            context, atom, index = element.context, element.atom, element.index
            program = self.recall.program(context)
            op = program.makers.get(atom)
            if isinstance(atom, Const) or (op is None and not context) or (op and not op.programs):
                return element, op
            if isinstance(op, Loop) and not enters_loops:
                return element, op
            if op is not None:
                moved = self._into(op, context, op.outputs.index(atom), index)
            elif atom in program.inputs:
                moved = _out_of(context, program.inputs.index(atom), index)
                if len(moved[0]) == len(context) and not enters_loops:  # to the iteration before
                    return dataclasses.replace(element, context=context[:-2]), context[-2]  # type: ignore[return-value]
            else:
                break
            element = Element(*moved, element.value)
        raise CannotReplay("the value cannot be followed through this loop")

    def _into(
        self, op: Op, context: Path, position: int, index: tuple[int, ...]
    ) -> tuple[Path, Atom, tuple[int, ...]]:
        if isinstance(op, Branch):
            chosen = self.read(context, op.inputs[0]).value if op.branches[1:] else 0
            arm = int(np.clip(chosen, 0, len(op.branches) - 1))
            return (*context, op, arm), op.branches[arm].outputs[position], index
        if not (isinstance(op, Loop) and op.length):
            raise CannotReplay(f"a value cannot be followed back into a {op.name}")
        if position < op.carried:
            return (*context, op, op.length - 1), op.body.outputs[position], index
        return (*context, op, op.position(index[0])), op.body.outputs[position], index[1:]


def _is_constant(program: Program, atom: Atom) -> bool:
    op = program.makers.get(atom)
    if op is not None and op.name in ("broadcast_in_dim", "convert_element_type"):
        return _is_constant(program, op.inputs[0])
    return isinstance(atom, Const)


def _out_of(context: Path, position: int, index: tuple[int, ...]) -> tuple[Path, Atom, Any]:
    op, count = context[-2:] if isinstance(context[-1], int) else (context[-1], None)
    if isinstance(op, Branch):
        return context[:-2], op.inputs[1 + position], index
    if not (isinstance(op, Loop) and isinstance(count, int)):
        raise CannotReplay("a value cannot be followed out of a shard_map")
    carried = position - op.body_consts
    if 0 <= carried < op.carried and count:
        return (*context[:-1], count - 1), op.body.outputs[carried], index
    index = (op.position(count), *index) if carried >= op.carried else index
    return context[:-2], op.inputs[op.test_consts + position], index


def _by_rule(step: ElementOp, kind: str, positions: list[int], last: bool) -> Element | None:
    """Send ranks through the primitive's rule in place of tags, and then the best ones' places."""
    if step.op.is_collective or not rules.has_rule(step.op):
        raise CannotReplay(f"a value cannot be followed back through {step.op.name}")
    op = dataclasses.replace(step.op, eqn=jaxprs.on_one_device(step.op.eqn))
    result = step.op.outputs.index(step.element.atom)  # type: ignore[arg-type]

    def arriving(marks: dict[int, np.ndarray]) -> int:
        operands = [Tagged(x, marks.get(i)) for i, x in enumerate(step.operands)]
        arrived = op_by_op.inherited(op, operands, step.results)[result]
        return int(np.broadcast_to(arrived, step.results[result].shape)[step.element.index])

    ranks = {i: _ranks(step.operands[i], kind) for i in positions}
    if (best := arriving(ranks)) >= tags.UNSURE:
        return None
    offsets = dict(zip(positions, np.cumsum([0, *(x.size for x in ranks.values())]), strict=False))
    places = {i: np.arange(x.size)[:: -1 if last else 1].reshape(x.shape) for i, x in ranks.items()}
    numbers = {i: np.where(ranks[i] == best, offsets[i] + places[i], tags.CLEAN) for i in positions}
    found = arriving({i: x.astype(tags.DTYPE) for i, x in numbers.items()})
    position = next(i for i in reversed(positions) if offsets[i] <= found and ranks[i].size)
    flat = places[position].flat[found - offsets[position]]
    return step.operand(position, unravel(int(flat), ranks[position].shape))


def _ranks(array: np.ndarray, kind: str) -> np.ndarray:
    """Smaller for a larger magnitude, and `CLEAN` for the elements of other kinds."""
    with np.errstate(all="ignore"):
        wide = array if array.dtype.kind in "fc" else array.astype(np.float32)
        size = np.nan_to_num(np.abs(wide).astype(np.float32))
    ranks = (np.float32(np.inf).view(tags.DTYPE) - np.asarray(size).view(tags.DTYPE)) >> 2
    return np.where(_is_of_kind(wide, kind), ranks, tags.CLEAN).astype(tags.DTYPE)


def kind_of(value: Any) -> str:
    return next(k for k in ("nan", "inf", "zero", "negative", "positive") if _is_of_kind(value, k))


def _is_of_kind(x: Any, kind: str) -> Any:
    is_negative = np.isfinite(x) & (np.real(x) < 0)
    return {
        "nan": np.isnan(x),
        "inf": np.isinf(x) & ~np.isnan(x),
        "zero": x == 0,
        "finite": np.isfinite(x),
        "not zero": x != 0,
        "negative": is_negative,
        "positive": np.isfinite(x) & ~is_negative & (x != 0),
    }[kind]
