"""All that is remembered of one run."""

from typing import NamedTuple

from nanguard._errors import CannotReplay
from nanguard._options import Options
from nanguard._runs import series
from nanguard._runs.leaf_sizes import LeafSizes
from nanguard._runs.snapshots import Snapshot, Snapshots
from nanguard._runs.spikes import Baseline

_SCALARS_KEPT = 1000


class Setbacks:
    """Holds a run to `max_skips`. Only progress resets its counts.

    Attributes:
        skips: How many calls have been taken back since the last update.
    """

    def __init__(self, options: Options) -> None:
        self._most, self._lag = options.max_skips, options.lag
        self.skips = self._rollbacks = self._updates_to_check = 0
        self._furthest = -1  # of the states that rollbacks have gone back to
        self._was_update = False

    @property
    def suspects_calls(self) -> bool:
        """Whether it matters if a healthy call has changed the state at all."""
        return self._updates_to_check > 0

    def rollbacks_to(self, update_count: int) -> int:
        """How many have been in vain, if the next goes back to that state."""
        return self._rollbacks if update_count <= self._furthest else 0

    def note_call(self, *, goes_on: bool, is_update: bool) -> None:
        """An evaluation is no progress: it leaves the state as it was, or its result is dropped."""
        if goes_on and self._was_update:
            self.skips, self._updates_to_check = 0, max(self._updates_to_check - 1, 0)
        self._was_update = is_update

    def count_skip(self, what: str) -> None:
        """For one call that is taken back."""
        self._updates_to_check = self._lag + 2
        if self.skips >= self._most:
            self.skips = 0
            raise CannotReplay(f"max_skips={self._most} {what}")
        self.skips += 1

    def count_rollback(self, update_count: int, what: str) -> None:
        """For going back to a snapshot. It is progress if that is later than any before."""
        self._rollbacks = self.rollbacks_to(update_count)
        self._furthest = max(self._furthest, update_count)
        if self._rollbacks >= self._most:
            self._rollbacks = 0
            raise CannotReplay(f"max_skips={self._most} {what}")
        self._rollbacks += 1


class Mark(NamedTuple):
    """Where a run stood before a call that may turn out to have been given a copy."""

    run: "Run"
    update_count: int
    snapshots: list[Snapshot]


class Run:
    """Its `scalars` are always kept, and the `sizes` of its leaves with `history=`.

    Attributes:
        is_shared: Whether it stands for all the calls whose state could not be followed. They may
            be of several models, so none of its snapshots may take the place of a state.
        calls: How many it has had.
        update_count: How many updates the state has been through. A rollback turns it back.
        forerunner: Until its first call is settled, the limits of a run that it may carry on.
        is_heir: Whether it has taken those over.
    """

    forerunner: Baseline | None = None
    is_heir = False

    def __init__(self, options: Options, *, is_shared: bool = False) -> None:
        self.is_shared, self.calls, self.update_count = is_shared, 0, 0
        self.scalars = series.Series(_SCALARS_KEPT)
        self.sizes = LeafSizes(options.history) if options.history else None
        self.baseline, self.snapshots, self.setbacks = Baseline(), Snapshots(), Setbacks(options)

    def mark(self) -> Mark:
        return Mark(self, self.update_count, list(self.snapshots.kept))

    def after(self, earlier: "Run | None") -> "Run":
        """A state of unknown descent may be an `earlier` run's, which the loop has edited."""
        if earlier is not None:
            self.forerunner, self.setbacks.skips = earlier.baseline, earlier.setbacks.skips
        return self

    def keep_limits_through_rollbacks(self) -> None:
        for snapshot in self.snapshots.kept:
            snapshot.baseline = self.baseline.copy()

    def columns(self, options: Options) -> tuple[list[series.Column], list[series.Column]]:
        """Those of the scalars, and those of the sizes."""
        sizes = self.sizes.series.columns(options.as_step) if self.sizes else []
        return self.scalars.columns(options.as_step), sizes
