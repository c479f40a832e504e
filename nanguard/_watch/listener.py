"""The guard's end of calls inside someone else's trace, which reach the host by callbacks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nanguard._failure import Failure, Outcome
from nanguard._options import Options
from nanguard._roles import Roles
from nanguard._runners.call import LeafTypes
from nanguard._runs import recovery
from nanguard._runs.run import Setbacks
from nanguard._trouble import Contained

if TYPE_CHECKING:
    from nanguard._watch.guard import Guard


class TracedCalls:
    """A `Listener`. Such calls cannot be told apart, so they are all one run."""

    def __init__(self, guard: Guard) -> None:
        self._guard, self._run = guard, guard.runs.traced

    def start(self, checked: LeafTypes, roles: Roles) -> None:
        self._guard.start(checked)
        self._guard.check_globs(roles)

    def warn_once(self, kind: str, message: str) -> None:
        self._guard.warn_once(kind, message)

    def note_healthy(self) -> None:
        self._guard.policy.last_report = None
        self._run.setbacks = Setbacks(self._guard.options)

    def record(self, step: int | None, checked: LeafTypes, sizes: Any) -> None:
        run = self._run
        run.update_count += 1
        self._guard.runs.note_sizes(run, run.update_count, step, checked, sizes)

    def respond(self, failure: Failure, options: Options) -> None:
        self._guard.failures += 1
        run, outcome = self._run, Outcome("raise" if options.stops else "go on")
        if options.restores:
            with Contained() as skipping:
                run.setbacks.count_skip(recovery.SKIPPED_IN_A_ROW)
            refusal = skipping.reason and f"Not skipped: {skipping.reason}"
            outcome = Outcome("raise", refusal=refusal) if refusal else Outcome("skip")
        self._guard.policy.respond(
            failure, recovery.past_of_traced_calls(run, options), outcome, options
        )
