"""The chains of calls that one function is serving, and which of them a new call goes on from."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.experimental import multihost_utils

from nanguard._runs.layout import Layout
from nanguard._runs.lineage import Likeness, Lineage, Sampling
from nanguard._runs.run import Mark
from nanguard._runs.samples import Sample

_MOST_LINEAGES = 64  # that are established, and as many that are not
_PATIENCE = 64  # calls. If no result comes back in so many, the function has no state to follow
_IDLE = 8  # calls, beyond a lineage's usual pause, after which its snapshots are dropped
_HABIT = 16  # calls. A loop that edits a scalar so often has not just loaded another state
_CALLS_SAMPLED = 1024  # after a state that only its values could have told


class Arrival(NamedTuple):
    """What a call's state turned out to be.

    Attributes:
        is_known: False if the lineage begins with this call.
        is_retry: It is the state that the last call was given, whose result has been dropped.
        is_whole: False if the caller has replaced leaves of which nothing is known.
        sample: Of the state, if one is at hand.
        is_identical: It is the last result itself.
        has_other_scalars: Whether the caller has changed any, such as the step.
    """

    lineage: Lineage
    is_known: bool = True
    is_retry: bool = False
    is_whole: bool = True
    sample: Sample | None = None
    is_identical: bool = False
    has_other_scalars: bool = False


class Tracker:
    """Call `find` before each call, and `note_result` after it.

    Args:
        always_samples: Whether to keep a sample of every result. Otherwise that starts when a
            state has first been lost sight of, which costs that run its past.
        needs_runs: Whether to do so even if no result has yet come back as an argument.
        is_strict: Whether a state of which only a part came back must be compared by value.
    """

    def __init__(self, *, always_samples: bool, needs_runs: bool, is_strict: bool) -> None:
        self._always_samples, self._needs_runs = always_samples, needs_runs
        self._is_strict = is_strict
        self._lineages: list[Lineage] = []  # the latest first. Replaced whole, for threads' sake
        self._lock = threading.Lock()
        self._calls = self._strangers = self._sample_until = 0
        self._has_followed = False

    @property
    def follows_state(self) -> bool:
        """Whether results come back as arguments. Gradients have a state's shape, and do not."""
        return self._has_followed and self._strangers < _PATIENCE

    def find(self, leaves: Sequence[Any]) -> Arrival:
        self._calls += 1
        for lineage in (lineages := self._lineages):
            if lineage.holds(lineage.returned, leaves):
                self._strangers, self._has_followed = 0, True
                if lineage.parting and (origin := _undone_origin(lineage)):
                    return Arrival(origin, is_retry=True)
                return Arrival(lineage, True, False, True, lineage.after, True)
        for lineage in lineages:
            if lineage.is_established and lineage.holds(lineage.given, leaves):
                return self._known(Arrival(lineage, is_retry=True, sample=lineage.before))
        if lineages and (self._needs_runs or self._always_samples or self.follows_state):
            self._sample_until = self._calls + _CALLS_SAMPLED
        arrival = self._by_value(lineages, leaves) if lineages else Arrival(Lineage(), False)
        if arrival.is_known:
            return self._known(arrival)
        self._strangers += 1
        return arrival

    def _known(self, arrival: Arrival) -> Arrival:
        self._strangers, self._has_followed = 0, True
        if arrival.lineage.undone:  # `note_result` may not follow
            arrival.lineage.last_call = self._calls
        return arrival

    def _by_value(self, lineages: Sequence[Lineage], leaves: Sequence[Any]) -> Arrival:
        samples: dict[Layout, Sample | None] = {}
        found = [pair for lineage in lineages if (pair := self._compared(lineage, leaves, samples))]
        if not found:
            return Arrival(Lineage(), is_known=False)
        likeness, nearest = min(found, key=lambda pair: (not pair[0].descends, pair[0].distance))
        is_agreed = not samples or _all_agree(nearest.lineage.last_call * likeness.descends, leaves)
        if likeness.descends and is_agreed:
            return nearest
        lineage = Lineage()
        if likeness.gaps is not None:  # the loop may move its state as far again
            lineage.usual_gaps = likeness.gaps
        return Arrival(lineage, is_known=False, sample=nearest.sample)

    def _compared(
        self, lineage: Lineage, leaves: Sequence[Any], samples: dict[Layout, Sample | None]
    ) -> tuple[Likeness, Arrival] | None:
        """How like its last result the leaves are. `samples` keeps those taken of them."""
        if (layout := lineage.layout) is None or (state := layout.state_among(leaves)) is None:
            return None
        replaced, carried = lineage.replaced_in(state)
        is_edited = not replaced.isdisjoint(layout.arrays)
        if by_value := (self._is_strict and is_edited) or not carried & layout.arrays:
            lineage.after = lineage.after and lineage.after.taken()
            by_value = lineage.after is not None
        if by_value and layout not in samples:
            samples[layout] = layout.sample(state)
        if not by_value or (sample := samples[layout]) is None or lineage.after is None:
            arrival = _arrival(lineage, None, not is_edited, bool(replaced - layout.arrays))
            return (Likeness(len(replaced), True), arrival) if carried & layout.arrays else None
        is_current = lineage.is_established and self._idle(lineage) <= _IDLE
        if is_current and sample.equals(lineage.before) and not sample.equals(lineage.after):
            return Likeness(0.0, True), Arrival(lineage, is_retry=True, sample=sample)
        likeness = lineage.compare(sample, shares_leaves=bool(carried))
        # Sampled leaves stand for the rest. Any other may be a new head, the first time.
        unseen = replaced & layout.arrays if replaced.isdisjoint(layout.sampled) else likeness.far
        is_whole, lineage.edited = unseen <= lineage.edited, lineage.edited | unseen
        # A loop that edits its state now and then might as well be loading a similar model.
        is_whole &= lineage.was_edited or not likeness.is_by_habit
        return likeness, _arrival(
            lineage, sample, is_whole, sample.scalars() != lineage.after.scalars()
        )

    def _idle(self, lineage: Lineage) -> int:
        """For how many calls it is overdue."""
        return self._calls - lineage.last_call - 2 * lineage.longest_pause

    def note_result(
        self,
        arrival: Arrival,
        mark: Mark | None,
        layout: Layout,
        leaves: Sequence[Any],
        returned: Sequence[Any],
    ) -> None:
        """`returned` is the new state, as the `layout` lists it."""
        lineage, sample, sampling = arrival.lineage, arrival.sample, self.sampling
        given, forks = None, []
        if not (arrival.is_identical and lineage.layout is layout):
            given = [leaves[i] for i in layout.inputs]
            was_edited = arrival.is_known and not arrival.is_identical
            if arrival.is_retry or (was_edited and all(lineage.alive())):
                forks.append(lineage.fork(mark, with_sample=arrival.is_retry))
            if not arrival.is_known and sampling != "never" and not (sample or layout.is_mutable):
                sample = layout.sample(given)
        if arrival.is_known:
            lineage.is_established = True
            lineage.longest_pause = max(lineage.longest_pause, self._calls - lineage.last_call)
        lineage.was_edited, lineage.undone = not arrival.is_identical, None
        lineage.advances, lineage.is_displaced = lineage.advances + (not arrival.is_retry), False
        lineage.since_scalar_edit = (
            0 if arrival.has_other_scalars else lineage.since_scalar_edit + 1
        )
        lineage.note_input(layout, given, sample)
        lineage.note_result(returned, sampling)
        lineage.last_call, lineages = self._calls, self._lineages
        if forks or lineage not in lineages or (len(lineages) > 1 and not self._calls % _IDLE):
            self._sweep(lineage, *forks)

    def note_routine(self, lineage: Lineage, returned: Sequence[Any]) -> None:
        """`find` and `note_result`, for one more call that was given the last result."""
        self._calls = lineage.last_call = self._calls + 1
        lineage.advances += 1
        lineage.since_scalar_edit += 1
        lineage.given = lineage.returned
        lineage.before = lineage.after if lineage.after and lineage.after.is_taken else None
        lineage.note_result(returned, self.sampling)
        if not self._calls % _IDLE and len(self._lineages) > 1:
            self._sweep(lineage)

    @property
    def sampling(self) -> Sampling:
        if self._strangers % _CALLS_SAMPLED >= _PATIENCE:
            return "never"
        if self._calls < self._sample_until:
            return "at once"
        return "at need" if self._always_samples else "never"

    def _sweep(self, *latest: Lineage) -> None:
        """Let go of what idle lineages hold, so that memory is bounded however many there are."""
        with self._lock:
            kept = []
            for_new_ones = _MOST_LINEAGES if self._strangers < _PATIENCE else 1
            room = {True: _MOST_LINEAGES, False: for_new_ones}  # by `is_established`
            everyone = dict.fromkeys((*latest, *self._lineages))
            for lineage in sorted(everyone, key=lambda lineage: -lineage.last_call):
                idle = self._idle(lineage)
                if idle > _PATIENCE:
                    lineage.forget_samples()
                is_recent = lineage in latest or (lineage.is_established and idle <= _PATIENCE)
                if room[lineage.is_established] and (
                    is_recent or lineage.after or any(lineage.alive())
                ):
                    room[lineage.is_established] -= 1
                    kept.append(lineage)
                if lineage.parting and (not (x := lineage.origin()) or self._idle(x) > _IDLE):
                    lineage.parting = None
                if idle > _IDLE and lineage.run and not lineage.run.is_shared:
                    lineage.run.snapshots.forget_from(0)
            self._lineages = kept


def _undone_origin(fork: Lineage) -> Lineage | None:
    """The fork's origin, if that has been rolled back for a failure from before they parted."""
    if fork.parting is None or (origin := fork.origin()) is None or origin.undone is None:
        return None
    return origin if origin.undone.update_count < fork.parting.mark.update_count else None


def _arrival(
    lineage: Lineage, sample: Sample | None, is_whole: bool, has_other_scalars: bool
) -> Arrival:
    """Another step, id or rate shows a checkpoint or a twin, however near its weights are."""
    is_whole &= not has_other_scalars or lineage.since_scalar_edit < _HABIT
    return Arrival(lineage, is_whole=is_whole, sample=sample, has_other_scalars=has_other_scalars)


def _all_agree(choice: int, leaves: Sequence[Any]) -> bool:
    """Each process has looked at its own shards. One that chose alone would hang the rest."""
    if all(getattr(leaf, "is_fully_addressable", True) for leaf in leaves):
        return True
    return bool((multihost_utils.process_allgather(np.array(choice)) == choice).all())
