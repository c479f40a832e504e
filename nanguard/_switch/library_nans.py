"""A library's own functions try bad points on purpose. So their NaN gets a warning, and no more."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from nanguard._diagnosis import homes, investigate
from nanguard._failure import Failure, Past
from nanguard._options import Options
from nanguard._program import source_lines
from nanguard._render import text
from nanguard._runners.call import Call
from nanguard._trouble import Contained
from nanguard._watch.guard import Guard

_MOST_FAILURES = 16  # a function that keeps returning NaN means to, and each one costs time


class LibraryNans:
    """What one function has returned."""

    def __init__(self) -> None:
        self._count, self._has_warned = 0, False

    @property
    def are_usual(self) -> bool:
        return self._count >= _MOST_FAILURES

    def note(self, call: Call, failure: Failure, options: Options) -> None:
        """Remember where a NaN came from, and warn of the first that finite arguments made."""
        arrays = tuple(array for array in failure.arrays if array.nan)
        if not arrays or self.are_usual:
            return
        self._count += 1
        caller = None if call.lag else source_lines.users_caller()
        failure = dataclasses.replace(failure, arrays=arrays, caller=caller)
        options = dataclasses.replace(options, allow_inf=True)
        with Contained():  # without it, a later report ends at its argument
            homes.remember(failure, dict(call.outputs()))
        if not self._has_warned and _had_no_nan(failure, options):
            self._has_warned = True
            self._warn(failure, options)

    def _warn(self, failure: Failure, options: Options) -> None:
        report, _, was_interrupted, _ = investigate.diagnose(failure, Past(), options)
        homes.last_warning = report
        message = f"{text.one_line(report)}. A library may expect that, so the run goes on."
        options.emit("nanguard.warning", message, kind="library_nan", **report.to_dict())
        if was_interrupted:
            raise KeyboardInterrupt


def _had_no_nan(failure: Failure, options: Options) -> bool:
    with Contained():
        return options.selection.passes(failure.recover().inputs)
    return not failure.bad_inputs


class HelperGuard(Guard):
    """Screens a library's jit that runs no code of the user's and takes no gradient."""

    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        changes: Any = {"on_error": "warn", "allow_inf": True, "at": (), "spikes": (), "history": 0}
        changes |= {"keep_stable": False, "state": None, "step": None, "vet": None}
        super().__init__(fn, dataclasses.replace(options, **changes))
        self.nans = LibraryNans()

    def _admit(self, call: Call) -> None:
        call.prepare()

    def _report_health(self, call: Call) -> None:
        self._health_due = math.inf

    def _failure_of(self, call: Call) -> None:
        if failure := call.failure():
            self.nans.note(call, failure, self.options)
