"""The loop around each call: run, read the screen (now or late), and pass a failure on."""

import collections
import dataclasses
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import jax

from nanguard import _frameworks, _settings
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
from nanguard._runs import rollback
from nanguard._runs.course import ScalarHistory
from nanguard._runs.memory import RunHistory
from nanguard._runs.snapshots import Snapshot
from nanguard._trouble import Contained
from nanguard._watch import backlog, equinox_errors, guilty_line, interrupts
from nanguard._watch.backlog import Backlog, catch_up
from nanguard._watch.policy import Policy
from nanguard._watch.waiting import Waiting, advice

_HEALTH_INTERVAL = 10.0  # seconds
_COUNT = object()  # in place of the number of calls, which threads share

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
        self.memory = RunHistory(options)
        self._interprets = _settings.INTERPRET.read()
        self._runners: dict[bool, Runner] = {}  # by whether jit is disabled
        self._signatures: Signatures = {}
        self._said: set[str] = set()
        self._health_due = 0.0
        self._unmatched, self._roles_seen = UnmatchedGlobs(options), weakref.WeakSet[Roles]()
        self._skips: dict[threading.Thread | None, int] = {}  # in a row
        self._waiting = None if options.lag else Waiting()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not jits.is_top_level():
            return traced.call(self.fn, self.options, self, (args, kwargs))
        if pending.unraised and not pending.diagnosing.get():
            pending.raise_unnoticed()
        if interrupts.postponed:
            interrupts.raise_now()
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
        finally:
            if interrupts.postponed:
                interrupts.send_soon()

    def clear_cache(self) -> None:
        if isinstance(runner := self._runners.pop(False, None), FusedRunner):
            runner.compiled.clear_cache()
        fusing.forget(jits.function_of(self.fn))

    # Running

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_eager: bool) -> Any:
        runner = self._runners.get(is_eager) or self._new_runner(is_eager, (args, kwargs))
        options = self.options
        number = options.ask_step((args, kwargs)) if callable(options.step) else _COUNT
        course, snapshot = self.memory.course_of(threading.current_thread()), None
        if options.keeps_stable:
            with Contained("could not keep a stable state"):
                snapshot = course.snapshots.take_if_due(
                    (args, kwargs), course.update_count, course.baseline
                )
        take = functools.partial(self._take, number, course, snapshot)
        try:
            return runner.run((args, kwargs), course.baseline.limits, take)
        except CannotFuse as error:
            reason = str(error)
        fallback = PlainRunner(self.fn, options, self._signatures)

        def settle(call: Call) -> Any:  # the bare step works, so the fault was nanguard's
            self._runners[is_eager] = fallback
            self._say_not_fused(reason)
            return take(call)

        return fallback.run((args, kwargs), course.baseline.limits, settle)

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

    def _take(
        self, number: object, course: ScalarHistory, snapshot: Snapshot | None, call: Call
    ) -> Any:
        """Settle the call now; or with `lag`, an earlier one."""
        try:
            call.number, call.thread = number, threading.current_thread()
            if number is _COUNT:
                call.number = self.calls
            self.calls += 1
            call.update_count, course.update_count, course.newest = (
                course.update_count,
                course.update_count + 1,
                call,
            )
            if snapshot:
                snapshot.name_after(call)
            self._admit(call)
            if call.lag or self._backlog:
                catch_up(self._queue(call), call.lag, self._settle)
            else:
                self._settle(call)
        except KeyboardInterrupt:
            if not self._can_return_despite_interrupt(call):
                raise
        finally:
            course.newest = None
        result, call.result = call.result, None
        return result

    def _admit(self, call: Call) -> None:
        call.prepare()
        if call.roles not in self._roles_seen:
            self._roles_seen.add(call.roles)
            self.start(call.checked)
            self.check_globs(call.roles)

    def _queue(self, call: Call) -> collections.deque[Call]:
        unread = self._backlog.of(call.thread)
        call.order = next(backlog.order)
        unread.append(call)
        if len(unread) == 1:
            pending.drain_later(self.drain, call.thread, weakly=True)
        return unread

    def _can_return_despite_interrupt(self, call: Call) -> bool:
        if self.options.on_error == "skip" and not (call.skips_itself or call.lag):
            self._settle(call)  # or the state might be a bad one
        if call.is_released or not (call.has_donated() and interrupts.postpone()):
            return False
        if not (call.is_settled or call.lag):
            call.lag = 1
            call.prepare()
        if not (call.is_settled or call in self._backlog.of(call.thread)):
            self._queue(call)
        return True

    def drain(self, thread: threading.Thread, before: float = math.inf) -> None:
        unread = self._backlog.of(thread)
        catch_up(unread, sum(call.order > before for call in list(unread)), self._settle)

    def __del__(self) -> None:
        """A dropped function frees its arrays; but a failure that is still unread must be told."""
        for thread in self._backlog:
            if not self._backlog.is_healthy(thread):
                pending.drain_later(self.drain, thread)

    # Settling

    def _settle(self, call: Call) -> None:
        if call.is_settled:
            return
        start = time.perf_counter()
        passes = call.passes_screen()
        if self._waiting and (share := self._waiting.add(start)):
            self._say_what_waiting_costs(share, call)
        self.memory.note(call, passes=passes)
        if not passes:
            with undisturbed():
                failure = self._failure_of(call)
                if failure and call.lag and self.options.stops:
                    pending.drain_earlier(call.thread, call.order)  # the cause may be in those
                    if backlog.follows_from_a_stop(call, failure):
                        self._backlog.of(call.thread).clear()
                        return
                if failure:
                    self._fail(call, failure)
                    return
        else:
            self._note_finite(call)
        call.is_settled = True
        self.note_healthy(call.thread)
        if start > self._health_due:
            self._report_health(call)

    def _note_finite(self, call: Call) -> None:
        pass

    def _failure_of(self, call: Call) -> Failure | None:
        return call.failure()

    def _look_back(self, failure: Failure, call: Call) -> tuple[Past, Snapshot | None]:
        past, stable = self.memory.look_back(failure, call)
        if stable is not None and not self._sees_a_frameworks_arguments():
            step, restore = self.options.as_step(stable.number), stable.arguments
            past = dataclasses.replace(past, stable=lambda: (step, restore()))
        return past, stable

    def _fail(self, call: Call, failure: Failure) -> None:
        if self.options.stops:
            call.release_result()
            for later in self._backlog.get(call.thread, ()):
                later.release_result()
        past, stable = self._look_back(failure, call)
        outcome = Outcome("raise" if self.options.stops else "go on")
        if self.options.restores:
            with Contained() as restoring:
                outcome = self._restore(call, failure, past, stable)
            if restoring.reason:
                what = "skipped" if self.options.on_error == "skip" else "rolled back"
                outcome = Outcome("raise", refusal=f"Not {what}: {restoring.reason}")
            if self.options.on_error == "skip":
                outcome = self._counted(outcome, call.thread)
        call.is_settled = True
        self._failures += 1
        try:
            self.policy.respond(failure, past, outcome, fitting.fitted(self.options, call.roles))
        except BaseException as error:
            if self.options.stops or not isinstance(error, KeyboardInterrupt):
                backlog.note_stop(call.thread)
                self.memory.course_of(call.thread).note_stop(stable if past.rise else None)
                with Contained(), undisturbed():  # if the inputs are gone, the report says so
                    call.put_back(failure.recover())
            raise
        finally:
            if self.memory.note_spike(call, failure):
                self._skips.pop(call.thread, None)

    def _restore(
        self, call: Call, failure: Failure, past: Past, stable: Snapshot | None
    ) -> Outcome:
        if self.options.on_error == "skip":
            call.result = call.skipped(failure.recover)
            return Outcome("skip")
        course = self.memory.course_of(call.thread)
        number = rollback.roll_back(self.fn, call, failure, past, course, stable)
        unread = self._backlog.of(call.thread)
        while unread:  # they come after the failure, and have been taken back with it
            unread.pop().is_settled = True
        return Outcome("rollback", to_step=self.options.as_step(number))

    def _counted(self, outcome: Outcome, thread: threading.Thread | None) -> Outcome:
        if (skips := self._skips.pop(thread, 0)) >= self.options.max_skips:
            reason = f"max_skips={self.options.max_skips} steps in a row already were"
            return Outcome("raise", refusal=f"Not skipped: {reason}")
        if outcome.action == "skip":
            self._skips[thread] = skips + 1
        return outcome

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

    def note_healthy(self, thread: threading.Thread | None = None) -> None:
        self.policy.last_report = None
        if self._skips:
            self._skips.pop(thread, None)

    def record(self, step: int | None, checked: LeafTypes, sizes: Any) -> None:
        self.memory.note_sizes(step, checked, sizes)

    def respond(self, failure: Failure, options: Options) -> None:
        self._failures += 1
        outcome = Outcome("raise" if self.options.stops else "go on")
        if self.options.restores:
            outcome = self._counted(Outcome("skip"), None)
        self.policy.respond(failure, self.memory.look_back(failure, None)[0], outcome, options)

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
            **(self.memory.recorder.latest() if self.memory.recorder else {}),
        )
