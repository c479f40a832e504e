"""Keeps Python's signal handlers from running while nanguard holds the only live state.

The bare step returns at once, so a signal finds the loop waiting for the loss, with the new state
in hand. A watched step does that waiting itself, and the loop's own state has been donated. So for
the length of such a call a `Hold` stands in for each handler. The handler then runs as soon as the
loop has a state again: the call's result, or its inputs, which a diagnosis gets back.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps each result in an enum, slowly
import _thread
import ctypes
import functools
import inspect
import itertools
import signal
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax

_DELAY = 0.01  # seconds: enough for `state = step(state)` to assign
_PATIENCE = 1.0  # seconds for which a signal waits for the step, so that its result is checked
_NUMBERS = [int(number) for number in signal.valid_signals()]

_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))

# Signal numbers, each under a token. Of two threads that pop one, only one gets it.
postponed: dict[object, int] = {}
_last_seen: tuple[list[Any], list[tuple[int, Any]]] = [], []
_holds: list[Hold] = []  # the main thread's, innermost last


class StillRunning(BaseException):
    """Ends the wait for a long step, for the sake of a signal. Its result has to go unchecked."""


class Hold:
    """Stands in for the handlers until `release`. Off the main thread it does nothing.

    Attributes:
        is_safe: Whether a handler may run now. It may first make that so.
        is_done: While the guard waits for a step that it could read later: whether that has ended.
        make_whole: Gives the loop its state back, and says whether it could.
    """

    is_done: Callable[[], bool] | None = None
    make_whole: Callable[[], bool] = bool

    def __init__(self, is_safe: Callable[[], bool] = bool) -> None:
        self.is_safe = is_safe
        self._handlers: dict[int, Any] = {}
        self._waiting: dict[int, None] = {}
        if threading.current_thread() is not threading.main_thread():
            return
        _holds.append(self)
        try:
            for number, handler in _python_handlers():
                # C code, such as JAX's own notice of a preemption, may have taken the signal over.
                if _c_handler(number) == _pythons_c_handler():
                    self._handlers[number] = handler
                    _signal.signal(number, self._on_signal)
        except BaseException:
            self.release()
            raise

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        is_insistent = number == signal.SIGINT and number in self._waiting
        self._waiting[number] = None
        if not self.deliver(frame, regardless=is_insistent) and (is_done := self.is_done):
            deadline, self.is_done = time.monotonic() + _PATIENCE, None
            while not is_done():
                if time.monotonic() > deadline:
                    raise StillRunning
                time.sleep(0.001)

    def deliver(self, frame: FrameType | None, *, regardless: bool = False) -> bool:
        is_safe, self.is_safe = self.is_safe, bool  # another signal may come meanwhile
        with jax.core.eval_context():  # it may have come in the middle of a trace
            try:
                if not (regardless or is_safe()):
                    return False
            finally:
                self.is_safe = is_safe
            while self._waiting:
                del self._waiting[number := next(iter(self._waiting))]
                self._handlers[number](number, frame)
        return True

    def release(self, *, after_return: bool = False) -> None:
        """Put the handlers back, and run those whose signal has come: now, or a moment later."""
        self.is_safe, self.is_done, self.make_whole = bool, None, bool
        if self not in _holds:
            return
        _holds.remove(self)
        try:
            for number, handler in self._handlers.items():
                if _signal.getsignal(number) == self._on_signal:  # else the user has set another
                    _signal.signal(number, handler)
        finally:
            if self._waiting:
                postponed.update(own := {object(): number for number in self._waiting})
                _send_soon(list(own)) if after_return else send_now()


def _python_handlers() -> list[tuple[int, Any]]:
    """Without asyncio's, which acts on a signal between its tasks, whatever its handler does."""
    global _last_seen
    if (handlers := list(map(_signal.getsignal, _NUMBERS))) != _last_seen[0]:
        own = (pair for pair in zip(_NUMBERS, handlers, strict=True) if callable(pair[1]))
        found = [x for x in own if getattr(x[1], "__module__", None) != "asyncio.unix_events"]
        _last_seen = handlers, found
    return _last_seen[1]


@functools.cache
def _pythons_c_handler() -> int | None:
    """Python has no name for it, so it is set for a moment on a signal that nobody uses."""
    spare = getattr(signal, "SIGURG", signal.SIGABRT)
    before = signal.signal(spare, lambda *_: None)
    found: int | None = _c_handler(spare)
    signal.signal(spare, before or signal.SIG_DFL)
    return found


def let_through() -> None:
    """Call before slow work on a failure. From here on a signal gets the loop its state back."""
    if _holds and threading.current_thread() is threading.main_thread():
        hold = _holds[-1]
        hold.is_safe = hold.make_whole
        if hold._waiting:
            hold.deliver(inspect.currentframe())


def send_now() -> None:
    """Call before the next step can donate anything."""
    if threading.current_thread() is threading.main_thread():
        _send(list(postponed), signal.raise_signal)


def _send_soon(tokens: list[object]) -> None:
    main, has_started = threading.get_ident(), threading.Event()
    kill = getattr(signal, "pthread_kill", None)

    def send() -> None:
        has_started.wait()  # on a busy machine, to start a thread may take longer than the delay
        time.sleep(_DELAY)
        _send(tokens, functools.partial(kill, main) if kill else _thread.interrupt_main)

    threading.Thread(target=send, name="nanguard signal").start()
    has_started.set()


def _send(tokens: list[object], send: Callable[[Any], object]) -> None:
    for token in tokens:
        if (number := postponed.pop(token, None)) is not None:
            send(number)


def is_interrupt(error: BaseException) -> bool:
    """Whether a signal's handler raised it. It is then the user's, wherever it comes out."""
    handlers = [*map(_signal.getsignal, _NUMBERS)]
    codes = {_code_of(handler) for handler in handlers if callable(handler)} | {
        Hold.deliver.__code__
    }
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, KeyboardInterrupt) or any(
        frame.f_code in codes or _was_given_its_caller(frame) for frame in frames
    )


def _code_of(handler: Any) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler if hasattr(handler, "__code__") else handler.__call__, "__code__", None)


def _was_given_its_caller(frame: FrameType) -> bool:
    """As a handler is, with the signal's number. It may have taken itself off by now."""
    names = inspect.getargvalues(frame)
    rest = names.locals.get(names.varargs or "")
    values = [*map(names.locals.get, names.args), *(rest if type(rest) is tuple else ())]
    pairs = itertools.pairwise(values)
    return any(
        type(number) is int and caller is frame.f_back
        for number, caller in pairs
        if caller is not None
    )
