"""After a failure: what the run's past says of it, and the state that the run goes on from."""

import functools
from collections.abc import Callable
from typing import Any

from nanguard._errors import CannotReplay, Stable
from nanguard._failure import Failure, Outcome, Past, Rise
from nanguard._options import Options
from nanguard._runners.call import Call
from nanguard._runs import series, trends
from nanguard._runs.divergence import Trial
from nanguard._runs.run import Run
from nanguard._runs.snapshots import Snapshot
from nanguard._trouble import Contained

_SUDDEN = 64  # updates
_SKIPS_IN_PLACE_OF_A_TRIAL = 2
_NO_PROGRESS = "rollbacks have brought no progress"
SKIPPED_IN_A_ROW = "steps in a row already were"


def past_of_traced_calls(run: Run, options: Options) -> Past:
    with Contained("could not look back over the run"):
        return Past(history=series.for_a_report(*run.columns(options), options.history))
    return Past()


class Recovery:
    """For one failed call at top level.

    Attributes:
        blames_state: Whether a trial has shown the state to be at fault.
        why_untested: If a rollback needed a trial and none could be run, the reason.
    """

    def __init__(self, call: Call, failure: Failure, options: Options) -> None:
        self._call, self._failure, self._options = call, failure, options
        self._run, self.blames_state = call.visit.run, False
        self.is_spike = failure.spike is not None
        self.why_untested: str | None = None
        self._scalars, self._sizes = list[series.Column](), list[series.Column]()
        with Contained("could not look back over the run"):
            self._scalars, self._sizes = self._run.columns(options)
        self._trial = Trial(call, failure, self._scalars)

    # Looking back

    def past(self, *, has_stable: bool) -> Past:
        """Call it before `roll_back`, which turns the run back."""
        with Contained("could not look back over the run"):
            rise = self._climb() or self._runaway
            onset = rise.update_count if rise else self._call.visit.update_count
            return Past(
                history=series.for_a_report(self._scalars, self._sizes, self._options.history),
                rise=rise,
                has_diverged=functools.partial(self._trial.has_diverged, onset),
                stable=self._stable(onset) if has_stable else None,
            )
        return Past()

    @functools.cached_property
    def _runaway(self) -> Rise | None:
        """What the curves suggest: the rise of a loss, or else the first of a leaf."""
        now = self._call.visit.update_count
        rises = {x.path: rise for x in self._scalars if (rise := x.rise(now))}
        leaves = [rise for x in self._sizes if (rise := x.rise(now))]
        if not (rises or leaves):
            return None
        schedules = self._call.roles.schedules(lambda: self._call.trace(self._failure.recover))
        others = sorted([*rises.values(), *leaves], key=lambda rise: rise.onset)
        others = [x for x in others if x.path in self._call.roles.state and x.path not in schedules]
        losses = [rises[path] for path in self._trial.losses if path in rises]
        return next(iter(losses + others), None)

    def _climb(self) -> Rise | None:
        """A rise that was warned of. It may have begun before the oldest value that is kept."""
        for path, climb in zip(self._call.scalars.paths, self._run.baseline.climbs, strict=False):
            if climb.is_notable and (foot := climb.foot):
                last = climb.blocks[-1]
                steps = [self._options.as_step(block.number) or 0 for block in (foot, last)]
                return Rise(path, steps[0], foot.level, steps[1], last.level, foot.update_count + 1)
        return None

    def _stable(self, onset: int) -> Callable[[], Stable] | None:
        snapshot = self._trial.before(onset)
        if snapshot is None or snapshot.as_passed is None:
            return None
        with Contained(expected=Exception):  # with no trial, it is still from before the rise
            latest = self._trial.before(self._call.visit.update_count)
            if latest is not snapshot:
                has_diverged = self._trial.has_diverged(onset)
                snapshot = (self._trial.last_good(onset) if has_diverged else latest) or snapshot
        step, arguments = self._options.as_step(snapshot.number), snapshot.arguments
        return lambda: (step, arguments())

    # Going on

    def skip(self) -> Outcome:
        self._call.skip(self._failure.recover)
        if not self._is_stale_spike():
            self._run.setbacks.count_skip(SKIPPED_IN_A_ROW)
        return Outcome("skip")

    def roll_back(self, newest: Call | None) -> Outcome:
        """Put an earlier state in the result of the `newest` call, which is about to return."""
        call, run, roles = self._call, self._run, self._call.roles
        is_own = newest is not None and newest.visit.lineage is call.visit.lineage
        if newest is None or not (is_own and newest.roles.returns_the_state_of(roles)):
            raise CannotReplay(
                "it was found after the last call, whose result had been handed back"
            )
        roles.require_state()
        if snapshot := self._snapshot_to_resume():
            run.setbacks.count_rollback(snapshot.update_count, _NO_PROGRESS)
            kept, wanted = snapshot.by_path(), set(roles.state.values())
            old = {path: kept[path].restore(may_share=False) for path in wanted & kept.keys()}
        else:
            run.setbacks.count_skip(_NO_PROGRESS)
            old = dict(call.given()) | dict(self._failure.recover().inputs)
        newest.replace_outputs(self._restored(old, newest))
        if snapshot is None:
            run.update_count = call.visit.update_count
            run.snapshots.forget_from(run.update_count)
            return Outcome("rollback", to_step=call.step())
        assert snapshot.baseline is not None
        run.update_count = snapshot.update_count
        run.snapshots.forget_from(run.update_count + 1)
        run.baseline.go_back_to(snapshot.baseline)
        return Outcome("rollback", to_step=self._options.as_step(snapshot.number))

    def _onset_to_undo(self) -> int:
        """A slow rise may be healthy, as a critic's is. So the short way back is tried first."""
        now, runaway, setbacks = self._call.visit.update_count, self._runaway, self._run.setbacks
        sudden = runaway if runaway and now - runaway.update_count <= _SUDDEN else None
        short_way = sudden.update_count if sudden else now
        if not (slow := self._climb() or (None if sudden else runaway)):
            return short_way
        nearest = self._trial.before(short_way)
        tries = setbacks.rollbacks_to(nearest.update_count) if nearest else 0
        # Sudden failures may each have a cause of their own, as in a burst of the learning rate.
        patience = self._options.max_skips - 1 if sudden or self._failure.spike else 1
        is_absurd = slow.after > trends.ABSURD * abs(slow.before)
        return slow.update_count if is_absurd or tries >= patience else short_way

    def _snapshot_to_resume(self) -> Snapshot | None:
        """None if it will do to take back the one call."""
        onset = self._onset_to_undo()
        if (snapshot := self._trial.before(onset)) is None:
            return None
        with Contained(expected=Exception) as trial:
            self.blames_state = self._trial.has_diverged(onset)
            snapshot = self._trial.last_good(onset) if self.blames_state else None
        self.why_untested = trial.reason
        if snapshot is None or not (trial.reason or self._run.is_shared):
            return snapshot
        # In doubt, the run makes the experiment itself: with a sound state, the next batch passes.
        if self._run.setbacks.skips < _SKIPS_IN_PLACE_OF_A_TRIAL:
            return None
        if self._run.is_shared:
            raise CannotReplay(
                "the state that came in is not what an earlier call returned, so the snapshots "
                "may be another model's"
            )
        return snapshot

    def _restored(self, old: dict[str, Any], newest: Call) -> dict[str, Any]:
        call = self._call
        if missing := set(newest.roles.state.values()) - old.keys():
            raise CannotReplay(f"{min(missing)} is not among the arguments that were kept")
        new = {path: x for path, x in newest.outputs(of_refs=True) if x is not None}
        restored = newest.roles.restored(old, new, lambda: call.trace(self._failure.recover))
        if not call.options.selection.passes(restored.items()):
            raise CannotReplay("the state to go back to is bad too")
        return restored

    def note_spike(self) -> None:
        """Spikes that the batches keep making are a new level, such as a new dataset brings."""
        call, options, spike = self._call, self._options, self._failure.spike
        values = call.scalar_values()[: call.scalars.watched]
        if (
            not spike
            or self.blames_state
            or not self._run.baseline.add_spike(values, options.max_skips)
        ):
            return
        self._run.keep_limits_through_rollbacks()  # the data will not go back with the state
        message = (
            f"{spike.path} of {options.name} keeps spiking, so that counts as normal from now on."
        )
        options.emit(
            "nanguard.warning", message, step=call.step(), kind="new_level", leaf=spike.path
        )

    def _is_stale_spike(self) -> bool:
        """Under `lag`, whether only the limit from before a new level made it one."""
        spike, limits = self._failure.spike, self._run.baseline.limits
        return spike is not None and spike.value <= limits.on_host[spike.position]
