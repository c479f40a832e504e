"""A fault that repeats is diagnosed once, and then counted."""

import dataclasses
import time
from collections.abc import Hashable

from nanguard._failure import Failure
from nanguard._inline import pending
from nanguard._options import Options
from nanguard._render import text
from nanguard.report import Report

_MOST_DIAGNOSES = 8
_MOST_STEPS_LISTED = 100
_LONGEST_SILENCE = 60.0  # seconds
_WRITTEN = ("bad_constant", "library_gave_up")


@dataclasses.dataclass(eq=False)
class Fault:
    """The failures that share one set of symptoms, and how many of them are yet to be logged."""

    options: Options
    first_step: int | None
    reason: str  # why a repeat's report has no origin
    cause: str = "unknown"  # of the first failure
    total: int = 1
    unlogged: int = 0
    steps: list[int | None] = dataclasses.field(default_factory=list)
    last_step: int | None = None
    skipped: bool = False
    logged_at: float = dataclasses.field(default_factory=time.monotonic)

    def log(self) -> None:
        self.options.emit(
            "nanguard.repeated",
            f"{self.unlogged} more {'skipped' if self.skipped else 'bad'} steps in "
            f"{self.options.name}, {self.total} in all: {self.reason}",
            step=self.last_step,
            count=self.unlogged,
            total=self.total,
            steps=self.steps,
            first_step=self.first_step,
            skipped=self.skipped,
            cause=self.cause,
        )
        self.unlogged, self.steps, self.logged_at = 0, [], time.monotonic()


class Repeats:
    """One function's faults, by what can be seen of each without a replay."""

    def __init__(self) -> None:
        self._faults: dict[Hashable, Fault] = {}
        self._diagnoses = 0

    def known(self, failure: Failure, options: Options, *, had_ended: bool) -> Fault | None:
        """The fault to count this failure under, or None if it should be diagnosed.

        A written NaN or Inf is code's way to say "failed", and must not hide an overflow in the
        same leaf. So if it `had_ended`, with a healthy call, it is diagnosed again.
        """
        fault = self._faults.get(_symptoms(failure))
        if self._diagnoses < _MOST_DIAGNOSES:
            return None if fault and had_ended and fault.cause in _WRITTEN else fault
        if fault:
            return fault
        reason = f"{_MOST_DIAGNOSES} faults have been diagnosed in this run; the rest are counted"
        return self._faults.setdefault(None, Fault(options, None, reason, total=0))

    def add(self, failure: Failure, report: Report, options: Options) -> None:
        self._diagnoses += 1
        earlier = text.one_line(report)
        reason = f"it has the symptoms of an earlier failure, so was not replayed ({earlier})"
        self._faults[_symptoms(failure)] = Fault(options, report.step, reason, report.cause)

    def count(self, fault: Fault, step: int | None, skipped: bool) -> None:
        fault.total += 1
        fault.unlogged += 1
        fault.last_step, fault.skipped = step, skipped
        if len(fault.steps) < _MOST_STEPS_LISTED:
            fault.steps.append(step)
        is_milestone = fault.total == 2 or str(fault.total).rstrip("0") == "1"  # 10, 100, ...
        if is_milestone or time.monotonic() - fault.logged_at > _LONGEST_SILENCE:
            fault.log()
        else:
            pending.drain_later(self.drain)

    def drain(self) -> None:
        for fault in list(self._faults.values()):
            if fault.unlogged:
                fault.log()


def _symptoms(failure: Failure) -> Hashable:
    arrays = tuple((array.path, bool(array.nan)) for array in failure.arrays)
    return arrays, failure.flags, failure.bad_inputs, failure.boundary, bool(failure.spike)
