"""Failures that no caller has seen yet: read late, or found inside a compiled program."""

import atexit
import collections
import dataclasses
import functools
import os
import sys
from collections.abc import Callable
from typing import Any, Protocol

import jax

from nanguard import _compat
from nanguard._events import emitting


@dataclasses.dataclass(eq=False)
class Failure:
    error: Exception
    source: Any
    stopped_program: bool  # JAX was made to raise its own error with this one's text


class Drainable(Protocol):
    def drain(self) -> None: ...


_MARKER = "nanguard.sync() raises this as"

failures: collections.deque[Failure] = collections.deque(maxlen=16)
_unfinished: dict[Drainable, None] = {}  # an ordered set


def drain_later(source: Drainable) -> None:
    """Have `sync`, or the end of the process, call `source.drain()`."""
    watch_exit()
    _unfinished[source] = None


def sync() -> None:
    """Wait for late and in-program checks, and raise the first failure that they found.

    Call it before saving a checkpoint if you use `lag`, or check inside your own `jax.jit`.
    """
    try:
        _wait_for_programs()
        if failures:
            raise _take(failures[0])
        while _unfinished:
            source = next(iter(_unfinished))
            del _unfinished[source]
            source.drain()
    finally:
        emitting.flush()


def raise_unnoticed() -> None:
    """Raise a failure that could not stop its own program."""
    for failure in list(failures):
        if not failure.stopped_program:
            raise _take(failure)


def raise_if_ours(error: Exception) -> None:
    """Turn JAX's error for a failed in-program check back into the check's own exception."""
    for failure in list(failures):
        if marker(failure) in str(error):
            _compat.forget_failed_effects()
            raise _take(failure) from None


def _wait_for_programs() -> None:
    try:
        jax.effects_barrier()
    except Exception as error:
        raise_if_ours(error)
        if _MARKER not in str(error):
            raise
        _compat.forget_failed_effects()  # its exception has been raised already


def marker(failure: Failure) -> str:
    """Ties JAX's error to a failure: only text crosses the compiled program."""
    return f"{_MARKER} {type(failure.error).__name__} #{id(failure):x}"


def _take(failure: Failure) -> Exception:
    failures.clear()  # the rest follow from it, and are in the log
    return failure.error


@functools.cache
def watch_exit() -> None:
    atexit.register(_at_exit)


def _at_exit() -> None:
    def finish_programs() -> None:
        _wait_for_programs()
        raise_unnoticed()
        failures.clear()  # JAX raised the others in their callers

    for finish in (finish_programs, sync):
        _fail_process_if_raises(finish)


def _fail_process_if_raises(finish: Callable[[], None]) -> None:
    try:
        finish()
    except Exception as error:
        sys.stderr.write(f"nanguard, at exit: {type(error).__name__}: {error}\n")
        sys.stderr.flush()
        sys.__dict__.setdefault("_nanguard_exit", _ExitStatus())


class _ExitStatus:
    """An exit handler cannot set the status, and exiting from one would skip everyone else's.

    So this waits until the interpreter clears `sys`, after all handlers have run.
    """

    def __del__(self, leave: Callable[[int], Any] = os._exit) -> None:
        leave(1)
