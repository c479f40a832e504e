"""Gives each call of a function its run, and adds the call to what that remembers."""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from nanguard._arrays.predicates import is_deleted
from nanguard._errors import Inputs
from nanguard._options import Options
from nanguard._render import text
from nanguard._roles import Roles
from nanguard._runners.call import Call, LeafTypes
from nanguard._runs import series
from nanguard._runs.layout import Layout
from nanguard._runs.leaf_sizes import Charts
from nanguard._runs.lineage import Lineage
from nanguard._runs.run import Mark, Run
from nanguard._runs.samples import Checksum
from nanguard._runs.snapshots import Snapshot
from nanguard._runs.tracking import Arrival, Tracker
from nanguard._trouble import Contained

_HEIRS_TO_WARN_OF = 8
_CALLS_PER_FULL_LOOK = 16  # snapshots are due only at its multiples


@dataclasses.dataclass(eq=False, slots=True)
class Visit:
    """One call's place in its run.

    Attributes:
        update_count: How many updates its state had been through.
        mark: Where the run stood, if its state was not the very last result.
        snapshot: The one that was taken of it, if any.
        goes_on: False if the result of the run's last call has been dropped.
        checksums: Of the state before it and after it, if it matters whether those differ.
        is_routine: Whether it was given the last result, as the one before, and nothing is due.
    """

    arrival: Arrival
    lineage: Lineage
    update_count: int
    goes_on: bool
    is_routine: bool = False
    mark: Mark | None = None
    layout: Layout | None = None
    snapshot: Snapshot | None = None
    checksums: tuple[Checksum, ...] = ()

    @property
    def run(self) -> Run:
        assert self.lineage.run is not None
        return self.lineage.run

    def undone(self, roles: Roles) -> Mapping[str, Any] | None:
        """The state that a rollback handed back, if the loop has dropped it for the bad one."""
        undone = self.lineage.undone if self.arrival.is_retry else None
        if undone is None or any(map(is_deleted, undone.state.values())):
            return None
        return undone.state if undone.state.keys() <= roles.state.keys() else None


class _ThisThread(threading.local):
    shared: Run | None = None
    latest: Run | None = None
    forerunner: Run | None = None  # the latest that a state has gone on in


