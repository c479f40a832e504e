"""A function's jaxpr for one signature, with the user's names for its inputs and outputs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun, subjaxprs

from nanguard._compat import jaxprs, jits, platforms
from nanguard._program import build, source_lines
from nanguard._program.interpreter import evaluate
from nanguard._program.ir import Program
from nanguard._program.layers import Layers

CAPTURED_REF = "<captured Ref>"


@dataclasses.dataclass(eq=False)
class Trace:
    """Refs count as values here: an input holds one's contents before the call, an output after.

    Attributes:
        jaxpr: The jaxpr as JAX traced it, Refs and effects included.
        argument_paths: One per input of the jaxpr.
        result_paths: One per output of the jaxpr; None for one that the user never sees.
        compiled: Whether the function runs as one XLA program.
    """

    jaxpr: ClosedJaxpr
    argument_paths: Sequence[str]
    result_paths: Sequence[str | None]
    compiled: bool

    @functools.cached_property
    def captured_refs(self) -> list[Any]:
        return [const for const in self.jaxpr.consts if isinstance(const, jax.Ref)]

    @functools.cached_property
    def input_paths(self) -> list[str]:
        captured = [f"{CAPTURED_REF}[{i}]" for i in range(len(self.captured_refs))]
        return [*self.argument_paths, *captured]

    @functools.cached_property
    def ref_positions(self) -> list[int]:
        """Which inputs are Refs."""
        avals = self.jaxpr.in_avals
        given = [i for i, aval in enumerate(avals) if isinstance(aval, jax.ref.AbstractRef)]
        return given + list(range(len(avals), len(self.input_paths)))

    @functools.cached_property
    def output_paths(self) -> list[str | None]:
        return [*self.result_paths, *(self.input_paths[i] for i in self.ref_positions)]

    @functools.cached_property
    def runs_user_code(self) -> bool:
        def is_users(eqn: JaxprEqn) -> bool:
            files = (code.co_filename for code, _ in jaxprs.call_frames(eqn))
            return not all(map(source_lines.is_installed_file, files))

        return holds(self.jaxpr, is_users)

    @functools.cached_property
    def runs_user_code_or_grad(self) -> bool:
        """A program that takes a gradient is training, whoever wrote it."""
        return self.runs_user_code or holds(
            self.jaxpr, lambda eqn: "transpose" in jaxprs.scopes_and_transforms(eqn)[1]
        )

    def input_values(self, arguments: Sequence[Any]) -> list[Any]:
        """One for each of `input_paths`: a Ref gives what it holds now."""
        return [x[...] if isinstance(x, jax.Ref) else x for x in (*arguments, *self.captured_refs)]

    def visible(self, outputs: Sequence[Any]) -> list[tuple[str, Any]]:
        """The outputs that the user sees, with their paths."""
        return [(path, x) for path, x in zip(self.output_paths, outputs, strict=True) if path]

    def refs(self, arguments: Sequence[Any]) -> list[Any]:
        inputs = [*arguments, *self.captured_refs]
        return [inputs[i] for i in self.ref_positions]

    @functools.cached_property
    def pure_jaxpr(self) -> ClosedJaxpr:
        """The jaxpr without Refs, from `input_paths` to `output_paths`."""
        if not (self.ref_positions or holds(self.jaxpr, _makes_ref)):
            return self.jaxpr

        def with_fresh_refs(*values: Any) -> list[Any]:
            inputs = [
                jax.new_ref(x) if i in self.ref_positions else x for i, x in enumerate(values)
            ]
            count = len(self.argument_paths)
            captured = iter(inputs[count:])
            consts = [next(captured) if isinstance(c, jax.Ref) else c for c in self.jaxpr.consts]
            results = jax.core.eval_jaxpr(self.jaxpr.jaxpr, consts, *inputs[:count])
            return [*results, *(inputs[i][...] for i in self.ref_positions)]

        avals = [*self.jaxpr.in_avals, *map(jax.typeof, self.captured_refs)]
        avals = [getattr(aval, "inner_aval", aval) for aval in avals]
        return jaxprs.without_refs(jax.make_jaxpr(with_fresh_refs)(*avals))

    @functools.cached_property
    def for_replay(self) -> Program:
        return build.for_replay(self.pure_jaxpr, compiled=self.compiled)

    @functools.cached_property
    def layers(self) -> Layers:
        return Layers(self.for_replay, self.input_paths)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """The outputs, with no effects and no donation."""
        return self._compiled(inputs) if self.compiled else evaluate(self.for_replay, inputs)

    @functools.cached_property
    def _compiled(self) -> Callable[[Sequence[Any]], list[Any]]:
        """The jaxpr itself keeps its shardings and its remat."""
        if self.jaxpr.effects or platforms.of_step() != platforms.of_replay():
            return jits.plain_jit(functools.partial(evaluate, self.for_replay))  # type: ignore[no-any-return]
        run = jaxpr_as_fun(self.pure_jaxpr)
        return jits.plain_jit(lambda inputs: run(*inputs))  # type: ignore[no-any-return]


def holds(closed: ClosedJaxpr, test: Callable[[JaxprEqn], bool]) -> bool:
    """Whether any equation, however deep, passes the test."""
    unvisited, seen = [closed.jaxpr], set()
    while unvisited:
        jaxpr = unvisited.pop()
        if id(jaxpr) not in seen:
            seen.add(id(jaxpr))
            if any(map(test, jaxpr.eqns)):
                return True
            unvisited.extend(subjaxprs(jaxpr))
    return False


def _makes_ref(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in ("new_ref", "empty_ref", "run_state")
