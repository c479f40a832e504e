"""For a step that `equinox.error_if` stopped before its screen could be read."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from nanguard._arrays import naming
from nanguard._arrays.predicates import is_deleted
from nanguard._errors import Inputs, NumericalInstabilityException
from nanguard._failure import Failure
from nanguard._inline import pending
from nanguard._runners.retracing import replay_of
from nanguard._trouble import Contained

if TYPE_CHECKING:
    from nanguard._watch.guard import Guard


def explain(error: Exception, guard: Guard, arguments: Inputs) -> None:
    """If a NaN or Inf led to the error, add the report to it."""
    report, options = None, guard.options
    with Contained("could not look for a NaN behind an error"):
        if any(map(is_deleted, naming.flatten(arguments)[0])):
            error.add_note("nanguard cannot look for a NaN behind this: the inputs are donated.")
            return
        failure = Failure(
            function=options.name,
            step=options.as_step(
                options.ask_step(arguments) if callable(options.step) else guard.calls
            ),
            arrays=(),
            recover=functools.cache(lambda: replay_of(guard.fn, arguments)),
            was_raised=True,
        )
        report = guard.policy.annotate(error, failure, options)
    if pending.diagnosing.get() and report:
        raise NumericalInstabilityException(report, arguments) from error
