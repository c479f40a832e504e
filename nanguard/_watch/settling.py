"""What happens to a call once it has been dispatched: its screen is read, now or late."""

import collections
import functools
import math
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from nanguard import _frameworks, _signals
from nanguard._arrays.screening import undisturbed
from nanguard._compat import jits, platforms
from nanguard._failure import Failure, Outcome, Past
from nanguard._inline import pending
from nanguard._options import Options
from nanguard._runners import fitting
from nanguard._runners.call import Call
from nanguard._runners.fused_call import FusedCall
from nanguard._runs.lineage import Undone
from nanguard._runs.recovery import Recovery
from nanguard._runs.registry import Registry
from nanguard._trouble import Contained
from nanguard._watch import backlog
from nanguard._watch.backlog import Backlog, catch_up
from nanguard._watch.policy import Policy
from nanguard._watch.turn import Turn
from nanguard._watch.waiting import Waiting, advice

_HEALTH_INTERVAL = 10.0  # seconds
_CALLS_A_FAILURE_WAITS = 64  # for its own run's next call, which a rollback needs


class Settler:
    """Reads one function's screens, and acts on a failure as `on_error` says.

    Attributes:
        options: The only live copy. A runner is made anew when they change.
        calls: How many top-level calls there have been; by default, the next one's step.
    """

    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        self._backlog = Backlog()
        self.fn, self.options = fn, options
        self.policy, self.runs = Policy(), Registry(options)
        self.calls = self.failures = 0
        self._said: set[str] = set()
        self._health_due = 0.0
        self._waiting = None if options.lag else Waiting()

    def settle_when_due(self, call: Call, turn: Turn) -> None:
        """Settle the call now; or with `lag`, an earlier one."""
        try:
            if not (call.lag or self._backlog):
                self._settle(call, turn)
                return
            unread, rolls_back = self._queue(call), self.options.on_error == "rollback"
            if len(calls := list(unread)) == call.lag + 1 and not rolls_back:
                self._settle(calls[0], turn, unread)
                return
            can_wait = functools.partial(_can_wait, call) if rolls_back else None
            settle = functools.partial(self._settle, turn=turn, unread=unread)
            catch_up(unread, call.lag, settle, can_wait)
        except _signals.StillRunning:
            self._read_later(call)

    def _queue(self, call: Call) -> collections.deque[Call]:
        lineage, thread, call.order = call.visit.lineage, call.thread, next(backlog.order)
        was_empty = not self._backlog.get(thread)
        if lineage.thread not in (None, thread):
            self._backlog.hand_over(lineage, lineage.thread, thread)
        lineage.thread, unread = thread, self._backlog.of(thread)
        unread.append(call)
        if was_empty:
            pending.drain_later(self.drain, thread, weakly=True)
        return unread

    def _read_later(self, call: Call) -> None:
        if not call.lag:
            call.lag = 1
            call.prepare()
        if call not in self._backlog.of(call.thread):
            self._queue(call)

    def drain(self, thread: threading.Thread, before: float = math.inf) -> None:
        unread = self._backlog.of(thread)
        later = sum(call.order > before for call in list(unread))
        catch_up(unread, later, functools.partial(self._settle, unread=unread))

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """A dropped function frees its arrays; but a failure that is still unread must be told."""
        for thread in () if is_exiting() else self._backlog:
            if not self._backlog.is_healthy(thread):
                pending.drain_later(self.drain, thread)

    def _settle(
        self, call: Call, turn: Turn | None = None, unread: collections.deque[Call] | None = None
    ) -> None:
        """`turn` is that of the call which is about to return, if any is."""
        start = time.perf_counter()
        try:
            passes = turn.wait_for(call) if turn else call.passes_screen()
        except Exception as error:
            if unread and not _signals.is_interrupt(error):  # the step's own: it is raised once
                unread.clear()
            raise
        # Only now, so that a `sync` from a signal's handler finds the call while it is waited for.
        if unread is not None and not backlog.claim(unread, call):
            return
        if self._waiting and (share := self._waiting.add(start)):
            self._say_what_waiting_costs(share, call)
        self.runs.settled(call, passes=passes)
        if not passes:
            if turn:
                turn.hold_signals()
            with undisturbed(), platforms.failed_on(call.platform()):
                failure = self._failure_of(call)
                is_late = call.lag and self.options.stops
                if failure and is_late and self._follows_from_another(call, failure):
                    return
                if failure:
                    self._fail(call, failure, turn)
                    return
        else:
            self._note_finite(call)
        self.policy.last_report = None
        if start > self._health_due:
            self._report_health(call)

    def _follows_from_another(self, call: Call, failure: Failure) -> bool:
        """An earlier call of another function may have failed first. If so, that one raises."""
        unread = self._backlog.of(call.thread)
        try:
            pending.drain_earlier(call.thread, call.order)
        except BaseException:
            unread.clear()
            raise
        if follows := backlog.follows_from_a_stop(call, failure):
            unread.clear()
        return follows

    def _note_finite(self, call: Call) -> None:
        pass

    def _failure_of(self, call: Call) -> Failure | None:
        return call.failure()

    def _look_back(self, recovering: Recovery) -> Past:
        is_wanted = self.options.stops or self.options.restores or self.options.bundle_dir
        has_stable = bool(self.options.keeps_stable and is_wanted)
        return recovering.past(has_stable=has_stable and not self._sees_a_frameworks_arguments())

    def _fail(self, call: Call, failure: Failure, turn: Turn | None) -> None:
        options, newest = fitting.fitted(self.options, call.roles), turn.call if turn else None
        if turn and newest and newest.visit.lineage is call.visit.lineage:
            turn.failed = call, failure.recover
            if newest is not call and (mark := newest.visit.mark):  # its edits came too late
                mark.run.snapshots.kept = mark.snapshots
        if options.stops:
            call.release_result()
            for later in self._drop_later_calls(call):
                later.release_result()
        recovering = Recovery(call, failure, options)
        past, outcome = self._look_back(recovering), Outcome("raise" if options.stops else "go on")
        if options.restores:
            with Contained() as restoring:
                outcome = self._restore(call, recovering, newest)
            if restoring.reason:
                what = "skipped" if options.on_error == "skip" else "rolled back"
                outcome = Outcome("raise", refusal=f"Not {what}: {restoring.reason}")
        self.failures += 1
        if outcome.action == "raise":
            self._drop_later_calls(call)
            if turn:
                turn.stops = True
        try:
            self.policy.respond(failure, past, outcome, options)
        except BaseException as error:
            if options.stops or not _signals.is_interrupt(error):
                self._stop(call, failure, newest)
                if turn:
                    turn.stops = True
            raise
        finally:
            if turn:
                turn.hold_signals()
            recovering.note_spike()

    def _restore(self, call: Call, recovering: Recovery, newest: Call | None) -> Outcome:
        if self.options.on_error == "skip":
            return recovering.skip()
        if recovering.is_spike and call.visit.lineage.is_displaced:  # its result has been dropped
            return Outcome("go on")
        outcome, unread = recovering.roll_back(newest), self._backlog.of(call.thread)
        if newest is not None and newest.replaced:  # it may be an evaluation
            call.visit.lineage.undone = Undone(newest.replaced, call.visit.update_count)
        if recovering.why_untested:
            message = f"{self.options.name} cannot be run again to test if it has diverged, so "
            message += "it goes back to a snapshot only at its third failure in a row: "
            message += recovering.why_untested
            self.warn_once("untested", message)
        for later in [x for x in unread if x.visit.lineage is call.visit.lineage]:
            unread.remove(later)  # it has been taken back with the failure
        return outcome

    def _drop_later_calls(self, call: Call) -> list[Call]:
        """The run ends at this call. A `sync` from a signal's handler must not find the rest."""
        backlog.note_stop(call.thread)
        later = list(self._backlog.get(call.thread, ()))
        if later:
            self._backlog[call.thread].clear()
        return later

    def _stop(self, call: Call, failure: Failure, newest: Call | None) -> None:
        """An exception is leaving. The caller may go on from its `inputs`, or from anywhere."""
        self._drop_later_calls(call)
        call.visit.run.update_count = call.visit.update_count
        call.visit.run.snapshots.forget_from(0)
        with Contained(), undisturbed():  # if the inputs are gone, the report says so
            call.put_back(replay := failure.recover())
            if newest is not None and newest.visit.lineage is call.visit.lineage:
                inputs = dict(replay.inputs)
                newest.replaced = {out: inputs.get(arg) for out, arg in call.roles.state.items()}

    def _sees_a_frameworks_arguments(self) -> bool:
        """As the switch does, which guards the jit inside a framework's wrapper."""
        with Contained():
            is_jitted = jits.is_jitted(self.fn)
            return is_jitted and _frameworks.adapter_for(jits.function_of(self.fn)) is not None
        return False

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            self.options.emit("nanguard.warning", message, kind=kind)

    def _say_what_waiting_costs(self, share: float, call: Call) -> None:
        self._waiting = None
        if self.options.on_error != "skip" or isinstance(call, FusedCall):  # else it has to wait
            self.warn_once("waiting", advice(share, self.options))

    def _report_health(self, call: Call) -> None:
        self._health_due = time.perf_counter() + _HEALTH_INTERVAL
        self.options.emit(
            "nanguard.health",
            f"{self.options.name}: {self.calls} calls, {self.failures} bad.",
            step=self.options.as_step(call.number),
            calls=self.calls,
            failures=self.failures,
            **(sizes.latest() if (sizes := call.visit.run.sizes) else {}),
        )


def _can_wait(newest: Call, call: Call) -> bool:
    """Whether a failure's own run looks set to go on, after a newest call that is not of it."""
    is_other = call.visit.lineage is not newest.visit.lineage and newest.visit.arrival.is_known
    is_other |= not newest.roles.returns_the_state_of(call.roles)
    is_recent = newest.order - call.order < _CALLS_A_FAILURE_WAITS
    return is_other and is_recent and not call.passes_screen()
