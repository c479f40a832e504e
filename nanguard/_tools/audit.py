"""`audit`: one call's ranges and errors, by source line."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from nanguard._arrays.screening import undisturbed
from nanguard._audit import accuracy, lines
from nanguard._audit.meter import Meter
from nanguard._audit.places import Places
from nanguard._audit.ports import Port
from nanguard._audit.result import Audit
from nanguard._errors import CannotReplay, UsageError
from nanguard._execution import retype
from nanguard._execution.budget import Budget
from nanguard._execution.executor import Session
from nanguard._program import capture
from nanguard._runners import fitting
from nanguard._trouble import hides_frames
from nanguard._watch import api, one_call
from nanguard._watch.wrapper import bare


@hides_frames
def audit(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Audit:
    """Find out how wrong a call's results are, which lines make them so, and what would overflow.

    Runs `fn` op by op, with no side effects and no donation, and again in wider floats. It also
    finds a NaN or Inf that never reaches the results. Print the audit for its conclusion and table.

    Example:
        >>> audit = nanguard.audit(loss, bfloat16_weights, batch)
        >>> audit.errors, [line.source for line in audit.widen], audit.errors_if_widened
    """
    one_call.require_runnable("audit", fn)
    options, call = api.options_of(fn), (bare(fn), (args, kwargs))
    with undisturbed():
        try:
            trace = capture.capture(*call)
            retype.imitate_dot_algorithms(trace.for_replay)
            meter = Meter(Session(Budget(math.inf)), Places(trace))
        except CannotReplay as error:
            raise UsageError(f"Cannot audit {options.name}: {error}.") from error
        selection = fitting.selection_for(options, trace)
        leaves = [leaf for _, leaf in capture.traced_inputs(fn, (args, kwargs))]
        inputs, results = list(map(jnp.asarray, trace.input_values(leaves))), dict[int, Any]()
        meter.stream(inputs, lambda i, x: trace.output_paths[i] and results.update({i: x}))
        is_finite = not selection.confirm((str(trace.output_paths[i]), results[i]) for i in results)
        found = accuracy.Accuracy(reason="a loop did not end")
        if not lines.endless_loops(meter):
            found = accuracy.measure(meter, call, inputs, results)
        return lines.audit_of(
            options.name, is_finite, meter, Port.of(trace.for_replay, call), found
        )
