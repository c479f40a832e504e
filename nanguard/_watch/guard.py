"""What happens around each call of a watched function, up to its dispatch."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax

from nanguard import _frameworks, _settings, _signals
from nanguard._compat import jits
from nanguard._errors import Inputs, NumericalInstabilityException
from nanguard._frameworks import equinox
from nanguard._inline import pending
from nanguard._options import Options
from nanguard._roles import Roles
from nanguard._runners import fusing, traced
from nanguard._runners.call import Call, LeafTypes, Runner
from nanguard._runners.fused import CannotFuse, FusedRunner
from nanguard._runners.plain import PlainRunner, Signatures
from nanguard._runners.unmatched import UnmatchedGlobs
from nanguard._trouble import Contained
from nanguard._watch import equinox_errors, guilty_line
from nanguard._watch.audits import Auditor
from nanguard._watch.listener import TracedCalls
from nanguard._watch.settling import Settler
from nanguard._watch.steps import StepLeaf
from nanguard._watch.turn import Turn

started: set[str] = set()  # the names of the functions that have been guarded


class Guard(Settler):
    """Runs one watched function: it picks the runner, and numbers the calls."""

    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        super().__init__(fn, options)
        self.step_leaf, self.auditor = StepLeaf(), Auditor(options)
        self._interprets = _settings.INTERPRET.read()
        self._runners: dict[bool, Runner] = {}  # by whether jit is disabled
        self._signatures: Signatures = {}
        self._unmatched, self._roles_seen = UnmatchedGlobs(options), weakref.WeakSet[Roles]()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not jits.is_top_level():
            if self.options.audit_every and not self.options.from_switch:
                message = f"{self.options.name} is not audited inside another function's trace. "
                self.warn_once("not_audited", f"{message}Put `audit_every` on the outermost jit.")
            return traced.call(self.fn, self.options, TracedCalls(self), (args, kwargs))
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
            turn.end(returns=False)()
            raise
        release = turn.end(returns=True)
        del turn  # to free its arrays takes time, in which a signal would find the state gone
        release()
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
        """Gives what the call returns."""
        try:
            call.visit, call.number = turn.visit, self.calls
            call.thread = threading.current_thread()
            if callable(self.options.step):
                call.number = turn.step
            elif self.options.step:
                call.number = self.step_leaf.number(call, turn.leaves, turn.step, self.calls)
            self.calls += 1
            if turn.audit is not None:
                with Contained():
                    self.auditor.tell(turn.audit, self.options.as_step(call.number))
            if turn.visit.lineage.undone and (state := turn.visit.undone(call.roles)):
                call.prepare()
                return call.result_with(state)
            self.runs.dispatched(call, turn.leaves)
            self._admit(call)
            self.settle_when_due(call, turn)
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

    def start(self, checked: LeafTypes, level: str = "info") -> None:
        if "started" not in self._said:
            self._said.add("started")
            started.add(self.options.name)
            message = f"Guarding {self.options.name}: {len(checked)} float leaves."
            self.options.emit("nanguard.started", message, level=level, leaves=len(checked))

    def check_globs(self, roles: Roles) -> None:
        self._unmatched.note(self.options.name, roles)
        self._unmatched.warn(self.options)

    def _say_not_fused(self, reason: str) -> None:
        message = f"{self.options.name} is screened after each call, which is slower. "
        self.warn_once("not_fused", f"{message}The screen could not be compiled into it: {reason}")
