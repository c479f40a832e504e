"""The course of one run: its scalar results so far, and what follows from them."""

from nanguard._arrays import screening
from nanguard._runners.call import Call
from nanguard._runs.series import Point, Series
from nanguard._runs.snapshots import Snapshot, Snapshots
from nanguard._runs.spikes import Baseline

_LENGTH = 1000


class ScalarHistory:
    """What one thread's calls of a function have shown.

    Attributes:
        update_count: How many updates the state has been through. A rollback turns it back.
        newest: The call that is being handed back, while it is.
        stalls: How many rollbacks in a row have gone back to `stalled_at` or earlier.
    """

    def __init__(self) -> None:
        self.update_count = self.stalls = 0
        self.stalled_at = -1
        self.baseline, self.snapshots = Baseline(), Snapshots()
        self.newest: Call | None = None
        self.series = Series(_LENGTH)

    def add(self, call: Call, *, counts: bool) -> None:
        screen = screening.read(call.screens[0]) if call.scalars.paths else screening.TRIPPED
        values = call.scalars.values(screen.tobytes())
        number = None if isinstance(call.number, Exception) else call.number
        self.series.points.append(
            Point(call.update_count, number, call.scalars.paths, values, counts)
        )

    def note_stop(self, stable: Snapshot | None) -> None:
        """An exception has left. Nobody knows which state the caller will go on from."""
        self.snapshots.forget_after(-1)
        if stable is not None:
            self.baseline.go_back_to(stable.baseline)
