"""The same step in wider floats, to hold its results against."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from nanguard._arrays import naming
from nanguard._errors import CannotReplay, Inputs
from nanguard._execution import retype
from nanguard._program import capture
from nanguard._program.trace import Trace


def allowing(width: retype.Width) -> contextlib.AbstractContextManager[Any]:
    return jax.enable_x64(True) if width.bits > 32 else contextlib.nullcontext()


def traced_wider(
    fn: Callable[..., Any], arguments: Inputs, trace: Trace, width: retype.Width
) -> Trace:
    """The call's program, traced again on wider arguments so that its constants are wide too.

    Run it `Widened`, since the code may also name narrow dtypes. A wider trace that fails, or that
    would draw other random numbers, gives way to a narrower one, and at last to the call's own.
    """
    inputs = capture.traced_inputs(fn, arguments)
    for attempt in (width, retype.FLOAT32)[: 1 + (width.bits > 32)]:
        with allowing(attempt), contextlib.suppress(CannotReplay):
            wide = {path: attempt.cast(x) for path, x in inputs if attempt.changes(x)}
            again = capture.capture(fn, naming.with_argument_leaves(fn, *arguments, wide))
            if list(_signature(again)) == list(_signature(trace)):
                return again
    return trace


def _signature(trace: Trace) -> Iterator[Sequence[Any]]:
    yield trace.input_paths
    yield trace.output_paths
    yield [np.shape(x.aval) for x in trace.for_replay.outputs]
    for op in trace.for_replay.walk():
        if op.name == "random_bits":
            yield op.params["bit_width"], op.params["shape"]
