"""Work that is left for the end of the process, in forked workers too."""

import atexit
import functools
import multiprocessing
import multiprocessing.util
import os
import sys
from collections.abc import Callable

_LAST = -1000  # a `multiprocessing` priority: after its queues have been flushed


def at_exit(finish: Callable[[], None]) -> None:
    """Call `finish` once when this process ends. If it raises, the exit status is 1."""
    _register(finish, os.getpid())


@functools.cache
def _register(finish: Callable[[], None], process: int) -> None:
    if multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
        # A forked worker leaves by `os._exit`, which runs no `atexit` handler.
        multiprocessing.util.Finalize(None, _run, (finish, _ExitStatus), exitpriority=_LAST)
    else:
        atexit.register(_run, finish, lambda: _kept_until_the_end().append(_ExitStatus()))


def _run(finish: Callable[[], None], fail: Callable[[], object]) -> None:
    try:
        finish()
    except Exception as error:
        print(f"nanguard, at exit: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        fail()


def _kept_until_the_end() -> list[object]:
    return vars(sys).setdefault("_nanguard_exit", [])


class _ExitStatus:
    """Ends the process with status 1 when it is dropped.

    An `atexit` handler cannot set the status, and exiting from one would skip everyone else's. So
    there this is kept in `sys`, which the interpreter clears after all handlers have run.
    """

    def __del__(self, leave: Callable[[int], object] = os._exit) -> None:
        leave(1)
