"""Under the switch: `scan`, `grad`, `vmap` and their kin, where the user calls them with no jit."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from nanguard import _frameworks
from nanguard._arrays import naming
from nanguard._options import Options
from nanguard._program import source_lines
from nanguard._trouble import hides_frames
from nanguard._watch.guard import Guard

# These call a function at once. The number is its place among their arguments.
CALLERS: dict[Any, int] = {
    **dict.fromkeys((lax.scan, lax.associative_scan, lax.map, jax.jvp), 0),
    **dict.fromkeys((lax.while_loop, lax.cond, lax.switch), 1),
    lax.fori_loop: 2,
}
# These return a function.
TRANSFORMS = ("grad", "value_and_grad", "jacfwd", "jacrev", "jacobian", "hessian", "vmap")

# The options for a function with this name, or None if it is not to be guarded just now.
OptionsFor = Callable[[str], Options | None]

guards: dict[str, Guard] = {}  # by name: people write `jax.grad(f)(x)` anew in every iteration


def stand_ins(options_for: OptionsFor) -> dict[int, Callable[..., Any]]:
    """By the `id` of the function that each replaces."""
    callers = dict.fromkeys(CALLERS, _caller)
    transforms = {getattr(jax, name): _transform for name in TRANSFORMS}
    return {id(real): make(real, options_for) for real, make in (callers | transforms).items()}


def _caller(real: Any, options_for: OptionsFor) -> Callable[..., Any]:
    @hides_frames
    @functools.wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        caller, position = sys._getframe(2).f_code.co_filename, CALLERS[real]
        in_library = source_lines.is_installed_file(caller)
        # A library's `while_loop` is a solver or a search, which deals with NaN itself.
        is_passed_over = in_library and (
            real.__name__ != "scan" or source_lines.is_jax_file(caller)
        )
        given = [*args[position : position + 1], *kwargs.values()]
        # `switch` takes a list of them.
        firsts = (x[0] if type(x) in (list, tuple) and x else x for x in given)
        bodies = list(filter(callable, firsts))
        if is_passed_over or not bodies:
            return real(*args, **kwargs)
        options = options_for(f"{real.__name__}({naming.name_of(bodies[0])})")
        return _call(
            real, options and dataclasses.replace(options, in_library=in_library), args, kwargs
        )

    return call


def _transform(real: Any, options_for: OptionsFor) -> Callable[..., Any]:
    @functools.wraps(real)
    def transform(*args: Any, **kwargs: Any) -> Any:
        bare = real(*args, **kwargs)
        frame = sys._getframe(1)
        while frame.f_back and _frameworks.transforms_for_its_caller(
            frame.f_globals.get("__name__", "")
        ):
            frame = frame.f_back
        if source_lines.is_installed_file(frame.f_code.co_filename):
            return bare
        name = f"{real.__name__}({naming.name_of(args[0] if args else bare)})"

        @hides_frames
        @functools.wraps(bare)
        def transformed(*args: Any, **kwargs: Any) -> Any:
            return _call(bare, options_for(name), args, kwargs)

        return transformed

    return transform


def _call(fn: Any, options: Options | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if options is None:
        return fn(*args, **kwargs)
    if options.name not in guards:
        # Nothing is donated, and nothing here is known to be state that a skip could restore.
        on_error = "raise" if options.restores else options.on_error
        changes: Any = {"keep_inputs": False, "lag": 0, "at": (), "history": 0, "state": None}
        changes |= {"keep_stable": False}
        guards[options.name] = Guard(fn, dataclasses.replace(options, on_error=on_error, **changes))
    guard = guards[options.name].for_function(fn)
    try:
        return guard(args, kwargs)
    finally:
        guards[options.name] = guard.for_function(print)  # any that keeps no arrays alive
