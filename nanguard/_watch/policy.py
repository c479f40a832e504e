"""What happens after a failure: report it, keep a bundle, then raise, warn, skip or debug."""

import pdb
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

from nanguard._bundle import writer
from nanguard._diagnosis import investigate
from nanguard._errors import Inputs, NumericalInstabilityException
from nanguard._events import delivery
from nanguard._events.logs import is_terminal
from nanguard._failure import Failure
from nanguard._frameworks import equinox
from nanguard._options import Options
from nanguard._render import text
from nanguard._trouble import Contained
from nanguard._watch.repeats import Repeats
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
        why_not_skipped = failure.why_not_skipped
        skipped = self.skips_in_a_row.pop(failure.thread, 0)
        if options.on_error == "skip" and skipped >= options.max_skips:
            why_not_skipped = f"max_skips={options.max_skips} steps in a row already were"
        stops = options.stops or why_not_skipped is not None
        skips = options.on_error == "skip" and not stops
        if skips:
            self.skips_in_a_row[failure.thread] = skipped + 1
        if not stops and (fault := self.repeats.known(failure, options)):
            report = self.last_report = investigate.undiagnosed(failure, fault.reason)
            self.repeats.count(fault, report.step, skips)
        else:
            self.repeats.drain()
            report, operands, was_interrupted = investigate.diagnose(failure, options)
            self.last_report = report
            bundle = writer.save(failure, options, report, operands)
            event = "nanguard.skipped" if skips else "nanguard.failure"
            options.emit(event, text.one_line(report), **report.to_dict(), bundle=bundle)
            if stops:
                error = NumericalInstabilityException(report, _arguments_of(failure))
                if why_not_skipped:
                    error.add_note(f"Not skipped: {why_not_skipped.removesuffix('.')}.")
                if error.inputs is not None and not failure.recover().inputs_are_exact:
                    error.add_note(f"Not the exact last good state. {investigate.INEXACT}")
                if bundle:
                    error.add_note(f"Crash bundle: {bundle}")
                delivery.flush()
                if options.on_error == "debug" and all(map(is_terminal, (sys.stdin, sys.stdout))):
                    _debug(report, operands, error.inputs)
                self.interrupted_at = time.monotonic() if was_interrupted else 0.0
                raise error
            if was_interrupted:
                raise KeyboardInterrupt
            self.repeats.add(failure, report, options)
        if callable(options.on_error):
            try:
                options.on_error(report)
            except BaseException:
                delivery.flush()
                raise

    def annotate(self, error: Exception, failure: Failure, options: Options) -> Report | None:
        """Add a report to the step's own exception, if a computed NaN or Inf led to it."""
        report, operands, was_interrupted = investigate.diagnose(failure, options)
        if was_interrupted:
            raise KeyboardInterrupt
        if report.origin is None:
            return None
        self.last_report = report
        bundle = writer.save(failure, options, report, operands)
        options.emit("nanguard.failure", text.one_line(report), **report.to_dict(), bundle=bundle)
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
