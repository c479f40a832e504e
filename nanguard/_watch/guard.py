"""The loop around a top-level call: run, read the screen (now or late), and act on a failure."""

import collections
import dataclasses
import functools
import time
from typing import Any

import jax
import jax.numpy as jnp

from nanguard._arrays import naming, state, statistics
from nanguard._diagnosis.blame import brief, undisturbed
from nanguard._diagnosis.investigate import Investigation
from nanguard._errors import Inputs, NanguardError, NumericalInstabilityException, UsageError
from nanguard._events import emitting
from nanguard._inline import pending
from nanguard._runners.call import Call
from nanguard._runners.fused import FusedRunner
from nanguard._runners.plain import PlainRunner
from nanguard._watch import history
from nanguard._watch.policy import Policy
from nanguard.report import ArraySummary

_HEALTH_INTERVAL = 10.0  # seconds

started: set[str] = set()  # the names of the functions that have been guarded


class Guard:
    """`fn` is what the user watches; the screen is fused into `jitted`, if that is given."""

    def __init__(self, fn: Any, policy: Policy, jitted: Any = None, function: Any = None) -> None:
        self.fn = fn
        self.policy = policy
        self.options = options = policy.options
        self.runner: FusedRunner | PlainRunner
        if jitted is None:
            self.runner = PlainRunner(fn, options, self._on_trace)
        else:
            self.runner = FusedRunner(jitted, function, options, self._on_trace)
        # `step=` runs only after a failure, if by then it would still give the same answer.
        answer_lasts = self.runner.inputs_outlive_call and not (options.lag or options.history)
        self.numbers_early = options.step is not None and not answer_lasts
        self.recorder = history.Recorder(options) if options.history else None
        self.unread: collections.deque[Call] = collections.deque()
        self.calls = self.failures = 0
        self.started = False
        self.health_due = 0.0

    def __call__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], outer: Inputs | None = None
    ) -> Any:
        """`outer` holds the caller's arguments, if a framework has turned them into `args`."""
        number = self._ask_number(outer or (args, kwargs)) if self.numbers_early else self.calls
        try:
            try:
                call: Call = self.runner(args, kwargs)
            except Exception as error:
                if not self._may_be_our_fault(error):
                    raise
                call = self._call_unfused(args, kwargs, error)
            self.calls += 1
            call.number = number
            if outer is not None:
                call.outer = self.fn, outer
            if not self.options.lag:
                return self._settle(call)
            self.unread.append(call)
            pending.drain_later(self)
            if len(self.unread) > self.options.lag:
                self._settle(self.unread.popleft())
            return call.result
        except NumericalInstabilityException as error:
            self.policy.last_report = error.report
            self.unread.clear()  # those calls started from the bad state
            raise
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            pending.raise_if_ours(error)
            raise

    def _may_be_our_fault(self, error: Exception) -> bool:
        if not (isinstance(self.runner, FusedRunner) and self.runner.unproven):
            return False
        self.runner.unproven = False
        return not isinstance(error, NanguardError | jax.errors.JaxRuntimeError)

    def _call_unfused(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception
    ) -> Call:
        """If the bare step works where the fused one did not, screen after the call from now on."""
        assert isinstance(self.runner, FusedRunner)
        runner = PlainRunner(self.runner.jitted, self.options, self._on_trace)
        call, self.runner = runner(args, kwargs), runner
        self.numbers_early = self.options.step is not None
        message = f"{self.options.name} is screened after each call, which is slower: compiling "
        message += f"the screen into it failed with {brief(error)}"
        self._emit("nanguard.warning", message, None, kind="not_fused")
        return call

    def drain(self) -> None:
        unread, self.unread = self.unread, collections.deque()
        for call in unread:
            self._settle(call)

    def _settle(self, call: Call) -> Any:
        healthy = call.is_healthy()
        if self.recorder is not None:
            self.recorder.add(self._number(call), *call.sizes())
        if pending.failures:
            pending.raise_unnoticed()
        if not healthy:
            with undisturbed():
                arrays = self._confirm(call)
                if arrays is not None:
                    return self._fail(call, arrays)
        self.policy.last_report, self.policy.skips_in_a_row = None, 0
        if time.monotonic() > self.health_due:
            self._report_health(call)
        return call.result

    def _confirm(self, call: Call) -> tuple[ArraySummary, ...] | None:
        """The bad outputs, or None if the call did not fail after all."""
        try:
            outputs = call.outputs()
            arrays = call.selection.confirm(outputs)
        except Exception:  # the investigation meets the same obstacle, and reports it
            return ()
        if self.options.from_switch:
            arrays = self._tolerate_given_inf(call, arrays)
        unseen = any(statistics.is_deleted(leaf) for _, leaf in outputs) or call.was_rerun
        return arrays if arrays or unseen or call.boundary_failure() else None

    def _fail(self, call: Call, arrays: tuple[ArraySummary, ...]) -> Any:
        self.failures += 1
        series = self.recorder.series() if self.recorder else {}
        self.policy.act(self.fn, call, arrays, functools.partial(self._number, call), series)
        if self.options.on_error != "skip":
            return call.result
        inputs, outputs = dict(call.surviving_inputs()) | dict(call.inputs()), dict(call.outputs())
        pairs = state.match(list(inputs.items()), list(outputs.items()), self.options.state)
        return call.result_with(state.restored(pairs, inputs, outputs))

    def _tolerate_given_inf(
        self, call: Call, arrays: tuple[ArraySummary, ...]
    ) -> tuple[ArraySummary, ...]:
        """Under the global switch nobody can pass `allow_inf`, so an Inf on purpose is learnt."""
        legal: list[str] = []
        for array in arrays:
            if array.nan:
                continue
            finding = Investigation(self.fn, call, self.options, (array,)).inf_was_given()
            if finding is None:
                break
            legal.append(array.path)
            if finding.origin and finding.origin.input:
                legal.append(finding.origin.input)
        if legal:
            allowed = (*(self.options.allow_inf or ()), *legal)  # type: ignore[misc]
            self.options = self.policy.options = dataclasses.replace(
                self.options, allow_inf=allowed
            )
            self.runner.configure(self.options)
            self._emit(
                "nanguard.warning",
                f"{', '.join(legal[:3])} of {self.options.name} holds an Inf that no arithmetic "
                "made. It is screened for NaN only from now on.",
                self._number(call),
                kind="inf_allowed",
                leaves=legal,
            )
        return tuple(array for array in arrays if array.path not in legal)

    def _on_trace(self, inputs: naming.NamedLeaves, outputs: naming.NamedLeaves) -> None:
        """Refuse options that do not fit this signature, before it has run."""
        if self.options.on_error == "skip":
            try:
                state.match(inputs, outputs, self.options.state)
            except UsageError:
                if not self.options.from_switch:
                    raise
                # The switch also meets functions that have no state, such as an evaluation.
                self.options = dataclasses.replace(self.options, on_error="raise")
                self.policy.options = self.options
        if not self.started:
            self.options.check_globs([path for path, _ in inputs], [path for path, _ in outputs])
            self.started = True
            count = len(self.options.selection.select(outputs))
            message = f"Guarding {self.options.name}: {count} float leaves."
            # Nothing in the code shows that the switch is on, so its line must be seen.
            is_news = self.options.from_switch and self.options.name not in started
            started.add(str(self.options.name))
            level = "warning" if is_news else "info"
            self._emit("nanguard.started", message, None, level=level, leaves=count)

    def _ask_number(self, arguments: Inputs) -> Any:
        assert self.options.step is not None
        try:
            number = self.options.step(*arguments[0], **arguments[1])
            return jnp.copy(number) if isinstance(number, jax.Array) else number  # if donated
        except Exception as error:
            return error

    def _number(self, call: Call) -> int | None:
        number = call.number
        if self.options.step is not None and not self.numbers_early:
            arguments = call.arguments_or_none()
            number = None if arguments is None else self._ask_number(arguments)
        return self.options.as_step(number)

    def _report_health(self, call: Call) -> None:
        self.health_due = time.monotonic() + _HEALTH_INTERVAL
        knows_step = self.options.step is None or self.numbers_early
        self._emit(
            "nanguard.health",
            f"{self.options.name}: {self.calls} calls, {self.failures} bad.",
            self._number(call) if knows_step else None,
            calls=self.calls,
            failures=self.failures,
            **(self.recorder.latest() if self.recorder else {}),
        )

    def _emit(self, event: str, message: str, step: int | None, **fields: Any) -> None:
        name, logger = str(self.options.name), self.options.logger
        emitting.emit(event, message, function=name, step=step, logger=logger, **fields)
