"""Notices when waiting for each step costs a run much of its time."""

import threading
import time

from nanguard._options import Options

_SHORTEST_WAIT = 1e-3  # seconds. Under that the host is the limit, and `lag` helps little
_LEAST_LOSS = 0.25  # seconds
_LEAST_CALLS = 10
_SHARE = 0.1


class _ThreadClock(threading.local):
    busy_since = 0.0  # the end of this thread's last wait, for any watched function


_clock = _ThreadClock()


class Waiting:
    """Without the wait, the host's work between steps would overlap the device's.

    So each step loses the shorter of the two.
    """

    def __init__(self) -> None:
        self._since: float | None = None
        self._lost, self._calls = 0.0, 0

    def add(self, start: float) -> float | None:
        """A wait has ended. Gives the share of the run's time that is lost, once that is large."""
        now = time.perf_counter()
        wait, work, _clock.busy_since = now - start, start - _clock.busy_since, now
        if self._since is None:  # the first call has compiled
            self._since = now
        elif wait > _SHORTEST_WAIT:
            self._lost += min(wait, work)
            self._calls += 1
            if self._lost > _LEAST_LOSS and self._calls >= _LEAST_CALLS:
                share = self._lost / (now - self._since)
                self._since, self._lost, self._calls = now, 0.0, 0
                return share if share > _SHARE else None
        return None


def advice(share: float, options: Options) -> str:
    return (
        f"Waiting for each step of {options.name} may be costing {share:.0%} of this run's time. "
        f"With {options.how_to_set('lag', 1)} the host works on while the device does."
    )
