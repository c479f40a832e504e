"""What happens after a failure: report it, keep the evidence, then raise, warn, skip or debug."""

import contextlib
import dataclasses
import pdb
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from nanguard._arrays import statistics
from nanguard._bundle import writer
from nanguard._diagnosis import kernels
from nanguard._diagnosis.investigate import Investigation
from nanguard._errors import Inputs, NumericalInstabilityException
from nanguard._events import emitting
from nanguard._options import Options
from nanguard._reporting import new_report
from nanguard._runners.call import Call
from nanguard._watch.repeats import Repeats
from nanguard.report import ArraySummary, Report


class Policy:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.repeats = Repeats(options)
        self.skips_in_a_row = 0
        self.last_report: Report | None = None

    def act(
        self,
        fn: Any,
        call: Call,
        arrays: tuple[ArraySummary, ...],
        step: Callable[[], int | None],
        history: Mapping[str, Any],
    ) -> None:
        """Report a failed call. Return only if the run goes on."""
        options = self.options
        why_not_skipped = self._why_not_skipped(call)
        stops = options.stops or why_not_skipped is not None
        skips = options.on_error == "skip" and not stops
        self.skips_in_a_row = self.skips_in_a_row + 1 if skips else 0
        symptoms = None if stops else _symptoms(call, arrays)
        if not stops and (fault := self.repeats.known(symptoms)):
            report = new_report(
                function=options.name, step=step(), arrays=arrays, reason=fault.reason
            )
            self.last_report = report
            self.repeats.count(fault, report, skips)
        else:
            if stops:
                call.release_result()
                self.repeats.drain()
            investigation = Investigation(fn, call, options, arrays)
            report = dataclasses.replace(investigation.run(step()), history=history)
            self.last_report = report
            birth = investigation.finding.birth
            operands = birth.operands if birth else []
            bundle = writer.save(fn, call, options, report, operands)
            event = "nanguard.skipped" if skips else "nanguard.failure"
            emitting.emit_report(event, report, options.logger, bundle=bundle)
            if stops:
                notes = [why_not_skipped, bundle and f"Crash bundle: {bundle}"]
                raise self._exception(call, report, operands, notes)
            self.repeats.add(symptoms, report)
        if callable(options.on_error):
            try:
                options.on_error(report)
            except BaseException:
                emitting.flush()
                raise

    def _why_not_skipped(self, call: Call) -> str | None:
        if self.options.on_error != "skip":
            return None
        if self.skips_in_a_row >= self.options.max_skips:
            return f"Not skipped: max_skips={self.options.max_skips} steps in a row already were."
        return call.why_not_restorable()

    def _exception(
        self, call: Call, report: Report, operands: list[Any], notes: list[str | None]
    ) -> NumericalInstabilityException:
        emitting.flush()
        error = NumericalInstabilityException(report, call.arguments_or_none())
        for note in filter(None, notes):
            error.add_note(note)
        if self.options.on_error == "debug" and all(map(_is_terminal, (sys.stdin, sys.stdout))):
            _debug(report, operands, error.inputs)
        return error


def _symptoms(call: Call, arrays: tuple[ArraySummary, ...]) -> Hashable:
    """What can be seen of a fault without a replay."""
    bad_inputs = None
    with contextlib.suppress(Exception):  # they only sharpen the picture
        inputs = call.selection.select(call.surviving_inputs())
        alive = [(path, leaf) for path, leaf in inputs if not statistics.is_deleted(leaf)]
        bad_inputs = tuple(path for path, leaf in alive if not kernels.is_finite(leaf))
    return tuple((a.path, bool(a.nan)) for a in arrays), bad_inputs, call.boundary_failure()


def _is_terminal(stream: Any) -> bool:
    return stream is not None and not stream.closed and stream.isatty()


def _debug(report: Report, operands: list[Any], inputs: Inputs | None) -> None:
    print(f"{report}\n\nAt hand: report, operands (the origin's), inputs (args, kwargs).")
    print("`continue` raises the exception.")
    pdb.set_trace()
    return  # the debugger stops here, with the three names in scope
