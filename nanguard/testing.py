"""Helpers for testing code that uses nanguard."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from nanguard._errors import NumericalInstabilityException
from nanguard._events import emitting
from nanguard._tools import search
from nanguard._trouble import hides_frames

__all__ = ["assert_stays_finite", "capture_events"]


@hides_frames
def assert_stays_finite(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    within: search.Bounds | None = None,
    fixed: str | Sequence[str] = (),
    max_calls: int = 2000,
    seed: int = 0,
) -> None:
    """Raise `NumericalInstabilityException` for the first witness of `nanguard.find_failures`.

    The exception's `inputs` are the witness's arguments. To pass is no proof.

    Example:
        >>> assert_stays_finite(jax.value_and_grad(loss), (params, batch), fixed="params")
    """
    __tracebackhide__ = True  # for pytest
    for witness in search.Search(fn, args, kwargs, within, fixed, max_calls, seed).witnesses():
        error = NumericalInstabilityException(witness.report, (witness.args, witness.kwargs))
        error.args = (str(witness),)
        raise error


@contextlib.contextmanager
def capture_events() -> Iterator[list[dict[str, Any]]]:
    """Collect the events that nanguard emits inside the block. They are still logged.

    Example:
        >>> with capture_events() as events:
        ...     train_step(state, batch)
        >>> assert not any(event["event"] == "nanguard.failure" for event in events)
    """
    events: list[dict[str, Any]] = []
    listener = events.append
    emitting.listeners.append(listener)
    try:
        yield events
    finally:
        emitting.listeners.remove(listener)
