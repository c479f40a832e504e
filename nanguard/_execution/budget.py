"""The time that one diagnosis may take."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from nanguard._errors import CannotReplay

_NOTICE_AFTER = 5.0  # seconds
_CHECKS_PER_VOTE = 64


class Budget:
    """A deadline, which diagnosis looks at between operations."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._votes = jax.process_count() > 1
        self._checks = 0

    def check(self, ahead: float = 0) -> None:
        """Raise if the time is up, or would be after a compilation of `ahead` seconds.

        Processes vote: one that stopped alone would hang the rest.
        """
        expired = time.monotonic() + ahead > self._deadline
        if self._votes:
            self._checks += 1
            if self._checks % _CHECKS_PER_VOTE:
                return
            expired = bool(multihost_utils.process_allgather(np.array(expired)).any())
        if expired:
            raise CannotReplay(f"diagnosis passed diagnose_timeout={self._seconds:g} seconds")

    @contextlib.contextmanager
    def announced(self, function: str) -> Iterator[None]:
        """Say on stderr what the wait is for, once it grows long."""
        message = (
            f"nanguard: {function} has failed; looking into why for up to "
            f"{self._seconds:g} s. Ctrl-C stops the run, with the report so far.\n"
        )
        timer = threading.Timer(_NOTICE_AFTER, lambda: sys.stderr.write(message))
        timer.daemon = True
        with contextlib.suppress(RuntimeError):  # no thread can start once Python is exiting
            timer.start()
        try:
            yield
        finally:
            timer.cancel()
