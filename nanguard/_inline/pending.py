"""Failures that no caller has seen yet: read late, or found inside a compiled program."""

import collections
import contextvars
import dataclasses
import math
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax

from nanguard._compat import effects
from nanguard._events import delivery
from nanguard._events.exiting import at_exit
from nanguard._frameworks import keras
from nanguard._inline import sync_points
from nanguard._inline.check import Check
from nanguard._trouble import hides_frames

_MARKER = "nanguard.sync() raises this as"


@dataclasses.dataclass(eq=False)
class Unraised:
    """An exception from a callback, which cannot pass through the compiled program."""

    error: Exception
    check: Check
    stopped_program: bool  # JAX was made to raise its own error, with this one's text

    @property
    def marker(self) -> str:
        """Ties JAX's error to this one."""
        return f"{_MARKER} {type(self.error).__name__} #{id(self):x}"


class _ThisThread(threading.local):
    has_lagged = False


unraised: collections.deque[Unraised] = collections.deque(maxlen=16)
callbacks_exist = False
diagnosing = contextvars.ContextVar("diagnosing", default=False)  # `diagnose` takes none of these
# Work for later, by its owner's `id` and the thread that it is of, if any. The oldest comes first.
_owners: dict[tuple[int, tuple[threading.Thread, ...]], Callable[[], Any]] = {}
_this_thread = _ThisThread()

if hasattr(os, "register_at_fork"):  # the parent reports its own failures
    os.register_at_fork(after_in_child=unraised.clear)
    os.register_at_fork(after_in_child=_owners.clear)


def drain_later(method: Any, *thread: threading.Thread, weakly: bool = False) -> None:
    """Have `sync`, or the end of the process, call `method(*thread)`, which may raise."""
    _sync_in_time()
    key = id(method.__self__), thread
    _this_thread.has_lagged |= threading.current_thread() in thread
    _owners[key] = (
        weakref.WeakMethod(method, lambda _: _owners.pop(key, None)) if weakly else lambda: method
    )


def _sync_in_time() -> None:
    at_exit(_finish)
    sync_points.before_checkpoints(sync)
    sync_points.after_cells(sync)
    keras.after_state_sync(_drain_this_thread)


def _drain_this_thread() -> None:
    drain_earlier(threading.current_thread(), math.inf)


def expect_callbacks() -> None:
    global callbacks_exist
    callbacks_exist = True
    _sync_in_time()


@hides_frames
def sync() -> None:
    """Wait for late and in-program checks, and raise the first failure that they found.

    Call it before saving a checkpoint if you use `lag`, or check inside your own `jax.jit`. Before
    Orbax saves, and at the end of a notebook's cell, that is done for you.
    """
    if diagnosing.get():
        wait_for_programs()
        return
    try:
        wait_for_programs()
        if unraised:
            raise unraised[0].error
        while keys := _keys_for_this_thread():
            if method := _owners.pop(keys[0], lambda: None)():
                method(*keys[0][1])
    finally:
        unraised.clear()  # the rest are in the log
        delivery.flush()


def drain_earlier(thread: threading.Thread, order: float) -> None:
    """Read the calls, of any function, that the thread made before the one with that `order`."""
    for (_, threads), owner in list(_owners.items()):
        if threads == (thread,) and (method := owner()):
            method(thread, order)


def _keys_for_this_thread() -> list[tuple[int, tuple[threading.Thread, ...]]]:
    """A worker that trains takes only its own failures. Any other thread takes everyone's."""
    thread = threading.current_thread()
    takes_all = thread is threading.main_thread() or not _this_thread.has_lagged
    return [key for key in list(_owners) if takes_all or key[1] in ((), (thread,))]


def raise_unnoticed() -> None:
    """Raise a failure that could not stop its own program."""
    for one in list(unraised):
        if not one.stopped_program:
            raise _take(one)


def unwrapped(error: Exception) -> Exception:
    """The check's own exception, if this is JAX's error for a failed check; else the error."""
    for one in list(unraised):
        if one.marker in str(error):
            effects.forget_failed_effects()
            return _take(one)
    return error


def wait_for_programs() -> None:
    try:
        jax.effects_barrier()
    except Exception as error:
        if (own := unwrapped(error)) is not error:
            raise own from None
        if _MARKER not in str(error):
            raise
        effects.forget_failed_effects()  # its exception has been raised already


def _take(taken: Unraised) -> Exception:
    for one in [one for one in unraised if one.check is taken.check]:
        unraised.remove(one)
    return taken.error


def _finish() -> None:
    try:
        wait_for_programs()
        raise_unnoticed()
    finally:
        unraised.clear()  # JAX raised the others in their callers
        sync()
