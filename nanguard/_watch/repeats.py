"""A fault that repeats is diagnosed once, and then counted."""

import dataclasses
import time
from collections.abc import Hashable

from nanguard._events import emitting
from nanguard._inline import pending
from nanguard._options import Options
from nanguard._render import text
from nanguard.report import Report

_MOST_DIAGNOSES = 8
_MOST_STEPS_LISTED = 100
_LONGEST_SILENCE = 60.0  # seconds


@dataclasses.dataclass(eq=False)
class Fault:
    first: Report
    reason: str  # why a repeat's report has no origin
    total: int = 1
    unlogged: int = 0
    steps: list[int | None] = dataclasses.field(default_factory=list)
    last_step: int | None = None
    skipped: bool = False
    logged_at: float = dataclasses.field(default_factory=time.monotonic)


class Repeats:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._faults: dict[Hashable, Fault] = {}

    def known(self, symptoms: Hashable) -> Fault | None:
        """The fault to count this failure under, or None if it should be diagnosed."""
        if symptoms in self._faults or len(self._faults) < _MOST_DIAGNOSES:
            return self._faults.get(symptoms)
        reason = f"{_MOST_DIAGNOSES} faults have been diagnosed in this run; the rest are counted"
        return self._faults.setdefault(None, Fault(Report(), reason, total=0))

    def add(self, symptoms: Hashable, report: Report) -> None:
        earlier = text.one_line(report)
        reason = f"it has the symptoms of an earlier failure, so was not replayed ({earlier})"
        self._faults[symptoms] = Fault(report, reason)

    def count(self, fault: Fault, report: Report, skipped: bool) -> None:
        fault.total += 1
        fault.unlogged += 1
        fault.last_step, fault.skipped = report.step, skipped
        if len(fault.steps) < _MOST_STEPS_LISTED:
            fault.steps.append(report.step)
        is_milestone = fault.total == 2 or str(fault.total).rstrip("0") == "1"  # 10, 100, ...
        if is_milestone or time.monotonic() - fault.logged_at > _LONGEST_SILENCE:
            self._log(fault)
        else:
            pending.drain_later(self)

    def drain(self) -> None:
        for fault in self._faults.values():
            if fault.unlogged:
                self._log(fault)

    def _log(self, fault: Fault) -> None:
        name = str(self._options.name)
        outcome = "skipped" if fault.skipped else "bad"
        emitting.emit(
            "nanguard.repeated",
            f"{fault.unlogged} more {outcome} steps in {name}, {fault.total} in all: "
            + fault.reason,
            function=name,
            step=fault.last_step,
            logger=self._options.logger,
            count=fault.unlogged,
            total=fault.total,
            steps=fault.steps,
            first_step=fault.first.step,
            skipped=fault.skipped,
        )
        fault.unlogged, fault.steps, fault.logged_at = 0, [], time.monotonic()
