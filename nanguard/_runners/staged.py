"""For `at=` on a function that the screen cannot be compiled into.

Boundaries lie inside the program, so there has to be one. The function's Python runs once, under a
trace; the jaxpr is then probed, and run for the results.
"""

import gc
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr

from nanguard._arrays import naming
from nanguard._arrays.predicates import is_inexact
from nanguard._compat import jaxprs, jits
from nanguard._errors import Inputs, UsageError
from nanguard._frameworks import nnx
from nanguard._options import Options
from nanguard._program import boundaries, capture, ir, leaks, probes
from nanguard._program.trace import Trace
from nanguard._trouble import brief


class Probed(NamedTuple):
    """A call's result, and the position among `boundaries` of the first that failed."""

    result: Any
    first: Any = probes.NONE_FAILED
    boundaries: tuple[str, ...] = ()


def run(fn: Callable[..., Any], arguments: Inputs, options: Options, holds_checks: bool) -> Probed:
    """`holds_checks` says that there are checks which only the jaxpr can show."""
    if not (options.at or holds_checks):
        return Probed(fn(*arguments[0], **arguments[1]))
    inputs = capture.traced_inputs(fn, arguments)
    floats = {path: x for path, x in inputs if is_inexact(x) and not isinstance(x, jax.Ref)}
    if holds_checks or set(options.at) != {"inputs"}:
        jaxpr, finish = _stage(fn, arguments, options)
    else:
        jaxpr, finish = jax.make_jaxpr(list)(), lambda _: fn(*arguments[0], **arguments[1])
    first, names = _probe(jaxpr, floats, options, capture.is_compiled(fn))
    if jaxpr.effects:
        jaxpr = jaxprs.without_equations(jaxpr, ir.is_fatal_check)
    return Probed(finish(jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts)), first, names)


def _stage(
    fn: Callable[..., Any], arguments: Inputs, options: Options
) -> tuple[ClosedJaxpr, Callable[[list[Any]], Any]]:
    """The call as a jaxpr, and a function from that one's outputs to the call's result.

    The function gets the user's own objects, so it changes them as it would if it were not traced.
    Wherever it stores a tracer, the value is put afterwards.
    """
    watched = leaks.Leaks([fn, arguments])
    places: list[tuple[leaks.Holder, Any]] = []
    kept: list[Any] = []
    traces: weakref.WeakSet[object] = weakref.WeakSet()  # a tracer keeps its trace alive

    def call() -> list[Any]:
        traces.add(jits.current_trace())
        args, kwargs = own = nnx.with_own_variables(arguments)  # they belong to a single trace
        variables = nnx.variables(own)
        result = fn(*args, **kwargs)
        found = watched.find(result)
        places.extend((holder, key) for holder, key, _ in found)
        changes = [value for *_, value in found], [x.get_value() for x in variables]
        kept.extend(naming.flatten((result, *changes)))
        return [leaf for leaf in kept[0] if isinstance(leaf, jax.core.Tracer)]

    def finish(outputs: list[Any]) -> Any:
        values = iter(outputs)
        leaves = [next(values) if isinstance(x, jax.core.Tracer) else x for x in kept[0]]
        result, stored, contents = kept[1].unflatten(leaves)
        for (holder, key), value in zip(places, stored, strict=True):
            leaks.store(holder, key, value)
        kept.clear()
        if traces:
            gc.collect()
        if traces:
            raise _cannot_trace(options, "it stores arrays where nanguard cannot reach them")
        for variable, value in zip(nnx.variables(arguments), contents, strict=True):
            variable.set_value(value)
        return result

    try:
        with jax.disable_jit(False):
            return jits.traced_jaxpr(jits.plain_jit(call).trace()), finish
    except BaseException as error:
        watched.take_out()
        if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
            raise _cannot_trace(options, f"JAX cannot ({brief(error)})") from error
        raise


def _cannot_trace(options: Options, reason: str) -> UsageError:
    advice = 'Watch the jitted function around it or inside it, or use at="inputs"'
    return UsageError(f"at= needs to trace {options.name}, but {reason}. {advice}.")


def _probe(
    closed: ClosedJaxpr, floats: dict[str, Any], options: Options, is_compiled: bool
) -> tuple[Any, tuple[str, ...]]:
    """Check the boundaries on a copy of the program, so that derivatives are left as they are."""

    def of_inputs(*values: Any) -> list[Any]:  # in `closed` they are constants, and have no names
        inputs = dict(zip(map(id, floats.values()), values, strict=True))
        return jax.core.eval_jaxpr(closed.jaxpr, [inputs.get(id(x), x) for x in closed.consts])

    with jax.disable_jit(False):
        jaxpr = jits.traced_jaxpr(jits.plain_jit(of_inputs).trace(*floats.values()))
    trace = Trace(jaxpr, list(floats), [None] * len(jaxpr.out_avals), is_compiled)
    found = boundaries.find(
        trace.for_replay, options.at, trace.input_paths, options.selection, options.on_no_match
    )
    values = jax.lax.stop_gradient(trace.input_values(list(floats.values())))
    first = probes.run(trace.for_replay, found, values, trace.input_paths, options.selection)[1]
    return first, tuple(boundary.name for boundary in found)
