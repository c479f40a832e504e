"""The loop around each call: run, read the screen (now or late), and pass a failure on."""

import collections
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import jax

from nanguard import _frameworks, _settings, _signals
from nanguard._arrays.screening import undisturbed
from nanguard._compat import jits
from nanguard._errors import Inputs, NumericalInstabilityException
from nanguard._failure import Failure, Outcome, Past
from nanguard._frameworks import equinox
from nanguard._inline import pending
from nanguard._options import Options
from nanguard._roles import Roles
from nanguard._runners import fitting, fusing, traced
from nanguard._runners.call import Call, LeafTypes, Runner
from nanguard._runners.fused import CannotFuse, FusedRunner
from nanguard._runners.fused_call import FusedCall
from nanguard._runners.plain import PlainRunner, Signatures
from nanguard._runners.unmatched import UnmatchedGlobs
from nanguard._runs import recovery
from nanguard._runs.recovery import Recovery
from nanguard._runs.registry import Registry
from nanguard._runs.run import Setbacks
from nanguard._trouble import Contained
from nanguard._watch import backlog, equinox_errors, guilty_line
from nanguard._watch.backlog import Backlog, catch_up
from nanguard._watch.policy import Policy
from nanguard._watch.steps import StepLeaf
from nanguard._watch.turn import Turn
from nanguard._watch.waiting import Waiting, advice

_HEALTH_INTERVAL = 10.0  # seconds
_CALLS_A_FAILURE_WAITS = 64  # for its own run's next call, which a rollback needs

started: set[str] = set()  # the names of the functions that have been guarded