class Registry:
    """One function's runs. For each call: `enter`, `dispatched`, and later `settled`.

    Attributes:
        traced: The run of all the calls inside someone else's trace.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        is_careful = bool(options.spikes or options.keeps_stable or options.history)
        self._tracker = Tracker(
            always_samples=is_careful, needs_runs=options.restores, is_strict=options.keeps_stable
        )
        self.traced = self._latest = Run(options, is_shared=True)
        self._shared: list[tuple[threading.Thread, Run]] = []
        self._this_thread, self._charts = _ThisThread(), Charts()
        self._layouts = weakref.WeakKeyDictionary[Roles, tuple[Layout | None, Layout | None]]()
        self._last: tuple[Roles | None, Layout | None] = None, None
        self._heirs = 0
        self._routine: Visit | None = None  # the latest call, if the next may simply follow it

    def enter(self, leaves: Sequence[Any], arguments: Inputs) -> Visit:
        """Before the call, while its state is still there."""
        if (last := self._routine) and (own := last.lineage).holds(own.returned, leaves):
            count = last.run.update_count
            if count % _CALLS_PER_FULL_LOOK:
                return Visit(last.arrival, own, count, True, True)
        arrival, self._routine, leaves = None, None, list(leaves)
        with Contained("could not tell whose state a call was given"):
            arrival = self._tracker.find(leaves)
        arrival = arrival or Arrival(Lineage(), is_known=False)
        lineage = arrival.lineage
        goes_on = not (arrival.is_retry or lineage.parting)
        if (run := lineage.run) is None or run.is_shared:
            run = lineage.run = self._run_for(arrival)
        visit = Visit(
            arrival, lineage, (lineage if arrival.is_retry else run).update_count, goes_on
        )
        if arrival.is_known and not (arrival.is_identical or run.is_shared):
            visit.mark = run.mark()
        if not arrival.is_whole:
            run.snapshots.forget_from(0)
        is_of_use = self._last[1] is not None or self._options.keeps_stable
        if is_of_use and run.snapshots.is_due(visit.update_count):
            with Contained("could not keep an earlier call"):
                visit.snapshot = self._snapshot(visit, leaves, arguments)
        if run.setbacks.suspects_calls and (layout := lineage.layout or self._last[1]):
            with Contained():
                state = layout.state_among(leaves) or [leaf() for leaf in lineage.returned]
                visit.checksums = (_checksum(layout, state),)
        return visit

    def _run_for(self, arrival: Arrival) -> Run:
        if not (arrival.is_known or self._tracker.follows_state):
            return self._shared_run()
        if (shared := arrival.lineage.run) is None:
            return self._reclaimed(arrival.lineage) or self._new_run()
        if shared.calls == 1:  # as in any plain loop, at its second call
            shared.is_shared = False
            return shared
        run, update_count = Run(self._options), arrival.lineage.update_count
        run.update_count = update_count + 1
        own = (point for point in list(shared.scalars.points) if point.update_count == update_count)
        run.scalars.points.extend(own)
        shared.snapshots.forget_from(0)
        return run

    def _new_run(self) -> Run:
        own = self._this_thread
        if own.latest is not None and own.latest.update_count > 1:
            own.forerunner = own.latest
        return Run(self._options).after(own.forerunner)

    def _reclaimed(self, fork: Lineage) -> Run | None:
        """The very result has first claim to its run. What went on in its place was a copy."""
        other, parting, fork.parting = fork.origin(), fork.parting, None
        if parting is None or other is None or (run := parting.mark.run) is not other.run:
            return None
        other.run, other.is_displaced = Run(self._options).after(run), True
        other.run.update_count = run.update_count
        run.update_count, run.snapshots.kept = parting.mark.update_count, parting.mark.snapshots
        return run

    def _shared_run(self) -> Run:
        """Each thread has its own, and takes over that of a thread which has ended."""
        if (run := self._this_thread.shared) is None or not run.is_shared:
            others = [(thread, run) for thread, run in self._shared if run.is_shared]
            left = [run for thread, run in others if not thread.is_alive()]
            run = left[-1] if left else Run(self._options, is_shared=True)
            self._this_thread.shared = run
            alive = (pair for pair in others if pair[0].is_alive())
            self._shared = [*alive, (threading.current_thread(), run)]
        return run

    def _snapshot(self, visit: Visit, leaves: Sequence[Any], arguments: Inputs) -> Snapshot | None:
        """Without `keep_stable` the batch alone, on which a later state can be tried."""
        run, count, (roles, layout) = visit.run, visit.update_count, self._last
        if self._options.keeps_stable:
            earlier = run.snapshots.make_room(count, run.baseline)
            snapshot = Snapshot.whole(count, leaves, arguments, earlier)
            snapshot.baseline = run.baseline.copy()
            return snapshot
        if roles is None or layout is None or len(leaves) != layout.leaf_count:
            return None
        state, earlier = set(roles.state.values()), run.snapshots.make_room(count, run.baseline)
        batch = {i: leaf for i, leaf in enumerate(leaves) if roles.inputs[i] not in state}
        snapshot = Snapshot.of_batch(count, batch, earlier)
        snapshot.paths = roles.inputs
        return snapshot

    def dispatched(self, call: Call, leaves: Sequence[Any]) -> None:
        visit, roles = call.visit, call.roles
        run = self._latest = self._this_thread.latest = visit.run
        run.calls += 1
        if visit.is_routine and roles is self._last[0] and (layout := visit.lineage.layout):
            visit.layout = layout
            self._tracker.note_routine(visit.lineage, layout.pick_outputs(call.output_leaves()))
            visit.lineage.update_count = visit.update_count
            run.update_count = visit.update_count + 1
            return
        leaves, outputs = list(leaves), list(call.output_leaves())
        layout = visit.layout = self._layout_for(call, leaves, outputs)
        if (snapshot := visit.snapshot) and snapshot.paths in ((), roles.inputs):
            snapshot.paths, snapshot.number = roles.inputs, call.number
            snapshot.program = call.program()
            run.snapshots.forget_from(snapshot.update_count)
            run.snapshots.kept.append(snapshot)
        if layout is not None:
            with Contained("could not follow a state"):
                returned = _state_after(layout, leaves, outputs)
                self._tracker.note_result(visit.arrival, visit.mark, layout, leaves, returned)
                visit.checksums += (_checksum(layout, returned),) if visit.checksums else ()
                is_plain = not (run.is_shared or layout.is_mutable or visit.checksums)
                if is_plain and visit.arrival.is_identical:
                    arrival = visit.arrival._replace(sample=None)  # which would keep arrays alive
                    self._routine = Visit(arrival, visit.lineage, visit.update_count, goes_on=True)
        if layout is not None or run.is_shared:
            visit.lineage.update_count = visit.update_count
            run.update_count = visit.update_count + 1

    def _layout_for(self, call: Call, leaves: list[Any], outputs: list[Any]) -> Layout | None:
        """If no state is ever handed back, two leaves are enough to follow a plain loop."""
        if (roles := call.roles) not in self._layouts:
            self._layouts[roles] = None, None
            with Contained("could not follow a state"):
                if whole := Layout.of(roles, leaves):
                    is_exact = whole.is_mutable or self._options.restores
                    ends = whole if is_exact else whole.ends(roles, leaves, outputs)
                    self._layouts[roles] = whole, ends
        layouts = self._layouts[roles]
        self._last = roles, layouts[0]
        return layouts[call.visit.arrival.is_identical and self._tracker.sampling == "never"]

    def handed_back(self, call: Call, leaves: Sequence[Any], values: Mapping[str, Any]) -> None:
        """The caller goes on from these `values`, by output path, and not from the call's own."""
        if (layout := call.visit.layout) is None or call.visit.lineage.layout is not layout:
            return
        with Contained("could not follow a state"):
            given = (leaves[i] for i in layout.inputs)
            pairs = zip(given, layout.paths, strict=True)
            state = [x if type(x) is jax.Ref else values[path] for x, path in pairs]
            call.visit.lineage.take_back(state, self._tracker.sampling)

    def settled(self, call: Call, *, passes: bool) -> None:
        """Once the call's screen has been read."""
        visit, options = call.visit, self._options
        run, values = visit.run, call.scalar_values()
        number = None if isinstance(call.number, Exception) else call.number
        counts = passes or not options.restores
        self._routine = self._routine if passes else None
        run.scalars.points.append(
            series.Point(visit.update_count, number, call.scalars.paths, values, counts)
        )
        if options.restores:
            changes = len(visit.checksums) < 2 or not Checksum.equals(*visit.checksums)
            is_update = passes and changes and (visit.layout is not None or run.is_shared)
            run.setbacks.note_call(goes_on=visit.goes_on, is_update=is_update)
        if visit.snapshot is not None and passes:
            visit.snapshot.reading = call.reading()
        elif visit.snapshot in run.snapshots.kept:
            run.snapshots.kept.remove(visit.snapshot)
        if run.sizes is not None:
            self.note_sizes(run, visit.update_count, call.step(), call.checked, call.sizes)
        if (watched := call.scalars.watched) and passes:
            if run.forerunner or run.is_heir:
                self._inherit(run, values[:watched])
            for i in run.baseline.add(values[:watched], (visit.update_count, number)):
                self._warn_of_climb(call, i)

    def _inherit(self, run: Run, values: Sequence[float]) -> None:
        """A run's first call shows if the limits before it fit. A new model's loss is higher."""
        if (forerunner := run.forerunner) is not None:
            run.forerunner, run.is_heir = None, run.baseline.take_over(forerunner, values)
            run.keep_limits_through_rollbacks()
            return
        run.is_heir, self._heirs = False, self._heirs + 1
        if self._heirs == _HEIRS_TO_WARN_OF:
            message = f"{self._options.name} keeps being given a state that is far from its last "
            message += "result. Each starts a new run, whose first call cannot be a spike, and "
            message += "which is not rolled back beyond that call."
            self._options.emit("nanguard.warning", message, kind="restarts")

    def note_sizes(
        self, run: Run, update_count: int, step: int | None, checked: LeafTypes, sizes: Any
    ) -> None:
        assert run.sizes is not None
        with Contained("lost a step of history="):
            if forecast := run.sizes.add(update_count, step, checked, sizes):
                forecast.emit(self._options, step)
            self._charts.send(self._options.name, run.sizes.series.points[-1])

    def _warn_of_climb(self, call: Call, position: int) -> None:
        options, path = self._options, call.scalars.paths[position]
        climb = call.visit.run.baseline.climbs[position]
        assert climb.foot is not None
        since = options.as_step(climb.foot.number)
        before, now = map(text.number, (climb.foot.level, climb.blocks[-1].level))
        message = f"{path} of {options.name} has risen from {before} at step {since} to {now}, "
        message += "too slowly to spike."
        options.emit(
            "nanguard.warning", message, step=call.step(), kind="rising", leaf=path, since=since
        )

    def history(self) -> dict[str, Any]:
        """Of the run that this thread called last. If it only looks on, of the latest run."""
        run = self._this_thread.latest or self._latest
        return series.for_a_report(*run.columns(self._options), self._options.history)


def _checksum(layout: Layout, state: Sequence[Any]) -> Checksum:
    """Without the scalars, since an evaluation may count its calls or add to a total."""
    return Checksum([state[i] for i in sorted(layout.arrays)] if state else ())


def _state_after(layout: Layout, leaves: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
    if not layout.is_mutable:
        return layout.pick_outputs(outputs)
    pairs = zip(layout.inputs, layout.outputs, strict=True)
    return [leaves[i] if type(leaves[i]) is jax.Ref else outputs[j] for i, j in pairs]
