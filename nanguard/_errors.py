"""nanguard's exceptions."""

from __future__ import annotations

import difflib
import functools
import importlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nanguard.report import Report

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
Stable = tuple[int | None, Inputs]


class NanguardError(Exception):
    """The base of every exception that nanguard raises."""

    __module__ = "nanguard"


class NumericalInstabilityException(NanguardError, FloatingPointError):
    """A checked value held NaN or Inf.

    Attributes:
        report: What went wrong, and where. It survives pickling.
        inputs: The failing call's `(args, kwargs)`, or None if they are gone.
    """

    __module__ = "nanguard"

    def __init__(self, report: Report, inputs: Inputs | None = None) -> None:
        super().__init__(str(report))
        self.report = report
        self.inputs = inputs
        self._restore_stable: Callable[[], Stable | None] = lambda: None

    @functools.cached_property
    def stable(self) -> Stable | None:
        """With `keep_stable`: the step and the `(args, kwargs)` of a call before the onset."""
        return self._restore_stable()  # only now does it take room on the device

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report,)  # inputs may be huge, and live on a device


class UsageError(NanguardError, ValueError, TypeError):
    """nanguard was given something that it cannot use; the message says what to do."""


class BundleError(NanguardError, ValueError):
    """A crash bundle cannot be opened or replayed."""


class MissingExtraError(NanguardError, ImportError):
    """An optional dependency is not installed."""


class StaticAssertionError(NanguardError, AssertionError):
    """The condition of a `static_assert` was false."""


class CannotReplay(NanguardError):
    """Diagnosis cannot go on; the message becomes the report's `reason`."""


class LibraryReadsValues(CannotReplay):
    """A plain function cannot be traced, for a reason that the user cannot mend."""


def nearest(word: str, choices: Iterable[str], most: int = 5) -> str:
    """List the choices that look most like `word`, for an error message."""
    choices = list(dict.fromkeys(choices))
    listed = ", ".join(difflib.get_close_matches(word, choices, n=most, cutoff=0.0))
    more = f" (and {len(choices) - most} more)" if len(choices) > most else ""
    return (listed or "none") + more


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}. Install it, or nanguard's `{extra}` extra."
        ) from error
