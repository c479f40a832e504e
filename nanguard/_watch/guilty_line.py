"""For `NANGUARD_INTERPRET`: runs the failed step once more, and raises from the guilty line."""

import contextlib
import io
import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

import jax

from nanguard._errors import Inputs, NumericalInstabilityException
from nanguard._inline.enclosure import Enclosure

Place = tuple[str, int | None]  # a file and a line


class _Reached(BaseException):
    """Stops the run on the guilty line. The user's `except Exception` must not catch it."""


def point_at(error: NumericalInstabilityException, fn: Callable[..., Any]) -> None:
    """Give `error` a traceback whose last frame is the origin's, with its real local values."""
    origin = error.report.origin
    if origin is None or origin.file is None or error.inputs is None:
        return
    place = origin.file, origin.line
    # A backward fault makes nothing bad on its forward line, so there the first visit must do.
    for on_arrival in (False, True) if origin.phase == "forward" else (True,):
        traceback = _run_until(fn, error.inputs, place, on_arrival)
        if traceback is not None:
            error.__traceback__ = traceback
            return


def _run_until(
    fn: Callable[..., Any], inputs: Inputs, place: Place, on_arrival: bool
) -> TracebackType | None:
    """Stop on reaching `place`, or when JAX's own NaN check fires on that line."""
    strict = contextlib.ExitStack()

    def on_event(frame: FrameType, event: str, arg: Any) -> Any:
        if frame.f_code.co_filename != place[0]:
            return None
        if event in ("line", "return"):
            strict.close()
        if event == "line" and frame.f_lineno == place[1]:
            if on_arrival:
                raise _Reached
            strict.enter_context(jax.debug_nans(True))
            strict.enter_context(jax.debug_infs(True))
        return on_event

    tracer, hook = sys.gettrace(), sys.breakpointhook
    try:  # the user has seen this run's prints and breakpoints already
        sys.breakpointhook = lambda *args, **kwargs: None
        with (
            contextlib.redirect_stdout(io.StringIO()),
            jax.disable_jit(),
            strict,
            Enclosure(stops=False),
        ):
            sys.settrace(on_event)
            fn(*inputs[0], **inputs[1])
    except (_Reached, Exception) as stop:
        return _ending_at(stop.__traceback__, place)
    finally:
        sys.settrace(tracer)
        sys.breakpointhook = hook
    return None


def _ending_at(traceback: TracebackType | None, place: Place) -> TracebackType | None:
    entry = traceback
    while entry is not None:
        if (entry.tb_frame.f_code.co_filename, entry.tb_lineno) == place:
            entry.tb_next = None
            return traceback and traceback.tb_next
        entry = entry.tb_next
    return None
