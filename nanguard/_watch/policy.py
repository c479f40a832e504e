"""What happens after a failure: report it, keep a bundle, then raise, or go on."""

import pdb
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from nanguard import _signals
from nanguard._bundle import writer
from nanguard._diagnosis import investigate
from nanguard._diagnosis.finding import INTERRUPTED_REASON
from nanguard._errors import Inputs, NumericalInstabilityException
from nanguard._events import delivery
from nanguard._events.logs import is_terminal
from nanguard._failure import Failure, Outcome, Past
from nanguard._frameworks import equinox
from nanguard._options import Options
from nanguard._render import text
from nanguard._runs import series
from nanguard._trouble import Contained
from nanguard._watch.repeats import Repeats
from nanguard.report import Report

_RETRY = 2.0  # seconds. A call that comes later is a new run, such as the next cell of a notebook
_EVENTS = {
    "raise": "nanguard.failure",
    "go on": "nanguard.failure",
    "skip": "nanguard.skipped",
    "rollback": "nanguard.rolled_back",
}


class _Case(NamedTuple):
    failure: Failure
    past: Past
    outcome: Outcome
    options: Options


class Policy:
    """Reports one function's failures, raises those that end the run, and counts repeats."""

    def __init__(self) -> None:
        self.repeats = Repeats()
        self.interrupted_at = 0.0
        self.last_report: Report | None = None

    def respond(self, failure: Failure, past: Past, outcome: Outcome, options: Options) -> None:
        """Report a failure. Return only if the run goes on."""
        case = _Case(failure, past, outcome, options)
        if outcome.action == "raise":
            self._raise(case)
        # Each spike has rows of its own, and looking for them costs little.
        had_ended = self.last_report is None
        is_new_spike = failure.spike is not None and had_ended
        if is_new_spike or not (fault := self.repeats.known(failure, options, had_ended=had_ended)):
            report, operands, was_interrupted, _ = self._diagnose(case)
            self._log(case, report, operands)
            if was_interrupted:
                raise KeyboardInterrupt
            self.repeats.add(failure, report, options)
        elif outcome.action == "rollback":
            self._log(case, report := investigate.undiagnosed(failure, past, fault.reason), None)
        else:
            report = self.last_report = investigate.undiagnosed(failure, past, fault.reason)
            self.repeats.count(fault, report.step, outcome.action == "skip")
        if callable(options.on_error):
            try:
                _signals.let_through()
                options.on_error(report)
            except BaseException:
                delivery.flush()
                raise

    def _diagnose(self, case: _Case) -> investigate.Diagnosis:
        failure, past, _, options = case
        try:
            return investigate.diagnose(failure, past, options)
        except BaseException:  # a signal's handler has raised, or is ending the process
            self._log(case, investigate.undiagnosed(failure, past, INTERRUPTED_REASON), None)
            delivery.flush()
            raise

    def _raise(self, case: _Case) -> NoReturn:
        failure, past, outcome, options = case
        report, operands, was_interrupted, _ = self._diagnose(case)
        bundle = self._log(case, report, operands)
        error = NumericalInstabilityException(report, _arguments_of(failure))
        if past.stable is not None:
            error._restore_stable = past.stable
        if outcome.refusal:
            error.add_note(f"{outcome.refusal.removesuffix('.')}.")
        if error.inputs is not None and not failure.recover().inputs_are_exact:
            error.add_note(f"Not the exact last good state. {investigate.INEXACT}")
        if bundle:
            error.add_note(f"Crash bundle: {bundle}")
        delivery.flush()
        if options.on_error == "debug" and all(map(is_terminal, (sys.stdin, sys.stdout))):
            _debug(report, operands, error.inputs)
        self.interrupted_at = time.monotonic() if was_interrupted else 0.0
        raise error

    def _log(self, case: _Case, report: Report, operands: Sequence[Any] | None) -> str | None:
        """Gives the bundle's path. Without `operands` there was no replay, and there is none."""
        failure, past, outcome, options = case
        self.repeats.drain()
        self.last_report, message = report, text.one_line(report)
        bundle = None if operands is None else writer.save(failure, past, options, report, operands)
        fields = report.to_dict() | {"history": series.for_a_log(report.history), "bundle": bundle}
        if outcome.action == "rollback":
            fields["to_step"] = outcome.to_step
            message += f". Rolled back to the state of step {outcome.to_step}."
        options.emit(_EVENTS[outcome.action], message, **fields)
        return bundle

    def annotate(self, error: Exception, failure: Failure, options: Options) -> Report | None:
        """Add a report to the step's own exception, if a computed NaN or Inf led to it."""
        report, operands, was_interrupted, ran_out = investigate.diagnose(failure, Past(), options)
        if was_interrupted:
            raise KeyboardInterrupt
        if report.origin is None:
            if ran_out:
                note = f"\nnanguard cannot tell if a NaN or Inf led to this: {report.reason}."
                equinox.add_note(error, note)
            return None
        self._log(_Case(failure, Past(), Outcome("raise"), options), report, operands)
        equinox.add_note(error, f"\nnanguard: {report}")
        delivery.flush()
        return report

    def raise_interrupt(self) -> None:
        """Ctrl-C gave a report and an exception. It must stop a loop that catches those too."""
        is_recent, self.interrupted_at = time.monotonic() - self.interrupted_at < _RETRY, 0.0
        if is_recent:
            raise KeyboardInterrupt


def _arguments_of(failure: Failure) -> Inputs | None:
    with Contained():  # the report has the reason
        return failure.recover().arguments
    return None


def _debug(report: Report, operands: Sequence[Any], inputs: Inputs | None) -> None:
    print(f"{report}\n\nAt hand: report, operands (the origin's), inputs (args, kwargs).")
    print("`continue` raises the exception.")
    pdb.set_trace()
    return  # the debugger stops here, with the three names in scope
