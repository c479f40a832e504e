"""One call of a watched function, as investigation and the policies see it."""

import abc
import math
from collections.abc import Mapping, Sequence
from typing import Any

from nanguard._arrays import naming, screening
from nanguard._errors import Inputs
from nanguard._program.interpreter import evaluate
from nanguard._program.trace import Trace


class Call(abc.ABC):
    """Making one must cost next to nothing; most methods run only after a failure."""

    result: Any
    screens: Sequence[Any] = ()
    number: Any = None  # the step, or a scalar that holds it
    # The watched function and the caller's arguments, if a framework stands in between.
    outer: tuple[Any, Inputs] | None = None
    note = ""  # for the report's context
    inputs_are_exact = True
    was_rerun = False  # whether `outputs` come from a second run

    def is_healthy(self) -> bool:
        """False sends the call on to be confirmed leaf by leaf."""
        return math.isfinite(screening.total(self.screens))

    @property
    @abc.abstractmethod
    def selection(self) -> screening.Selection: ...

    @abc.abstractmethod
    def sizes(self) -> tuple[Sequence[tuple[str, Any]], Any]:
        """For `history`: the checked leaves' paths and dtypes, and `history.measure` of them."""

    @abc.abstractmethod
    def outputs(self) -> naming.NamedLeaves:
        """What the call returned or changed."""

    @abc.abstractmethod
    def inputs(self) -> naming.NamedLeaves:
        """The arrays as they were before the call, in the trace's order; or `CannotReplay`."""

    @abc.abstractmethod
    def surviving_inputs(self) -> naming.NamedLeaves:
        """The inputs that can be had without work."""

    @abc.abstractmethod
    def arguments(self) -> Inputs | None:
        """`inputs` as the caller passed them."""

    @abc.abstractmethod
    def trace(self) -> Trace: ...

    @abc.abstractmethod
    def result_with(self, replacements: Mapping[str, Any]) -> Any:
        """The result with some outputs replaced, by path. What was changed in place is reset."""

    @abc.abstractmethod
    def boundary_failure(self) -> str | None:
        """The name of the boundary that failed, if one did."""

    def is_finite_with(self, replacements: Mapping[str, Any]) -> bool:
        """Run again with some inputs replaced, by path, and no effects."""
        trace = self.trace()
        inputs = [replacements.get(path, leaf) for path, leaf in self.inputs()]
        outputs = zip(trace.output_paths, evaluate(trace.for_replay, inputs), strict=True)
        return self.selection.passes(outputs)

    def arguments_or_none(self) -> Inputs | None:
        try:
            return self.arguments()
        except Exception:  # the report has the reason
            return None

    def why_not_restorable(self) -> str | None:
        try:
            self.inputs()
        except Exception as error:
            return f"Not skipped: {error}."
        return None

    def confirm_repeatable(self) -> None:  # noqa: B027
        """Raise `NotReproducible` if the step is finite when it runs again."""

    def release_result(self) -> None:
        """Free the bad outputs, to make room for the replay."""
        self.result = None
