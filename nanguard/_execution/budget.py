"""The time that one diagnosis may take."""

import time

import jax
import numpy as np
from jax.experimental import multihost_utils

from nanguard._errors import CannotReplay

_CHECKS_PER_VOTE = 64


class Budget:
    """A deadline, which diagnosis looks at between operations.

    Attributes:
        shortfall: Set once some work has been refused, since whoever asked may go on without it.
    """

    def __init__(self, seconds: float) -> None:
        self.shortfall: str | None = None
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
            self.shortfall = f"diagnosis needs more than diagnose_timeout={self._seconds:g} seconds"
            self.shortfall += " (NANGUARD_DIAGNOSE_TIMEOUT)"
            raise CannotReplay(self.shortfall)
