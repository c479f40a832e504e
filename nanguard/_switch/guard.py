"""The guard of a function that nobody chose to watch, with all that it is exempt from."""

import copy
import dataclasses
import sys
from collections.abc import Callable
from typing import Any, Self

from nanguard._arrays import naming
from nanguard._errors import CannotReplay
from nanguard._failure import Failure, Outcome, Past
from nanguard._options import Options
from nanguard._program.ir import is_check
from nanguard._program.trace import Trace, holds
from nanguard._roles import Roles
from nanguard._runners import fitting
from nanguard._runners.call import Call, LeafTypes
from nanguard._runners.fused_call import FusedCall
from nanguard._runners.unmatched import UnmatchedGlobs
from nanguard._runs.recovery import Recovery
from nanguard._switch import owners
from nanguard._switch.inferred_options import OptionInference
from nanguard._switch.library_nans import LibraryNans
from nanguard._trouble import Contained
from nanguard._watch import guard

_CALLS_OF_A_TRAINING_STEP = 16


class OnlyAHelper(Exception):
    """A library's jit turned out to be its own business. Nothing has run."""


def _refuse_helpers(trace: Trace) -> None:
    if not (trace.runs_user_code_or_grad or holds(trace.jaxpr, is_check)):
        raise OnlyAHelper


class SwitchGuard(guard.Guard):
    """Passes over a library's own helpers, and over NaN or Inf that turns out to be meant."""

    def __init__(
        self,
        fn: Callable[..., Any],
        options: Options,
        unmatched: UnmatchedGlobs,
        *,
        in_library: bool,
    ) -> None:
        vet = _refuse_helpers if in_library else None
        super().__init__(fn, dataclasses.replace(options, vet=vet))
        self._in_library, file = in_library, naming.globals_of(fn).get("__file__") or ""
        self._inference = OptionInference(
            in_library=in_library or owners.owner_of(file) == "library"
        )
        self._nans = LibraryNans()
        self._unmatched = unmatched

    def for_function(self, fn: Callable[..., Any]) -> Self:
        """A guard that goes on from this one, for a function that is made anew for each call."""
        successor = copy.copy(self)
        successor.fn, successor._runners = fn, {}
        return successor

    def start(self, checked: LeafTypes, level: str = "info") -> None:
        # Nothing in the code shows that the switch is on, so its line must be seen.
        super().start(checked, level if self.options.name in guard.started else "warning")

    def check_globs(self, roles: Roles) -> None:
        self._unmatched.note(self.options.name, roles)  # a later function may yet match them

    def _admit(self, call: Call) -> None:
        self._inference.note_call(call)
        if isinstance(call, FusedCall) and call.skips_itself and call.is_first_of_its_signature:
            call.lag = 0  # it may show an Inf on purpose, and a late skip cannot be taken back
        if self._in_library and not isinstance(call, FusedCall):
            call.prepare()  # whether a library's `scan` is guarded shows only when it fails
        else:
            super()._admit(call)
            if self.calls == _CALLS_OF_A_TRAINING_STEP:
                self._say_what_is_unmatched(call)

    def _say_what_is_unmatched(self, call: Call) -> None:
        self._unmatched.warn(self.options)
        if self.options.spikes and not call.scalars.watched:
            message = f"spikes= matches no scalar result of {self.options.name}. It has: "
            message += ", ".join(call.scalars.paths) or "none"
            self.options.emit("nanguard.warning", message, kind="unchecked", leaves=[])

    def _note_finite(self, call: Call) -> None:
        self._inference.note_healthy(call)

    def _failure_of(self, call: Call) -> Failure | None:
        if (failure := call.failure()) is None or failure.spike:
            return failure
        if self._in_library and self._is_librarys_business(call, failure):
            self._nans.note(call, failure, self.options)
            return None
        guard.started.add(self.options.name)
        options = fitting.fitted(self.options, call.roles)
        remaining, learnt = self._inference.review(failure, call, options)
        if learnt is not options:
            exempt: Any = {"ignore": learnt.ignore, "allow_inf": learnt.allow_inf}
            self.options = dataclasses.replace(self.options, **exempt)
            self._runners.clear()
            self._signatures.clear()
        return remaining

    def _is_librarys_business(self, call: Call, failure: Failure) -> bool:
        with Contained():
            return not call.trace(failure.recover).runs_user_code_or_grad
        return False

    def _look_back(self, recovering: Recovery) -> Past:
        may_have_state = self._inference.state_detector.is_possible
        return dataclasses.replace(super()._look_back(recovering), may_have_state=may_have_state)

    def _restore(self, call: Call, recovering: Recovery, newest: Call | None) -> Outcome:
        if self._inference.state_detector.is_absent:
            if recovering.is_spike:  # an evaluation, which harms nothing and may be of a new model
                return Outcome("go on")
            reason = "no result has come back as an argument, so the function has no state"
            raise CannotReplay(reason)
        return super()._restore(call, recovering, newest)


class LibraryGradGuard(SwitchGuard):
    """For a derivative that a library takes with no jit around it, as many do at their start."""

    def _is_librarys_business(self, call: Call, failure: Failure) -> bool:
        if owners.a_library_tests_for_nan(sys._getframe()):
            return True
        with Contained():
            return not call.trace(failure.recover).runs_user_code
        return False
