"""What happens after a failure: report it, keep a bundle, then raise, or go on."""

import pdb
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from nanguard._bundle import writer
from nanguard._diagnosis import investigate
from nanguard._errors import Inputs, NumericalInstabilityException
from nanguard._events import delivery
from nanguard._events.logs import is_terminal
from nanguard._failure import Failure
from nanguard._frameworks import equinox
from nanguard._options import Options
from nanguard._render import text
from nanguard._runs import history
from nanguard._trouble import Contained
from nanguard._watch.repeats import Fault, Repeats
from nanguard.report import Report

_RETRY = 2.0  # seconds. A call that comes later is a new run, such as the next cell of a notebook


class Policy:
    """The one place that reports and raises. It remembers one function's earlier failures."""

    def __init__(self) -> None:
        self.repeats = Repeats()
        self.skips_in_a_row: dict[threading.Thread | None, int] = {}
        self.interrupted_at = 0.0
        self.last_report: Report | None = None

    def respond(self, failure: Failure, options: Options) -> None:
        """Report a failure. Return only if the run goes on."""
        why_not = failure.why_not_skipped
        rolls_back = options.on_error == "rollback" and failure.thread is not None
        skipped = self.skips_in_a_row.pop(failure.thread, 0)
        if options.restores and not rolls_back and skipped >= options.max_skips:
            why_not = f"max_skips={options.max_skips} steps in a row already were"
        if options.stops or why_not is not None:
            why_not = why_not and f"Not {'rolled back' if rolls_back else 'skipped'}: {why_not}"
            self._raise(failure, options, why_not)
        skips = options.restores and not rolls_back
        if skips:
            self.skips_in_a_row[failure.thread] = skipped + 1
        # Each spike has rows of its own, and looking for them costs little.
        is_new_spike = failure.spike is not None and self.last_report is None
        fault = None if is_new_spike else self.repeats.known(failure, options)
        if rolls_back:
            report = self._diagnosed(failure, options, fault, "nanguard.rolled_back")
        elif fault:
            report = self.last_report = investigate.undiagnosed(failure, fault.reason)
            self.repeats.count(fault, report.step, skips)
        else:
            event = "nanguard.skipped" if skips else "nanguard.failure"
            report = self._diagnosed(failure, options, None, event)
        if callable(options.on_error):
            try:
                options.on_error(report)
            except BaseException:
                delivery.flush()
                raise

    def _diagnosed(
        self, failure: Failure, options: Options, known: Fault | None, event: str
    ) -> Report:
        """Log a failure that the run survives. One that is `known` is not replayed."""
        if known:
            report = investigate.undiagnosed(failure, known.reason)
            self._log(event, failure, options, report, None)
            return report
        report, operands, was_interrupted = investigate.diagnose(failure, options)
        self._log(event, failure, options, report, operands)
        if was_interrupted:
            raise KeyboardInterrupt
        self.repeats.add(failure, report, options)
        return report

    def _raise(self, failure: Failure, options: Options, why_not: str | None) -> NoReturn:
        report, operands, was_interrupted = investigate.diagnose(failure, options)
        bundle = self._log("nanguard.failure", failure, options, report, operands)
        error = NumericalInstabilityException(report, _arguments_of(failure))
        if failure.stable is not None:
            error._restore_stable = failure.stable
        if why_not:
            error.add_note(f"{why_not.removesuffix('.')}.")
        if error.inputs is not None and not failure.recover().inputs_are_exact:
            error.add_note(f"Not the exact last good state. {investigate.INEXACT}")
        if bundle:
            error.add_note(f"Crash bundle: {bundle}")
        delivery.flush()
        if options.on_error == "debug" and all(map(is_terminal, (sys.stdin, sys.stdout))):
            _debug(report, operands, error.inputs)
        self.interrupted_at = time.monotonic() if was_interrupted else 0.0
        raise error

    def _log(
        self,
        event: str,
        failure: Failure,
        options: Options,
        report: Report,
        operands: Sequence[Any] | None,
    ) -> str | None:
        """Gives the bundle's path. Without `operands` there was no replay, and there is none."""
        self.repeats.drain()
        self.last_report, message = report, text.one_line(report)
        bundle = None if operands is None else writer.save(failure, options, report, operands)
        fields = report.to_dict() | {"history": history.for_a_log(report.history), "bundle": bundle}
        if event == "nanguard.rolled_back":
            fields["to_step"] = failure.rolled_back_to
            message += f". Rolled back to the state of step {failure.rolled_back_to}."
        options.emit(event, message, **fields)
        return bundle

    def annotate(self, error: Exception, failure: Failure, options: Options) -> Report | None:
        """Add a report to the step's own exception, if a computed NaN or Inf led to it."""
        report, operands, was_interrupted = investigate.diagnose(failure, options)
        if was_interrupted:
            raise KeyboardInterrupt
        if report.origin is None:
            return None
        self._log("nanguard.failure", failure, options, report, operands)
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
