"""The same step in other floats: above all in wider ones, to hold its results against."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from nanguard._arrays import naming
from nanguard._compat import jits
from nanguard._errors import CannotReplay, Inputs
from nanguard._execution import retype
from nanguard._program import capture
from nanguard._program.trace import Trace
from nanguard._trouble import Contained


def allowing(width: retype.Width) -> contextlib.AbstractContextManager[Any]:
    return jax.enable_x64(True) if width.bits > 32 else contextlib.nullcontext()


def traced_wider(
    fn: Callable[..., Any], arguments: Inputs, trace: Trace, width: retype.Width
) -> Trace:
    """The call's program, traced again on wider arguments so that its constants are wide too.

    Run it `Widened`, since the code may also name narrow dtypes. A wider trace that fails, or that
    would draw other random numbers, gives way to a narrower one, and at last to the call's own.
    """
    for attempt in (width, retype.FLOAT32)[: 1 + (width.bits > 32)]:
        # Code that names a narrow dtype would still have its constants rounded to that.
        with allowing(attempt), contextlib.suppress(CannotReplay), contextlib.ExitStack() as stack:
            with Contained("leaves narrow constants rounded in its reference"):
                if width.bits == 32:
                    stack.enter_context(jits.without_folded_casts())
            again = traced_in(fn, arguments, attempt.of_dtype)
            if list(_signature(again)) == list(_signature(trace)):
                return again
    return trace


def traced_in(fn: Callable[..., Any], arguments: Inputs, retyped: Callable[[Any], Any]) -> Trace:
    """The call's program for arguments of other dtypes."""
    inputs = [x for x in capture.traced_inputs(fn, arguments) if hasattr(x[1], "dtype")]
    others = {p: _stand_in(x, new) for p, x in inputs if (new := retyped(x.dtype)) != x.dtype}
    return capture.capture(fn, naming.with_argument_leaves(fn, *arguments, others))


def _stand_in(x: Any, dtype: Any) -> Any:
    """Tracing reads no values, so this takes no memory, unless a sharding is part of the type."""
    if isinstance(x, jax.Ref):
        return jax.new_ref(x[...].astype(dtype))
    is_plain = not isinstance(x, jax.Array) or not jax.typeof(x).sharding.mesh.explicit_axes
    return np.broadcast_to(np.zeros((), dtype), x.shape) if is_plain else x.astype(dtype)


def _signature(trace: Trace) -> Iterator[Sequence[Any]]:
    yield trace.input_paths
    yield trace.output_paths
    yield [np.shape(x.aval) for x in trace.for_replay.outputs]
    for op in trace.for_replay.walk():
        if op.name == "random_bits":
            yield op.params["bit_width"], op.params["shape"]
