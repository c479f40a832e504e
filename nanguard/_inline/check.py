"""A check as data: what is traced into a program, and what the host receives when it fails."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nanguard._arrays import statistics
from nanguard._arrays.screening import Selection
from nanguard.report import ArraySummary

Lanes = tuple[tuple[bool, ...], ...]  # per operand and `vmap`, outermost first: is it batched?


@dataclasses.dataclass(frozen=True)
class Received:
    """What the host knows of a check that failed.

    Attributes:
        context: The check's text.
        arrays: Its bad values; for an assertion, all its values.
        assertion: An assertion's values as text, or None for any other check.
        extras: The operands that follow the values, for whoever made the check.
        lane: Which lane of a `vmap` failed first, in words.
        is_whole: False if each of several devices saw only its own part.
    """

    context: str
    arrays: tuple[ArraySummary, ...]
    assertion: str | None = None
    extras: Sequence[Any] = ()
    lane: str = ""
    is_whole: bool = True


@dataclasses.dataclass(eq=False, repr=False)
class Check:
    """The parameter of a check primitive, whose operands are a flag, the values, and extras.

    Attributes:
        paths: The names of the values.
        on_failure: Runs on the host where the flag is true, and raises if the run should stop.
        selection: Where Inf is legal. None for an assertion, whose values need not be bad.
        fatal: Whether a failure stops the run. An enclosing `watch` takes over only such checks.
        remarks: An assertion's values that are no arrays, as text.
    """

    context: str
    paths: Sequence[str]
    on_failure: Callable[[Received], None]
    selection: Selection | None
    fatal: bool = True
    remarks: Sequence[str] = ()

    def __repr__(self) -> str:
        return repr(self.context)

    def receive(self, lanes: Lanes, operands: Sequence[Any]) -> Received:
        """Read the operands in the first `vmap` lane that failed."""
        failed = np.asarray(operands[0])
        lane = statistics.unravel(int(failed.argmax()), failed.shape)
        values = [
            x[tuple(i for i, batched in zip(lane, levels, strict=True) if batched)] if lane else x
            for x, levels in zip(operands[1:], lanes[1:], strict=False)
        ]
        named, assertion = list(zip(self.paths, values, strict=False)), None
        if self.selection is None:
            arrays = tuple(statistics.summarize_leaf(*leaf) for leaf in named)
            shown = [f"{path} = {statistics.excerpt(value)}" for path, value in named]
            assertion = join(*shown, *self.remarks) or "none were given"
        else:
            arrays = self.selection.confirm(named)
        words = f"vmap index {', '.join(map(str, lane))}" if lane else ""
        return Received(self.context, arrays, assertion, values[len(named) :], words)


def join(*parts: str) -> str:
    return "; ".join(filter(None, parts))
