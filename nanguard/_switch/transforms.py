"""Under the switch: `scan`, `grad`, `vmap` and their kin, where they are called with no jit."""

import dataclasses
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Hashable, Sequence
from types import FrameType
from typing import Any

import jax
from jax import lax

from nanguard import _frameworks
from nanguard._arrays import naming
from nanguard._errors import Inputs
from nanguard._switch.guard import LibraryGradGuard, SwitchGuard
from nanguard._switch.owners import Owner, caller, owner_of
from nanguard._switch.setup import Setup
from nanguard._trouble import hides_frames

# These call a function at once. The number is its place among their arguments.
CALLERS: dict[Any, int] = {
    **dict.fromkeys((lax.scan, lax.associative_scan, lax.map, jax.jvp), 0),
    **dict.fromkeys((lax.while_loop, lax.cond, lax.switch), 1),
    lax.fori_loop: 2,
}
_COND = lax.cond  # it takes a second function
_FUNCTION_KEYWORDS = ("f", "fn", "fun", "body_fun", "true_fun", "false_fun", "branches")
# These return a function.
TRANSFORMS = ("grad", "value_and_grad", "jacfwd", "jacrev", "jacobian", "hessian", "vmap")

# The setup for a function with this name, or None if it is not to be guarded just now.
SetupFor = Callable[[str], Setup | None]

_FUNCTIONS_NAMED = 3

# People write `jax.grad(f)(x)` anew in every iteration. So these go by where it is written, and by
# the code that it is given: a name would make one of all lambdas.
guards: dict[Hashable, SwitchGuard] = {}


def stand_ins(setup_for: SetupFor) -> dict[int, Callable[..., Any]]:
    """By the `id` of the function that each replaces."""
    callers = dict.fromkeys(CALLERS, _caller)
    transforms = {getattr(jax, name): _transform for name in TRANSFORMS}
    return {id(real): make(real, setup_for) for real, make in (callers | transforms).items()}


def _caller(real: Any, setup_for: SetupFor) -> Callable[..., Any]:
    @hides_frames
    @functools.wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        frame = sys._getframe(2)
        owner, position = owner_of(frame.f_code.co_filename), CALLERS[real]
        # A library's `while_loop` is a solver or a search, which deals with NaN itself.
        is_passed_over = owner == "jax" or (owner == "library" and real.__name__ != "scan")
        bodies = _functions_among(args[position : position + 1 + (real is _COND)], kwargs)
        if is_passed_over or not bodies:
            return real(*args, **kwargs)
        names = " or ".join(map(naming.name_of, bodies[:_FUNCTIONS_NAMED]))
        name, key = f"{real.__name__}({names})", _key(frame, bodies)
        return _call(real, (name, key), setup_for(name), (args, kwargs), owner, SwitchGuard)

    return call


def _functions_among(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    given = [*args, *(x for name, x in kwargs.items() if name in _FUNCTION_KEYWORDS)]
    lists = (x if type(x) in (list, tuple) else [x] for x in given)  # `switch` takes a list
    return list(filter(callable, itertools.chain(*lists)))


def _key(frame: FrameType, functions: Sequence[Any]) -> Hashable:
    codes = (getattr(inspect.unwrap(fn), "__code__", None) for fn in functions)
    return frame.f_code.co_filename, frame.f_lineno, *codes


def _transform(real: Any, setup_for: SetupFor) -> Callable[..., Any]:
    @functools.wraps(real)
    def transform(*args: Any, **kwargs: Any) -> Any:
        bare = real(*args, **kwargs)
        frame = caller(sys._getframe(1), _frameworks.transforms_for_its_caller)
        owner = owner_of(frame.f_code.co_filename)
        if owner == "jax" or (owner == "library" and real.__name__ == "vmap"):
            return bare
        make = LibraryGradGuard if owner == "library" else SwitchGuard
        name = f"{real.__name__}({naming.name_of(args[0] if args else bare)})"
        key = _key(frame, args[:1] or [bare])

        @hides_frames
        @functools.wraps(bare)
        def transformed(*args: Any, **kwargs: Any) -> Any:
            return _call(bare, (name, key), setup_for(name), (args, kwargs), owner, make)

        return transformed

    return transform


def _call(
    fn: Any,
    key: tuple[str, Hashable],
    setup: Setup | None,
    arguments: Inputs,
    owner: Owner,
    make: type[SwitchGuard],
) -> Any:
    args, kwargs = arguments
    if setup is None:
        return fn(*args, **kwargs)
    if key not in guards:
        # Nothing is donated, and nothing here is known to be state that a skip could restore.
        on_error = "raise" if setup.options.restores else setup.options.on_error
        changes: Any = {"keep_inputs": False, "lag": 0, "at": (), "history": 0, "state": None}
        changes |= {"keep_stable": False, "on_error": on_error, "name": key[0]}
        options = dataclasses.replace(setup.options, **changes)
        guards[key] = make(fn, options, setup.unmatched, in_library=owner == "library")
    guard = guards[key].for_function(fn)
    try:
        return guard(args, kwargs)
    finally:
        guards[key] = guard.for_function(print)  # any that keeps no arrays alive
