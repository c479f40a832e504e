"""A failure in three values: what was seen, the run before it, and what was done about it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from nanguard._arrays.naming import NamedLeaves
from nanguard._arrays.scalars import Spike
from nanguard._errors import Inputs, Stable
from nanguard._program.trace import Trace
from nanguard._roles import Roles
from nanguard._trouble import Contained
from nanguard.report import ArraySummary, Frame


@dataclasses.dataclass(frozen=True, kw_only=True)
class Replay:
    """All that diagnosis, the bundle and a skip may know of the call that failed.

    Attributes:
        fn: The function that the user watched.
        load: Gives `inputs` and `arguments`. It may keep them, or fetch them from the host anew.
        trace: Gives the call's program, or raises `CannotReplay`.
        inputs_are_exact: False if donated inputs were rebuilt, and came out a little different.
        rerun: Runs the compiled step itself with some inputs replaced, by path, and gives its
            screen. None if that would do something twice, such as print.
        devices: Where `rerun` runs.
        known_roles: The call's `roles`, if its runner has worked them out.
    """

    fn: Callable[..., Any]
    load: Callable[[], tuple[NamedLeaves, Inputs | None]]
    trace: Callable[[], Trace]
    inputs_are_exact: bool = True
    rerun: Callable[[Mapping[str, Any]], np.ndarray] | None = None
    devices: str = ""
    known_roles: Roles | None = None

    @functools.cached_property
    def roles(self) -> Roles:
        return self.known_roles or Roles.of_trace(self.trace())

    @property
    def inputs(self) -> NamedLeaves:
        """The arrays as they were before the call, in the trace's order."""
        return self.load()[0]

    @property
    def arguments(self) -> Inputs | None:
        """The same as the caller passed them; None if only a framework's own were seen."""
        return self.load()[1]

    @property
    def values(self) -> list[Any]:
        return [leaf for _, leaf in self.inputs]


class Rise(NamedTuple):
    """A scalar or a leaf that ran away: its size before the `onset`, and at the `last_step`.

    `update_count` says how many updates the state had been through at the onset.
    """

    path: str
    onset: int
    before: float
    last_step: int
    after: float
    update_count: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Failure:
    """What was seen of one bad call, before any diagnosis. A runner or a check makes it.

    Attributes:
        arrays: The bad leaves that could still be looked at.
        recount: If some could not, it runs the step again and gives them all.
        flags: The screen's bits, which tell faults apart even then.
        recover: Gives the call's `Replay`, or raises `CannotReplay`. It may have to run earlier
            steps again, so it is lazy, and does that only once.
        boundary: The text of the check or `at=` boundary that failed; None if only results did.
        lane: Which lane of a `vmap` failed, in words.
        assertion: For a failed `check`, its values as text.
        bad_inputs: The arguments that were already bad. They help to tell faults apart.
        spike: Set if everything is finite, and a scalar is too high.
        was_raised: The step gave no results, because `equinox.error_if` stopped it.
        caller: For a library's own function, the user's line that called it.
    """

    function: str
    arrays: tuple[ArraySummary, ...]
    recover: Callable[[], Replay]
    recount: Callable[[], tuple[ArraySummary, ...]] | None = None
    flags: int = 0
    step: int | None = None
    boundary: str | None = None
    lane: str = ""
    assertion: str | None = None
    bad_inputs: tuple[str, ...] = ()
    spike: Spike | None = None
    was_raised: bool = False
    caller: Frame | None = None

    def recounted(self) -> "Failure":
        arrays: tuple[ArraySummary, ...] = ()
        with Contained():  # those that were seen still stand
            arrays = self.recount() if self.recount else ()
        return dataclasses.replace(self, arrays=arrays or self.arrays, recount=None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Past:
    """What the run's earlier calls add to a failure.

    Attributes:
        history: For `Report.history`.
        rise: What ran away in those calls, going by its curve.
        has_diverged: Tests whether the state now does worse than it did before that rise, on the
            same batch. It runs the step, or raises `CannotReplay`.
        stable: With `keep_stable`, gives a call from before the onset.
        may_have_state: False if no result has ever come back as an argument.
    """

    history: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    rise: Rise | None = None
    has_diverged: Callable[[], bool] = bool
    stable: Callable[[], Stable] | None = None
    may_have_state: bool = True


class Outcome(NamedTuple):
    """What becomes of the call that failed.

    Attributes:
        to_step: For a rollback, the step whose state was handed back.
        refusal: If it raises in spite of "skip" or "rollback", why the state was not put back.
    """

    action: Literal["raise", "go on", "skip", "rollback"]
    to_step: int | None = None
    refusal: str | None = None
