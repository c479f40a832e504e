"""The way back to a call of a function that is not jitted: trace it again, if that is faithful."""

import copy
from collections.abc import Callable
from typing import Any

import jax

from nanguard._arrays.predicates import overflows_on_its_way_in, read_refs
from nanguard._errors import CannotReplay, Inputs
from nanguard._failure import Replay
from nanguard._program import capture, leaks
from nanguard._program.trace import Trace
from nanguard._runners.precompiled import Precompiled

WATCH_OUTSIDE = "Put watch outside the outermost jit"


def replay_of(fn: Callable[..., Any], arguments: Inputs, inputs_are_exact: bool = True) -> Replay:
    """A plain function has no program until it is traced, which runs its Python once more."""

    outcome: list[Trace | CannotReplay] = []

    def trace() -> Trace:
        if not outcome:
            try:
                outcome.append(_traced(fn, arguments))
            except CannotReplay as error:
                outcome.append(type(error)(str(error)))  # without the frames, and their arrays
        if isinstance(found := outcome[0], CannotReplay):
            raise copy.copy(found)
        return found

    inputs = read_refs(capture.traced_inputs(fn, arguments))
    return Replay(
        fn=fn, load=lambda: (inputs, arguments), trace=trace, inputs_are_exact=inputs_are_exact
    )


def _capture_plain(fn: Callable[..., Any], arguments: Inputs) -> Trace:
    """Raises where tracing the function would give another computation than calling it did."""
    roots = [fn, arguments]
    if leaks.reads_an_iterator(roots):
        raise CannotReplay(
            "the function reads an iterator, so a replay would see the next item. "
            "Pass the batch as an argument"
        )
    for path, leaf in capture.traced_inputs(fn, arguments):
        if overflows_on_its_way_in(leaf):
            raise CannotReplay(
                f"{path} holds numbers that are too large for float32. JAX makes Inf of them, but "
                "numpy does not, and a replay cannot tell which of the two the function uses"
            )
    generators = leaks.random_states(roots)
    trace = capture.capture(fn, arguments)
    if generators != leaks.random_states(roots):
        raise CannotReplay(
            "the function draws random numbers on the host, so a replay would see others. "
            "Pass them as an argument"
        )
    return trace


def _traced(fn: Callable[..., Any], arguments: Inputs) -> Trace:
    trace = (capture.capture if capture.is_compiled(fn) else _capture_plain)(fn, arguments)
    trace.compiled |= isinstance(fn, Precompiled)
    if trace.captured_refs:
        raise CannotReplay("the function has changed a Ref that is not one of its arguments")
    if any(isinstance(const, jax.core.Tracer) for const in trace.jaxpr.consts):
        reason = "the function reads traced values that are not its arguments"
        raise CannotReplay(f"{reason}. {WATCH_OUTSIDE}")
    return trace
