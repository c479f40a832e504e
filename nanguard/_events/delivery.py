"""Hands events to sinks, each on its own thread, so that none can stall or stop a run."""

import contextlib
import copy
import functools
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from nanguard._errors import UsageError
from nanguard._events.exiting import at_exit
from nanguard._trouble import Contained, own_logger

Event = dict[str, Any]
Sink = Callable[[Event], object]
_Item = Event | threading.Event | Callable[[], object] | None

_QUEUE_LENGTH = 1024
_FLUSH_TIMEOUT = 2.0  # seconds, for all sinks together

_workers: list["_Worker"] = []


def add_sink(sink: Sink) -> None:
    """Send every later event to `sink`: a callable that takes a dict, with an optional `flush()`.

    It is called on a thread of its own. Adding a sink twice changes nothing.
    """
    if not callable(sink):
        raise UsageError(
            f"A sink must be callable with an event, and {type(sink).__name__} is not."
        )
    if not any(worker.sink == sink for worker in _workers):
        _workers.append(_Worker(sink))


def remove_sink(sink: Sink) -> None:
    """Flush `sink`, and send it nothing more."""
    for worker in [worker for worker in _workers if worker.sink == sink]:
        _workers.remove(worker)
        worker.request_flush().wait(_FLUSH_TIMEOUT)
        worker.put(None)


def send(event: Event) -> None:
    for worker in list(_workers):
        worker.put(copy.deepcopy(event))


def send_sizes(function: str, step: int, paths: Sequence[str], sizes: Any) -> None:
    """Each leaf's absmax and RMS, for sinks with a `_chart`. They never crowd out an event."""
    for worker in list(_workers):
        if (chart := getattr(worker.sink, "_chart", None)) and worker.has_room:
            worker.put(functools.partial(chart, function, step, paths, sizes))


def flush() -> None:
    """Wait, but not for long, until the sinks have written what they were sent."""
    deadline = time.monotonic() + _FLUSH_TIMEOUT
    for flushed in [worker.request_flush() for worker in _workers if worker.process == os.getpid()]:
        flushed.wait(max(0.0, deadline - time.monotonic()))


class _Worker:
    """One sink's queue and thread. In the queue, a `threading.Event` asks for a flush."""

    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self._complained = False
        self._start()

    def _start(self) -> None:
        self.process = os.getpid()
        self._queue: queue.Queue[_Item] = queue.Queue(_QUEUE_LENGTH)
        threading.Thread(target=self._serve, name="nanguard sink", daemon=True).start()
        at_exit(flush)

    @property
    def has_room(self) -> bool:
        return self._queue.qsize() < _QUEUE_LENGTH // 2

    def put(self, item: _Item) -> None:
        if self.process != os.getpid():  # a fork copies no threads
            self._start()
        if self._queue.full():  # the newest matter most: a failure comes last
            self._complain("is too slow, so its oldest events are dropped")
            with contextlib.suppress(queue.Empty):
                self._queue.get_nowait()
        with contextlib.suppress(queue.Full):
            self._queue.put_nowait(item)

    def request_flush(self) -> threading.Event:
        self.put(flushed := threading.Event())
        return flushed

    def _serve(self) -> None:
        while (item := self._queue.get()) is not None:
            with Contained() as delivery:
                if isinstance(item, threading.Event):
                    getattr(self.sink, "flush", lambda: None)()
                elif callable(item):
                    item()
                else:
                    self.sink(item)
            if delivery.reason:
                self._complain(f"raised {delivery.reason}")
            if isinstance(item, threading.Event):
                item.set()

    def _complain(self, problem: str) -> None:
        if not self._complained:
            self._complained = True
            own_logger().warning(
                "nanguard's sink %r %s. This is said only once.", self.sink, problem
            )
