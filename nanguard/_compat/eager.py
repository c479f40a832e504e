"""Watches the operations and jitted calls that JAX runs at top level."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Primitive

from nanguard._compat import private

# Gets the operands, the results, and a function that gives that one call as a jaxpr.
Observer = Callable[[Sequence[Any], Sequence[Any], Callable[[], ClosedJaxpr]], None]


def observed(observer: Observer) -> contextlib.AbstractContextManager[Any]:
    """Values stay real arrays in this block, so the code may read them. Nothing is donated."""
    base: Any = private("core.EvalTrace")

    class Observing(base):
        def process_primitive(self, primitive: Primitive, operands: Any, params: Any, /) -> Any:
            if "donated_invars" in params:
                params = {**params, "donated_invars": (False,) * len(operands)}
            with jax.core.eval_context():
                result = super().process_primitive(primitive, operands, params)
                results = result if primitive.multiple_results else [result]
                observer(operands, results, lambda: _as_jaxpr(primitive, operands, params))
            return result

    return private("core.set_current_trace")(Observing())  # type: ignore[no-any-return]


def _as_jaxpr(primitive: Primitive, operands: Sequence[Any], params: Any) -> ClosedJaxpr:
    closed = jax.make_jaxpr(lambda *xs: primitive.bind(*xs, **params))(*operands)
    here = private("source_info_util.current")()  # the whole stack, with the user's line in it
    eqns = [eqn.replace(source_info=here) for eqn in closed.jaxpr.eqns]
    return ClosedJaxpr(closed.jaxpr.replace(eqns=eqns), closed.consts)
