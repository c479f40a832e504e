"""Diagnoses one call and leaves no mark: it logs nothing, and uses nothing up."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nanguard._arrays import naming
from nanguard._arrays.predicates import copy_of
from nanguard._compat import jits
from nanguard._errors import Inputs, NumericalInstabilityException, UsageError
from nanguard._events import emitting
from nanguard._frameworks import nnx
from nanguard._inline import pending
from nanguard._options import Options
from nanguard._watch.guard import Guard
from nanguard.report import Report


def require_runnable(asker: str, fn: object) -> None:
    """For a tool that runs the function on real values."""
    if not jits.is_top_level():
        raise UsageError(f"{asker} runs the function. Call it outside jit, grad and vmap.")
    if not callable(fn):
        raise UsageError(f"{asker} needs a function, and got {type(fn).__name__}.")


def report_of(fn: Callable[..., Any], options: Options, arguments: Inputs) -> Report | None:
    token = pending.diagnosing.set(True)
    try:
        with emitting.muted():
            guard_like(Guard(fn, options))(*copied(arguments))
    except NumericalInstabilityException as error:
        step = error.report.step if options.step else None
        return dataclasses.replace(error.report, step=step, history={})
    finally:
        pending.diagnosing.reset(token)
    return None


def guard_like(guard: Guard) -> Guard:
    """A guard that raises at once, and shares no counts or unread calls with this one."""
    changes: Any = {"on_error": "raise", "state": None, "lag": 0, "history": 0, "bundle_dir": None}
    changes |= {"spikes": (), "keep_stable": False, "audit_every": 0}
    return Guard(guard.fn, dataclasses.replace(guard.options, **changes))


def copied(arguments: Inputs) -> Inputs:
    """The function may donate its arguments, or write to them."""
    leaves, tree = naming.flatten(nnx.with_own_variables(arguments), whole_variables=True)
    return tree.unflatten(map(_copy, leaves))


def _copy(leaf: Any) -> Any:
    if naming.is_nnx_variable(leaf):  # a clone already, which may stand in several places
        leaf.set_value(jax.tree.map(_copy, leaf.get_value()))
    elif isinstance(leaf, jax.Ref):
        return jax.new_ref(jnp.copy(leaf[...]))
    return copy_of(leaf)
