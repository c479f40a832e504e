"""What the replay shows about one birth. Each fact is worked out when it is first asked for."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from nanguard._compat import platforms
from nanguard._diagnosis.explain import derivatives, describe, nan_decisions, trail, wraps
from nanguard._diagnosis.explain.lineage import Chain, Element, ElementOp, Lineage
from nanguard._diagnosis.origin.passes import Birth
from nanguard._diagnosis.origin.recall import Recall
from nanguard._diagnosis.origin.search import Search
from nanguard._program.ir import Branch, Const, Mapped, Op, Var
from nanguard._program.trace import Trace
from nanguard._roles import Roles
from nanguard._trouble import Contained

_LARGEST_MATRIX = 2048


@dataclasses.dataclass(eq=False)
class Evidence:
    """A fact that cannot be had, say of an array too large to copy, is None or empty."""

    fn: Callable[..., Any]
    trace: Trace
    roles: Roles
    search: Search
    birth: Birth
    recall: Recall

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
        return describe.element(self.search.inputs[position], self.birth.index)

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
        return describe.kind_of(self.birth)

    @functools.cached_property
    def values(self) -> list[Any]:
        """The operands at the culprit element, if the operation is elementwise."""
        return describe.operand_values(self.birth)

    @functools.cached_property
    def passage(self) -> list[tuple[Op, str]]:
        return trail.passage(self.search, self.birth)

    @property
    def nan_maker(self) -> Op | None:
        """The operation that made NaN of the birth's Inf."""
        makers = (op for op, kind in self.passage if kind == "nan")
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
        key = position % len(self.step.inputs), last
        if key not in self._chains:
            self._chains[key] = self.lineage.follow(self.step.inputs[position], last=last)
        return self._chains[key]

    @functools.cached_property
    def _chains(self) -> dict[tuple[int, bool], Chain]:
        return {}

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

    @functools.cached_property
    def constant(self) -> Element | None:
        """The element of the constant that `bad_operand` is."""
        return self.lineage.follow(self._bad_feeder).given if self._bad_feeder else None

    @functools.cached_property
    def function(self) -> Op | None:
        """The function whose derivative the operation is a term of."""
        return derivatives.function_of(self.trace.for_replay, self.op)

    @functools.cached_property
    def where(self) -> Op | None:
        """The `where` that discards the bad value, and yet lets it into a gradient."""
        with Contained():
            carriers = [op for op, _ in self.passage]
            program = self.trace.for_replay
            return derivatives.discarding_where(program, self.search, self.birth, carriers)
        return None

    @functools.cached_property
    def wrap(self) -> wraps.Wrap | None:
        if self.step is None:
            return None
        operands = self.step.inputs or ([self.stray_index[0]] if self.stray_index else [])
        with Contained():
            return wraps.find(self.search.program, self.lineage, operands)
        return None

    @functools.cached_property
    def steered_by(self) -> Birth | None:
        """The birth of a NaN that picked the operand at fault, if one did."""
        if self.is_input or self.step is None or any(type(x) is Mapped for x in self.birth.path):
            return None
        with Contained():
            chains = [
                self.chain(i) for i, x in enumerate(self.step.inputs) if nan_decisions.is_harmful(x)
            ]
            if bad := nan_decisions.nan_behind(self.lineage, chains):
                return self._birth_of(bad)
            return nan_decisions.nan_in_test(self.lineage, chains)
        return None

    def _birth_of(self, bad: Element) -> Birth | None:
        chain = self.lineage.follow(bad)
        if chain.source and (inf := self.lineage.feeder(chain.source, "inf")):
            made = self.lineage.follow(inf)
            is_written = made.given is not None and isinstance(made.given.atom, Const)
            chain = chain if is_written else made
        if chain.given and isinstance(argument := chain.given.atom, Var):
            (value,) = map(np.asarray, self.recall.values((), [argument]))
            flat_index = int(np.ravel_multi_index(chain.given.index, value.shape))
            return Birth((argument,), False, [], [value], 0, flat_index, {})
        return chain.source.as_birth() if chain.source else None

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

    @functools.cached_property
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

    def is_zero(self, value: Any) -> bool:
        """Subnormals count, where XLA flushes them."""
        dtype: Any = np.dtype(np.float64 if jnp.finfo(self.dtype).bits > 32 else np.float32)
        is_tiny = abs(value) < np.finfo(dtype).tiny
        return bool(
            value == 0 or (is_tiny and platforms.flushes_subnormals(platforms.of_replay(), dtype))
        )