class Guard:
    """Everything that lasts from one call of a watched function to the next.

    Attributes:
        options: The only live copy. A runner is made anew when they change.
        calls: How many top-level calls there have been; by default, the next one's step.
    """

    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        self._backlog = Backlog()
        self.fn, self.options, self.policy = fn, options, Policy()
        self.calls = self._failures = 0
        self.runs, self.step_leaf = Registry(options), StepLeaf()
        self._interprets = _settings.INTERPRET.read()
        self._runners: dict[bool, Runner] = {}  # by whether jit is disabled
        self._signatures: Signatures = {}
        self._said: set[str] = set()
        self._health_due = 0.0
        self._unmatched, self._roles_seen = UnmatchedGlobs(options), weakref.WeakSet[Roles]()
        self._waiting = None if options.lag else Waiting()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not jits.is_top_level():
            return traced.call(self.fn, self.options, self, (args, kwargs))
        if pending.unraised and not pending.diagnosing.get():
            pending.raise_unnoticed()
        if _signals.postponed:
            _signals.send_now()
        if self.policy.interrupted_at:
            self.policy.raise_interrupt()
        try:
            if not self._interprets:
                return self._run(args, kwargs, jax.config.jax_disable_jit)  # type: ignore[attr-defined]
            with jax.disable_jit():
                return self._run(args, kwargs, True)
        except NumericalInstabilityException as error:
            self.policy.last_report = error.report
            if self._interprets:
                guilty_line.point_at(error, self.fn)
                raise error from None
            raise
        except (RuntimeError, ValueError) as error:
            if (own := pending.unwrapped(error)) is not error:
                raise own from None
            if equinox.is_runtime_error(error):
                started.add(self.options.name)
                equinox_errors.explain(error, self, (args, kwargs))
            raise

    def clear_cache(self) -> None:
        if isinstance(runner := self._runners.pop(False, None), FusedRunner):
            runner.compiled.clear_cache()
        fusing.forget(jits.function_of(self.fn))

    # Running

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_eager: bool) -> Any:
        runner = self._runners.get(is_eager) or self._new_runner(is_eager, (args, kwargs))
        turn = Turn(self, (args, kwargs))
        try:
            try:
                result = runner.run(turn.arguments, turn)
            except CannotFuse as error:
                runner = PlainRunner(self.fn, self.options, self._signatures)
                turn.on_success = functools.partial(self._fall_back, is_eager, runner, str(error))
            if turn.on_success:
                result = runner.run(turn.arguments, turn)
        except BaseException:
            turn.end(returns=False)
            raise
        turn.end(returns=True)
        return result

    def _fall_back(self, is_eager: bool, runner: Runner, reason: str) -> None:
        """The bare step works, so the fault was nanguard's."""
        self._runners[is_eager] = runner
        self._say_not_fused(reason)

    def _new_runner(self, is_eager: bool, arguments: Inputs) -> Runner:
        runner: Runner = PlainRunner(self.fn, self.options, self._signatures)
        if not is_eager and (jits.is_jitted(self.fn) or _frameworks.is_wrapper(self.fn)):
            with Contained() as fusion:
                runner = FusedRunner(self.fn, self.options)
            if fusion.reason:
                self._say_not_fused(fusion.reason)
        if isinstance(runner, PlainRunner) and runner.lag < self.options.lag:
            message = f'{self.options.name} waits for each step in spite of lag=, because "skip" '
            self.warn_once("waiting", f"{message}can be decided on the device only inside a jit.")
        if isinstance(runner, PlainRunner) and not self.calls:
            runner.say_if_refs_are_hidden(arguments)
        self._runners[is_eager] = runner
        return runner

    def take(self, turn: Turn, call: Call) -> Any:
        """Settle the call now; or with `lag`, an earlier one."""
        try:
            call.visit, call.thread, call.number = (
                turn.visit,
                threading.current_thread(),
                self.calls,
            )
            if callable(self.options.step):
                call.number = turn.step
            elif self.options.step:
                call.number = self.step_leaf.number(call, turn.leaves, turn.step, self.calls)
            self.calls += 1
            self.runs.dispatched(call, turn.leaves)
            self._admit(call)
            if call.lag or self._backlog:
                can_wait = self.options.on_error == "rollback" and functools.partial(
                    _can_wait, call
                )
                settle = functools.partial(self._settle, turn=turn)
                catch_up(self._queue(call), call.lag, settle, can_wait or None)
            else:
                self._settle(call, turn)
        except _signals.StillRunning:
            self._read_later(call)
        finally:
            if call.replaced is not None:
                self.runs.handed_back(call, turn.leaves, call.replaced)
        result, call.result, call.replaced = call.result, None, None
        return result

    def _admit(self, call: Call) -> None:
        call.prepare()
        if call.roles not in self._roles_seen:
            self._roles_seen.add(call.roles)
            self.start(call.checked)
            self.check_globs(call.roles)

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
        if not (call.is_settled or call in self._backlog.of(call.thread)):
            self._queue(call)

    def drain(self, thread: threading.Thread, before: float = math.inf) -> None:
        unread = self._backlog.of(thread)
        catch_up(unread, sum(call.order > before for call in list(unread)), self._settle)

    def __del__(self) -> None:
        """A dropped function frees its arrays; but a failure that is still unread must be told."""
        for thread in self._backlog:
            if not self._backlog.is_healthy(thread):
                pending.drain_later(self.drain, thread)

    # Settling

    def _settle(self, call: Call, turn: Turn | None = None) -> None:
        """`turn` is that of the call which is about to return, if any is."""
        if call.is_settled:
            return
        start = time.perf_counter()
        passes = turn.wait_for(call) if turn else call.passes_screen()
        if self._waiting and (share := self._waiting.add(start)):
            self._say_what_waiting_costs(share, call)
        self.runs.settled(call, passes=passes)
        if not passes:
            if turn:
                turn.hold_signals()
            with undisturbed():
                failure = self._failure_of(call)
                if failure and call.lag and self.options.stops:
                    pending.drain_earlier(call.thread, call.order)  # the cause may be in those
                    if backlog.follows_from_a_stop(call, failure):
                        self._backlog.of(call.thread).clear()
                        return
                if failure:
                    self._fail(call, failure, turn)
                    return
        else:
            self._note_finite(call)
        call.is_settled, self.policy.last_report = True, None
        if start > self._health_due:
            self._report_health(call)

    def _note_finite(self, call: Call) -> None:
        pass

    def _failure_of(self, call: Call) -> Failure | None:
        return call.failure()

    def _look_back(self, recovering: Recovery) -> Past:
        is_wanted = self.options.stops or self.options.restores or self.options.bundle_dir
        return recovering.past(
            has_stable=bool(is_wanted) and not self._sees_a_frameworks_arguments()
        )

    def _fail(self, call: Call, failure: Failure, turn: Turn | None) -> None:
        options, newest = fitting.fitted(self.options, call.roles), turn.call if turn else None
        if turn and newest and newest.visit.lineage is call.visit.lineage:
            turn.failed = call, failure.recover
        if options.stops:
            call.release_result()
            for later in self._backlog.get(call.thread, ()):
                later.release_result()
        recovering = Recovery(call, failure, options)
        past, outcome = self._look_back(recovering), Outcome("raise" if options.stops else "go on")
        if options.restores:
            with Contained() as restoring:
                outcome = self._restore(call, recovering, newest)
            if restoring.reason:
                what = "skipped" if options.on_error == "skip" else "rolled back"
                outcome = Outcome("raise", refusal=f"Not {what}: {restoring.reason}")
        call.is_settled = True
        self._failures += 1
        if turn:
            turn.stops = outcome.action == "raise"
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
        outcome, unread = recovering.roll_back(newest), self._backlog.of(call.thread)
        if recovering.why_untested:
            message = (
                f"{self.options.name} cannot be run again to test if it has diverged, so it goes "
            )
            message += (
                f"back to a snapshot only at its third failure in a row: {recovering.why_untested}"
            )
            self.warn_once("untested", message)
        for later in [x for x in unread if x.visit.lineage is call.visit.lineage]:
            unread.remove(later)  # it has been taken back with the failure
            later.is_settled = True
        return outcome

    def _stop(self, call: Call, failure: Failure, newest: Call | None) -> None:
        """An exception is leaving. The caller may go on from its `inputs`, or from anywhere."""
        backlog.note_stop(call.thread)
        self._backlog.of(call.thread).clear()  # they come after the failure
        call.visit.run.update_count = call.visit.update_count
        call.visit.run.snapshots.forget_from(0)
        with Contained(), undisturbed():  # if the inputs are gone, the report says so
            call.put_back(replay := failure.recover())
            if newest is not None and newest.visit.lineage is call.visit.lineage:
                inputs = dict(replay.inputs)
                newest.replaced = {out: inputs.get(arg) for out, arg in call.roles.state.items()}

    def _sees_a_frameworks_arguments(self) -> bool:
        """As the switch does, which guards the jit inside a framework's wrapper."""
        return jits.is_jitted(self.fn) and bool(_frameworks.adapter_for(jits.function_of(self.fn)))

    # What the callbacks of a traced call need too

    def start(self, checked: LeafTypes, level: str = "info") -> None:
        if "started" not in self._said:
            self._said.add("started")
            started.add(self.options.name)
            message = f"Guarding {self.options.name}: {len(checked)} float leaves."
            self.options.emit("nanguard.started", message, level=level, leaves=len(checked))

    def check_globs(self, roles: Roles) -> None:
        self._unmatched.note(self.options.name, roles)
        self._unmatched.warn(self.options)

    def note_healthy(self) -> None:
        self.policy.last_report = None
        self.runs.traced.setbacks = Setbacks(self.options)

    def record(self, step: int | None, checked: LeafTypes, sizes: Any) -> None:
        run = self.runs.traced
        run.update_count += 1
        self.runs.note_sizes(run, run.update_count, step, checked, sizes)

    def respond(self, failure: Failure, options: Options) -> None:
        self._failures += 1
        run, outcome = self.runs.traced, Outcome("raise" if options.stops else "go on")
        if options.restores:
            with Contained() as skipping:
                run.setbacks.count_skip(recovery.SKIPPED_IN_A_ROW)
            refusal = skipping.reason and f"Not skipped: {skipping.reason}"
            outcome = Outcome("raise", refusal=refusal) if refusal else Outcome("skip")
        self.policy.respond(failure, recovery.past_of_traced_calls(run, options), outcome, options)

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            self.options.emit("nanguard.warning", message, kind=kind)

    def _say_not_fused(self, reason: str) -> None:
        message = f"{self.options.name} is screened after each call, which is slower. "
        self.warn_once("not_fused", f"{message}The screen could not be compiled into it: {reason}")

    def _say_what_waiting_costs(self, share: float, call: Call) -> None:
        self._waiting = None
        if self.options.on_error != "skip" or isinstance(call, FusedCall):  # else it has to wait
            self.warn_once("waiting", advice(share, self.options))

    def _report_health(self, call: Call) -> None:
        self._health_due = time.perf_counter() + _HEALTH_INTERVAL
        self.options.emit(
            "nanguard.health",
            f"{self.options.name}: {self.calls} calls, {self._failures} bad.",
            step=self.options.as_step(call.number),
            calls=self.calls,
            failures=self._failures,
            **(sizes.latest() if (sizes := call.visit.run.sizes) else {}),
        )


def _can_wait(newest: Call, call: Call) -> bool:
    """Whether a failure is of another run than the newest call, which looks set to go on too."""
    is_other = call.visit.lineage is not newest.visit.lineage and newest.visit.arrival.is_known
    is_recent = newest.order - call.order < _CALLS_A_FAILURE_WAITS
    return is_other and is_recent and not call.passes_screen()
