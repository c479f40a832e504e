"""How a check finds the watched function around it, when that one is not compiled as a whole."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from nanguard._inline.check import Check, Lanes, Received

_open: dict[int, list[Enclosure]] = {}  # by thread, innermost last


class Staged(NamedTuple):
    """A check that was taken out of the program that is being traced."""

    check: Check
    lanes: Lanes
    operands: Sequence[Any]


class Enclosure:
    """A `with` block around one call of a watched function. It collects the checks inside.

    Attributes:
        stops: Whether a check that fails should end the call at once.
        trace: The trace that the call runs under, or None at top level.
        emitted: Under a trace, every check that the function has made.
        staged: Those of them that reached `trace` itself, and not an inner `jit` or `scan`.
        failed: At top level, the first check that failed.
        stop: The exception with which that check ended the call.
    """

    failed: Received | None = None
    stop: Exception | None = None

    def __init__(self, *, stops: bool, trace: object = None) -> None:
        self.stops, self.trace = stops, trace
        self.emitted: list[Check] = []
        self.staged: list[Staged] = []

    def __enter__(self) -> Self:
        _open.setdefault(threading.get_ident(), []).append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _open[thread := threading.get_ident()].pop()
        if not _open[thread]:
            del _open[thread]


def innermost(traced_on: int | None = None) -> Enclosure | None:
    """The enclosure that is open on this thread.

    A callback may run on another thread. It then belongs to the thread that its check was
    `traced_on`, if no other thread is inside a watched function.
    """
    stacks = dict(_open)
    stack = stacks.get(threading.get_ident()) or (len(stacks) == 1 and stacks.get(traced_on or 0))
    return stack[-1] if stack else None
