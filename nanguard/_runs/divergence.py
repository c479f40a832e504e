"""The experiment that tells a state which has diverged from a batch that is bad, or merely new.

A state has diverged if it does worse than an earlier one on the same batch. Two batches are at
hand, the one that each state met, and it has to do worse on both. A bad batch fails the earlier
state too, and after a change of data each state does better on its own.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nanguard._arrays import naming
from nanguard._arrays.predicates import copy_of
from nanguard._errors import CannotReplay
from nanguard._failure import Failure
from nanguard._runners.call import Call, Reading, Rerunnable
from nanguard._runs import trends
from nanguard._runs.series import Column
from nanguard._runs.snapshots import Kept, Snapshot

# How much worse counts, as a share. A scalar that may not be a loss could be an accuracy.
_WORSE, _FAR_WORSE = 0.25, 7.0
_NOISES = 3.0
_STEPS_OF_NOISE = 32


class _AtHand(NamedTuple):
    """A leaf of the call that failed."""

    leaf: Any

    def is_of(self, leaf: Any) -> bool:
        return self.leaf is leaf

    def restore(self, *, may_share: bool) -> Any:
        return self.leaf if may_share else copy_of(self.leaf)


class Trial:
    """Runs the state that a failed call was given beside the snapshots of its run."""

    def __init__(self, call: Call, failure: Failure, scalars: Sequence[Column]) -> None:
        self._call, self._failure = call, failure
        self._scalars = {column.path: column for column in scalars}
        self._snapshots = call.visit.run.snapshots.before(call.visit.update_count)
        self._readings: dict[tuple[int, int], Reading] = {}

    @functools.cached_property
    def losses(self) -> list[str]:
        """The scalars that say how well the state does, the likeliest first."""
        call = self._call
        if watched := call.scalars.paths[: call.scalars.watched]:
            return list(watched)
        results = [path for path in call.scalars.paths if path not in call.roles.state]
        if len(results) > 1 or not any(map(naming.says_loss, results)):
            schedules = call.roles.schedules(lambda: call.trace(self._failure.recover))
            results = [path for path in results if path not in schedules]
        return list(filter(naming.says_loss, results)) or results

    def before(self, onset: int) -> Snapshot | None:
        """The latest snapshot from before a rise began; failing that, the oldest."""
        earlier = [x for x in self._snapshots if x.update_count < onset]
        return earlier[-1] if earlier else next(iter(self._snapshots), None)

    def has_diverged(self, onset: int) -> bool:
        """Raises `CannotReplay` if that cannot be tested."""
        if (trusted := self.before(onset)) is None:
            raise CannotReplay("no earlier call has been kept")
        if self._call.roles.doubt and self._call.visit.run.is_shared:
            raise CannotReplay("nanguard cannot tell which arguments are the state")
        return self._does_worse(None, trusted)

    def last_good(self, onset: int) -> Snapshot | None:
        """The latest snapshot that has not diverged too."""
        if (trusted := self.before(onset)) is None:
            return None
        since = self._snapshots[self._snapshots.index(trusted) + 1 :]
        return next((x for x in since[::-1] if not self._does_worse(x, trusted)), trusted)

    def _does_worse(self, later: Snapshot | None, earlier: Snapshot) -> bool:
        """None stands for the call that failed."""
        assert earlier.reading is not None
        margins = self._margins(earlier)
        if earlier.as_passed is not None:  # its state has been kept
            own = later.reading if later and later.reading else self._call.reading()
            if not self._is_worse(own, self._run(state=earlier, batch=later), margins):
                return False
            if not self.losses:
                return True
        return self._is_worse(self._run(state=later, batch=earlier), earlier.reading, margins)

    def _margins(self, snapshot: Snapshot) -> dict[str, float]:
        """How far each loss moved from step to step, in the calls up to the snapshot."""
        margins = dict.fromkeys(self.losses, 0.0)
        for path in margins.keys() & self._scalars.keys():
            values = self._scalars[path].before(snapshot.update_count).values[-_STEPS_OF_NOISE:]
            margins[path] = _NOISES * np.median(abs(np.diff(values))) if len(values) > 1 else 0.0
        return margins

    def _is_worse(self, reading: Reading, other: Reading, margins: Mapping[str, float]) -> bool:
        if other.is_finite and not reading.is_finite:
            return True
        is_sure = len(margins) == 1 or self._call.scalars.watched
        for path in margins.keys() & reading.scalars.keys() & other.scalars.keys():
            value, level = reading.scalars[path], other.scalars[path]
            share = _WORSE if is_sure or naming.says_loss(path) else _FAR_WORSE
            if not other.is_finite:  # the batch fails both
                share = trends.ABSURD if share == _WORSE else math.inf
            most = level + share * abs(level) + margins[path]
            if math.isfinite(most) and not value <= most:
                return True
        return False

    def _run(self, *, state: Snapshot | None, batch: Snapshot | None) -> Reading:
        """One call's weights, with the batch, keys and counters of another."""
        if (key := (id(state), id(batch))) not in self._readings:
            weights, leaves = self._leaves(state), self._leaves(batch)
            wanted = self._call.roles.weights
            if missing := wanted - weights.keys():
                raise CannotReplay(f"{min(missing)} is not among the arguments that were kept")
            if batch is not None and batch.as_passed is None:
                wanted = frozenset(self._call.roles.state.values())
            leaves |= {path: weights[path] for path in wanted if path in weights}
            run, donated = self._program(batch)
            values = {path: x.restore(may_share=path not in donated) for path, x in leaves.items()}
            self._readings[key] = run(values)
        return self._readings[key]

    def _leaves(self, snapshot: Snapshot | None) -> dict[str, Kept]:
        if snapshot is not None:
            return snapshot.by_path()
        return {path: _AtHand(leaf) for path, leaf in self._failure.recover().inputs}

    def _program(self, snapshot: Snapshot | None) -> Rerunnable:
        own = snapshot.program if snapshot else None
        return own or self._call.rerunnable(self._failure.recover)
