"""Helpers for testing code that uses nanguard."""

import contextlib
from collections.abc import Iterator
from typing import Any

from nanguard._events import emitting

__all__ = ["capture_events"]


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
