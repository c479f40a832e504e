"""What the replay shows about one birth.

A property only reads what is at hand. A method may run the program again, and does so once.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from nanguard._arrays.predicates import is_inexact
from nanguard._compat import platforms
from nanguard._diagnosis.explain import derivatives, trail
from nanguard._diagnosis.explain.lineage import Chain, Element, ElementOp, Lineage
from nanguard._diagnosis.origin.birth import Birth, element_of
from nanguard._diagnosis.origin.recall import Recall
from nanguard._diagnosis.origin.search import Search
from nanguard._execution import kernels
from nanguard._execution.executor import Path
from nanguard._failure import Replay
from nanguard._program.ir import Branch, Mapped, Op, Var
from nanguard._program.trace import Trace
from nanguard._trouble import Contained

_LARGEST_MATRIX = 2048

_Method = TypeVar("_Method", bound=Callable[..., Any])


def once(method: _Method) -> _Method:
    """Caches a function of the evidence in it. `functools.cache` would keep its arrays for ever."""

    @functools.wraps(method)
    def remembered(self: "Evidence", *args: Hashable) -> Any:
        if (key := (method, *args)) not in self.answers:
            self.answers[key] = method(self, *args)
        return self.answers[key]

    return remembered  # type: ignore[return-value]


@dataclasses.dataclass(eq=False)
class Evidence:
    """What cannot be had, say of an array too large to copy, is None or empty.

    Attributes:
        symptom: If a refiner has moved the origin back to this birth, the evidence that it had.
    """

    replay: Replay
    birth: Birth
    recall: Recall
    symptom: "Evidence | None" = None
    answers: dict[Hashable, Any] = dataclasses.field(default_factory=dict, init=False)

    def moved_to(self, earlier: Birth) -> "Evidence":
        return Evidence(self.replay, earlier, Recall(self.search, earlier), symptom=self)

    @property
    def search(self) -> Search:
        return self.recall.search

    @functools.cached_property
    def trace(self) -> Trace:
        return self.replay.trace()

    @property
    def op(self) -> Op:
        op = self.birth.path[-1]
        assert isinstance(op, Op)
        return op

    @property
    def is_input(self) -> bool:
        return not isinstance(self.birth.path[-1], Op)

    @property
    def input_path(self) -> str | None:
        source = self.birth.path[-1]
        return self.path_of(source) if isinstance(source, Var) else None

    @property
    def as_passed(self) -> Any:
        """For an argument: the culprit element, before JAX cast it."""
        position = self.trace.input_paths.index(self.input_path or "")
        return element_of(self.search.inputs[position], self.birth.index)

    def path_of(self, argument: Var) -> str:
        return self.trace.input_paths[self.search.program.inputs.index(argument)]

    @functools.cached_property
    def is_only_passed_on(self) -> bool:
        return trail.is_only_passed_on(self.search, self.birth)

    @property
    def dtype(self) -> Any:
        return self.birth.result.dtype

    @functools.cached_property
    def kind(self) -> str:
        """ "nan" or "inf". For an integer that wrapped, it is what that led to."""
        return self.symptom.kind if self.symptom and self.is_wrap else self.birth.kind

    @property
    def is_wrap(self) -> bool:
        return not is_inexact(self.birth.result)

    @property
    def is_constant(self) -> bool:
        """Whether the operation only met a NaN or Inf that the code holds."""
        return self.birth.written or self.bad_operand is not None

    @functools.cached_property
    def values(self) -> list[Any]:
        """The operands at the culprit element, if the operation is elementwise."""
        return self.birth.operand_values()

    @once
    def passage(self) -> list[tuple[Op, str]]:
        return trail.passage(self.search, self.birth)

    def nan_maker(self) -> Op | None:
        """The operation that made NaN of the birth's Inf."""
        makers = (op for op, kind in self.passage() if kind == "nan")
        return next(makers, None) if self.kind == "inf" else None

    @functools.cached_property
    def lineage(self) -> Lineage:
        return Lineage(self.recall, self.birth)

    @functools.cached_property
    def step(self) -> ElementOp | None:
        with Contained():
            return self.lineage.of_birth()
        return None

    def chain(self, position: int, *, last: bool = False) -> Chain:
        """Where an elementwise operation's operand came from."""
        if self.step is None or not self.step.inputs:
            return Chain([])
        return self._chain(position % len(self.step.inputs), last)

    @once
    def _chain(self, position: int, last: bool) -> Chain:
        assert self.step is not None
        return self.lineage.follow(self.step.inputs[position], last=last)

    @functools.cached_property
    def bad_operand(self) -> Any:
        """A NaN or Inf that fed the culprit element. Since that is a birth, it is a constant."""
        if self.values:
            bad = [value for value in self.values if not np.isfinite(value)]
            return min(bad, key=lambda value: not np.isnan(value), default=None)
        return self._bad_feeder.value if self._bad_feeder else None

    @functools.cached_property
    def _bad_feeder(self) -> Element | None:
        if self.step is None or all(np.isfinite(x).all() for x in self.step.operands):
            return None
        with Contained():
            return self.lineage.feeder(self.step, "nan") or self.lineage.feeder(self.step, "inf")
        return None

    @once
    def constant(self) -> Element | None:
        """The element of the constant that `bad_operand` is."""
        return self.lineage.follow(self._bad_feeder).given if self._bad_feeder else None

    @functools.cached_property
    def function(self) -> Op | None:
        """The function whose derivative the operation is a term of."""
        return derivatives.function_of(self.trace.for_replay, self.op)

    @once
    def where(self) -> Op | None:
        """The `where` that discards the bad value, and yet lets it into a gradient."""
        with Contained():
            carriers = [op for op, _ in self.passage()]
            program = self.trace.for_replay
            return derivatives.discarding_where(program, self.search, self.birth, carriers)
        return None

    @functools.cached_property
    def stray_index(self) -> tuple[Element, int] | None:
        """For a gather: the index that is out of range, and the axis that it is for."""
        if self.op.name != "gather" or self.step is None:
            return None
        axes = self.op.params["dimension_numbers"].start_index_map
        for index, axis in zip(self.step.gather_indices(), axes, strict=True):
            highest = self.step.operands[0].shape[axis] - self.op.params["slice_sizes"][axis]
            if not 0 <= index.value <= highest:
                return index, axis
        return None

    @functools.cached_property
    def matrix(self) -> np.ndarray | None:
        """The first operand's matrix that the culprit element belongs to, in double precision."""
        if self.step is None or self.step.operands[0].shape[-1] > _LARGEST_MATRIX:
            return None
        matrix = self.step.operands[0][self.step.element.index[:-2]]
        return np.asarray(matrix, np.complex128 if np.iscomplexobj(matrix) else np.float64)

    @once
    def condition(self) -> ElementOp | None:
        """The comparison that picked a constant, through `where` or `cond`."""
        *context, _ = self.birth.path
        with Contained():
            if self.op.name == "select_n" and self.step:
                return self._comparison(self.step.inputs[0])
            if len(context) > 1 and isinstance(branch := context[-2], Branch):
                return self._comparison(self.lineage.read(tuple(context[:-2]), branch.inputs[0]))
        return None

    def _comparison(self, decision: Element) -> ElementOp | None:
        step = self.lineage.maker(decision)
        if step is None or step.op.record.compares:
            return step
        if step.op.name == "not":
            return self._comparison(step.inputs[0])
        feeder = self.lineage.feeder(step, "not zero" if step.element.value else "zero")
        is_logic = step.op.name in ("and", "or", "reduce_and", "reduce_or", "clamp")
        return self._comparison(feeder) if is_logic and feeder else None

    @property
    def is_traced(self) -> bool:
        """Whether a replay reaches the birth under a trace, and not op by op."""
        return self.search.compiled or any(isinstance(x, Mapped) for x in self.birth.path)

    def can_change(self, step: ElementOp) -> bool:
        """Whether a replay runs the step op by op, so that it can be given another result."""
        context = step.element.context
        return self.birth.path[: len(context)] == context and not self.is_traced

    def is_mended_by(self, step: ElementOp, result: np.ndarray) -> bool:
        """Whether the culprit element is finite if an earlier step gives this result instead."""
        if not self.can_change(step):
            return False
        with Contained():
            operands = self._operands_with({(step.element.context, step.op.outputs[0]): result})
            if self.search.pinned:  # keep what the compiled step's rounding has added to them
                shifts = zip(operands, self.birth.operands, self._operands_with({}), strict=True)
                operands = [new + (compiled - plain) for new, compiled, plain in shifts]
            again = kernels.run(self.op, operands)[self.birth.position]
            return bool(np.isfinite(element_of(again, self.birth.index)))
        return False

    def _operands_with(self, pinned: Mapping[tuple[Path, Var], Any]) -> list[Any]:
        recall = Recall(dataclasses.replace(self.search, pinned=pinned), None)
        pairs = zip(
            recall.values(self.birth.path[:-1], self.op.inputs), self.op.inputs, strict=True
        )
        return [kernels.as_operand(x, atom.aval) for x, atom in pairs]

    def is_zero(self, value: Any) -> bool:
        """Subnormals count, where XLA flushes them."""
        dtype: Any = np.dtype(np.float64 if jnp.finfo(self.dtype).bits > 32 else np.float32)
        is_tiny = abs(value) < np.finfo(dtype).tiny
        return bool(
            value == 0 or (is_tiny and platforms.flushes_subnormals(platforms.of_replay(), dtype))
        )
