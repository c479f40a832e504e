"""Whose state a call was given: which earlier call's result it descends from.

Mostly it is that very result, and the arrays' identity tells. If another function came in between,
their values must: the state has to lie about as near to the result as one update moves it.
"""

from __future__ import annotations

import copy
import itertools
import math
import operator
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from nanguard._arrays.predicates import is_deleted
from nanguard._runs.layout import Layout
from nanguard._runs.samples import Sample

if TYPE_CHECKING:
    from nanguard._runs.run import Mark, Run

_CALLS_PER_MEASUREMENT = 128
_CALLS_TO_CLAIM = 16  # after so many, a run's limits no longer fit its earlier state
_NEAR = 0.25  # as a share of a leaf's size
_UPDATES_AWAY = 8.0
_SAME_WAY = 0.7  # a cosine
_CALMS_BY = 0.95  # at each measurement: what is left of a leaf's fastest motion
_RUINED = 1e3  # times its size. Such a leaf is no other model's


class Likeness(NamedTuple):
    """How a state compares with a lineage's last result.

    Attributes:
        distance: How far apart they are. It ranks the lineages.
        descends: Whether it is near enough to be that result, slightly changed.
        gaps: By sampled leaf, if they are alike at all.
        is_by_habit: Whether it is that near only by the measure of the loop's `usual_gaps`.
        far: The leaves that are not near, but tell nothing.
    """

    distance: float
    descends: bool
    gaps: np.ndarray | None = None
    is_by_habit: bool = False
    far: frozenset[int] = frozenset()


_UNLIKE = Likeness(np.inf, False)

Sampling = Literal["never", "at need", "at once"]
Refs = list[Callable[[], Any]]


class Parting(NamedTuple):
    """The lineage that went on without its last result, and where its run then stood."""

    lineage: Callable[[], Lineage | None]
    mark: Mark


class Undone(NamedTuple):
    """The `state` that a rollback handed back, by path, and the failed call's `update_count`."""

    state: Mapping[str, Any]
    update_count: int


