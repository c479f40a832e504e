"""For a library's loop that JAX cannot trace: finds the one call in it that made the bad value.

The function runs again for real. Each bad array remembers the calls in which it was born.
"""

import dataclasses
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from nanguard._arrays import naming
from nanguard._arrays.predicates import is_inexact, is_on_device
from nanguard._compat import eager
from nanguard._diagnosis.origin import op_by_op
from nanguard._errors import CannotReplay
from nanguard._events import emitting
from nanguard._execution.budget import Budget
from nanguard._failure import Replay
from nanguard._program.trace import Trace

# A call that made bad results from finite operands, and which of them; or None for a bad value that
# came from somewhere else, such as numpy.
_Source = tuple["_FailedCall", int] | None


@dataclasses.dataclass(eq=False)
class _FailedCall:
    jaxpr: ClosedJaxpr
    operands: Sequence[Any]


def find(replay: Replay, bad_paths: Collection[str], budget: Budget) -> tuple[Replay, set[str]]:
    """The call, and the paths of those of its results that led to a bad result of the function."""
    assert replay.arguments is not None
    ancestry = _Ancestry(budget)
    with emitting.muted(), eager.observed(ancestry.note):
        result = replay.fn(*replay.arguments[0], **replay.arguments[1])
    bad = [x for path, x in naming.named_leaves("return", result) if path in bad_paths]
    for sources in map(ancestry.of, filter(_is_bad, bad)):
        if None not in sources and len(births := {x[0] for x in sources if x}) == 1:
            return _replay_of(births.pop(), replay.fn), {f"return[{x[1]}]" for x in sources if x}
    raise CannotReplay("in a second run no bad result came from one call alone")


def _replay_of(birth: _FailedCall, fn: Callable[..., Any]) -> Replay:
    inputs = [(f"operand[{i}]", x) for i, x in enumerate(birth.operands)]
    results = [f"return[{i}]" for i in range(len(birth.jaxpr.out_avals))]
    trace = Trace(birth.jaxpr, [path for path, _ in inputs], results, compiled=True)
    return Replay(fn=fn, load=lambda: (inputs, None), trace=lambda: trace)


class _Ancestry:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._sources: dict[int, set[_Source]] = {}  # by the `id` of each bad array that is alive

    def of(self, array: Any) -> set[_Source]:
        return self._sources.get(id(array), {None})

    def note(
        self, operands: Sequence[Any], results: Sequence[Any], jaxpr: Callable[[], ClosedJaxpr]
    ) -> None:
        self._budget.check()
        if not (bad := {i: x for i, x in enumerate(results) if is_on_device(x) and _is_bad(x)}):
            return
        inherited = set().union(*map(self.of, filter(_is_bad, operands)))
        birth = _FailedCall(jaxpr(), operands)
        if inherited:  # a result that is bad without the bad operands has a cause of its own too
            mended = [jnp.where(jnp.isfinite(x), x, 1) if _is_bad(x) else x for x in operands]
            again = jaxpr_as_fun(birth.jaxpr)(*mended)
        for i, array in bad.items():
            own: set[_Source] = {None} if inherited and _is_bad(again[i]) else set()
            self._sources[id(array)] = inherited | own or {(birth, i)}
            weakref.finalize(array, self._sources.pop, id(array), None)


def _is_bad(value: Any) -> bool:
    return is_inexact(value) and not op_by_op.is_finite(value)