class Lineage:
    """The last call of one chain: weak references to its state, and perhaps samples of it.

    Attributes:
        run: What is remembered of the chain. None until a fork of one is taken up.
        is_established: Whether any call has gone on from another in it.
        last_call: The number of that call among the function's, and `thread` the one that made it.
        longest_pause: The most calls that have come between two of its own.
        update_count: How many updates the state had been through before that call.
        was_edited: Whether that call's state was other than the result before it.
        edited: The leaves whose values decide nothing, and that the loop is known to replace.
        since_scalar_edit: How many calls ago the loop last changed a scalar of the state.
        parting: For a fork, where it parted from its lineage.
        advances: How many calls have gone on from the one before.
        is_displaced: Whether its last call was given a copy, whose original has taken the run back.
        undone: If a rollback has put an earlier state in the last result.
        usual_gaps: How far the loop itself is known to move each sampled leaf between calls.
    """

    run: Run | None = None
    layout: Layout | None = None
    thread: threading.Thread | None = None
    is_established = was_edited = is_displaced = False
    last_call = longest_pause = update_count = advances = 0
    edited: frozenset[int] = frozenset()
    since_scalar_edit = math.inf
    parting: Parting | None = None
    undone: Undone | None = None
    usual_gaps: Any = 0.0
    given: Refs = []  # noqa: RUF012
    returned: Refs = []  # noqa: RUF012
    first: Sample | None = None
    before: Sample | None = None
    after: Sample | None = None
    _update: tuple[Sample, Sample] | None = None  # a recent call's state before and after it
    _steady_motion: Any = 0.0
    _fastest: Any = 0.0  # of late, as a share of each leaf's size
    _calls = 0

    def holds(self, refs: Refs, leaves: Sequence[Any]) -> bool:
        """Whether the state among these leaves is the very one in `given`, or in `returned`."""
        if not refs or (layout := self.layout) is None:
            return False
        state = map(operator.call, refs)
        if len(leaves) == layout.leaf_count:
            return all(map(operator.is_, state, layout.pick_inputs(leaves)))
        return {*map(id, state)} <= {*map(id, leaves)}  # another signature, with other positions

    def replaced_in(self, state: Sequence[Any]) -> tuple[set[int], set[int]]:
        """The leaves that are not the very ones that were returned; and those that are, and new."""
        pairs = enumerate(zip(self.returned, state, strict=True))
        replaced = {i for i, (ref, leaf) in pairs if ref() is not leaf}
        frozen = {i for i, ref in enumerate(self.given) if ref is self.returned[i]}
        return replaced, set(range(len(state))) - replaced - frozen

    def note_input(
        self, layout: Layout, state: Sequence[Any] | None, sample: Sample | None
    ) -> None:
        """Without a `state`, it is the last result."""
        if self.layout is not layout:
            if self.layout is not None and self.layout.shapes != layout.shapes:
                self.forget_samples()
                self._steady_motion = self._fastest = self.usual_gaps = 0.0
            if sample is not None and sample.shapes != layout.shapes:
                sample, self.usual_gaps = None, 0.0
        self.layout, self.before = layout, sample if sample and sample.is_taken else None
        self.given = (
            [] if layout.is_mutable else self.returned if state is None else _references(state)
        )

    def note_result(self, state: Sequence[Any], sampling: Sampling) -> None:
        layout, self.after, self.returned = self.layout, None, _references(state)
        assert layout is not None
        if sampling != "never":
            self._sample(layout, state, is_urgent=sampling == "at once")
        is_passed_on = (
            not self.is_established
            and self.given
            and all(map(operator.is_, self.returned, self.given))
        )
        if is_passed_on or (layout.is_mutable and self.after):
            self.returned = [_nothing] * len(state)  # their identity would show nothing

    def _sample(self, layout: Layout, state: Sequence[Any], *, is_urgent: bool) -> None:
        """In a plain loop nobody will ask, so a small state is only held until the next call."""
        self.after = layout.held(state)
        measures_motion, self._calls = self._calls % _CALLS_PER_MEASUREMENT < 2, self._calls + 1
        if is_urgent or measures_motion or layout.is_mutable or not layout.is_small:
            self.after = self.after.taken()
            self.first = self.first or self.before or self.after
            self._update = (self.before, self.after) if self.before and self.after else self._update

    def forget_samples(self) -> None:
        self.first = self.before = self.after = self._update = self.undone = None
        self._calls = 0

    def alive(self) -> Iterator[bool]:
        """For each array of the last result, whether the caller still has it."""
        arrays = (self.returned[i]() for i in self.layout.arrays) if self.layout else ()
        return (x is not None and not is_deleted(x) for x in arrays)

    def fork(self, mark: Mark | None, *, with_sample: bool) -> Lineage:
        """The last result, for a call that may yet go on from it."""
        fork = copy.copy(self)
        fork.run, fork.given, fork.is_established, fork.undone = None, [], False, None
        fork.parting = mark and Parting(weakref.ref(self), mark)
        if not (with_sample and self.after and self.after.is_taken):
            fork.forget_samples()
        return fork

    def origin(self) -> Lineage | None:
        """For a fork, the lineage whose run it may still claim."""
        origin = self.parting.lineage() if self.parting else None
        if origin is None or origin.advances - self.advances > _CALLS_TO_CLAIM:
            return None
        return origin

    def compare(self, sample: Sample, *, shares_leaves: bool) -> Likeness:
        assert self.layout is not None and self.after is not None and self.first is not None
        now, after = sample.rows(), self.after.rows()
        with np.errstate(all="ignore"):
            size, new_size, gaps = _norms(after), _norms(now), _norms(now - after)
            if (~np.isfinite(size) & ~np.isfinite(new_size)).any():  # under `lag`, a NaN goes on
                return Likeness(0.0, True)
            motion = self._latest_motion(size)
            was_slow = (self._fastest > 0) & (_UPDATES_AWAY * self._fastest <= _NEAR)
            leapt = was_slow & (motion > _NEAR * size)
            if leapt.any() and self._has_leapt_too(now)[leapt].all():
                return Likeness(0.0, True)
            self._fastest = np.fmax(np.minimum(motion / size, 1), _CALMS_BY * self._fastest)
            telling = _telling(motion > 0, self._fastest) & (new_size <= _RUINED * size)
            if not telling.any():
                return Likeness(1.0, True) if shares_leaves else _UNLIKE
            if not (gaps <= _NEAR * size)[telling].all():
                return _UNLIKE
            scale = np.where(telling & (size > 0), size, np.inf)
            distance = _norms(gaps / scale).item()
            # The next fold of a pretrained model is near too, but nearer to where this run began.
            has_restarted = _norms(_norms(now - self.first.rows()) / scale) < distance
            is_close = (gaps <= _UPDATES_AWAY * motion)[telling].all()
            is_usual = (gaps <= 2 * self.usual_gaps + _UPDATES_AWAY * motion)[telling].all()
        descends = not has_restarted and (is_close or (is_usual and not all(self.alive())))
        far = frozenset(itertools.compress(self.layout.sampled, gaps > _NEAR * size))
        return Likeness(distance, bool(descends), gaps, not is_close, far)

    def _has_leapt_too(self, rows: np.ndarray) -> np.ndarray:
        """By leaf, whether it lies the way that the last update went. No other model's would."""
        if self._update is None:
            return np.zeros(len(rows), bool)
        before, after = map(Sample.rows, self._update)
        leap, own = after - before, rows - before
        return (leap * own).sum(axis=-1) > _SAME_WAY * _norms(leap) * _norms(own)

    def _latest_motion(self, size: np.ndarray) -> np.ndarray:
        """How far an update moves each leaf. One that was skipped, or taken back, shows nothing."""
        motion = _norms(np.subtract(*map(Sample.rows, self._update))) if self._update else 0 * size
        if not 0 < motion.max() < np.inf:
            return self._steady_motion + 0 * size
        if ((motion > 0) & (motion <= _NEAR * size)).any():
            self._steady_motion = motion
        return motion

    def take_back(self, state: Sequence[Any], sampling: Sampling) -> None:
        """The last call's result has been replaced with an earlier `state`."""
        given, before, self.given, self.before = self.given, self.before, [], None
        self._update, self._calls = None, 0  # so that the next update is measured
        self.note_result(state, sampling)
        if self.undone:  # the loop may drop it, and pass the bad state again
            self.given, self.before = given, before


def _telling(changed: np.ndarray, fastest: np.ndarray) -> np.ndarray:
    """The leaves that the step changes, but slowly: weights, and not a momentum or a carry."""
    steady = changed & (fastest <= _NEAR)
    return steady if steady.any() else changed


def _norms(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(rows).sum(axis=-1))


def _references(state: Sequence[Any]) -> Refs:
    try:
        return list(map(weakref.ref, state))
    except TypeError:  # a Python number has none
        return [weakref.ref(x) if type(x).__weakrefoffset__ else _nothing for x in state]


def _nothing() -> None:
    """In place of a reference: no leaf is None."""
