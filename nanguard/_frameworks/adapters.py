"""`nnx.jit` and `equinox.filter_jit` each wrap a `jax.jit`. The guard takes that one's place.

Its arguments are then the framework's own, so an adapter gives their leaves the user's names.
Neither framework is imported here unless the user's function comes from it.
"""

import collections
import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

from nanguard import _compat
from nanguard._arrays import naming
from nanguard._errors import Inputs

# Runs the jitted function, given all its arguments and just the traced ones. Returns the result,
# and the paths of the traced leaves and of the result's.
Named = tuple[Any, Sequence[str], Sequence[str | None]]
Namer = Callable[[Any, Inputs, Inputs], Named]


def inner_jit(fn: Any) -> Any:
    """The `jax.jit` inside a framework's wrapper, or None if `fn` is no such wrapper."""
    inner = getattr(fn, _slot(fn), None) if _slot(fn) else None
    inner = getattr(inner, "__nanguard_bare__", inner)
    return inner if _compat.is_jitted(inner) else None


def with_inner_jit(wrapper: Any, make: Callable[[Any], Callable[..., Any]]) -> Any:
    """Copy a wrapper, with `make(function to jit)` in place of its `jax.jit`."""
    clone, function = copy.copy(wrapper), _compat.jit_settings(inner_jit(wrapper)).function
    if hasattr(function, "ctxtag"):  # NNX pairs the two halves of a call by the wrapper's identity
        function = copy.copy(function)
        function.ctxtag = clone
    object.__setattr__(clone, _slot(wrapper), make(function))
    return clone


def is_internal(function: Any) -> bool:
    """Whether this is the function that a framework hands to `jax.jit`."""
    return namer(function) is not _name_plain


def namer(function: Any) -> Namer:
    if type(function).__module__.startswith("flax.nnx.") and hasattr(function, "f"):
        return _name_nnx
    if getattr(function, "__module__", None) == "equinox._jit":
        return _name_equinox
    return _name_plain


def is_jit_wrapper(module: str) -> bool:
    """Whether the module calls `jax.jit` on behalf of its own caller."""
    return module.startswith(("flax.nnx.transforms.", "equinox._jit", "equinox._compile_utils"))


def globals_of(fn: Any) -> dict[str, Any]:
    """The globals of the module that defines the function, under all its wrappers."""
    while isinstance(fn := inspect.unwrap(fn), functools.partial):
        fn = fn.func
    return getattr(fn, "__globals__", {})


def _slot(fn: Any) -> str:
    module = str(type(fn).__module__)
    if module.startswith("flax.nnx."):
        return "jitted_fn"
    return "_cached" if module == "equinox._jit" else ""


def _name_plain(function: Any, given: Inputs, traced: Inputs) -> Named:
    inputs = [path for path, _ in naming.argument_leaves(function, *traced)]
    result = function(*given[0], **given[1])
    return result, inputs, [path for path, _ in naming.named_leaves("return", result)]


def _name_nnx(function: Any, given: Inputs, traced: Inputs) -> Named:
    before: naming.NamedLeaves = []
    after: naming.NamedLeaves = []

    @functools.wraps(function.f)
    def recording(*args: Any, **kwargs: Any) -> Any:
        before.extend(naming.argument_leaves(function.f, args, kwargs))
        result = function.f(*args, **kwargs)
        changed = naming.argument_leaves(function.f, args, kwargs)
        returned = naming.named_leaves("return", result)
        after.extend(changed + returned if hasattr(function, "ctxtag") else returned + changed)
        return result

    recorded = copy.copy(function)
    recorded.f = recording
    inputs = jax.tree.leaves(traced)
    result = recorded(*given[0], **given[1])
    outputs = jax.tree.leaves(result)
    return result, _by_identity(inputs, before, "args"), _by_identity(outputs, after, "return")


def _name_equinox(function: Any, given: Inputs, traced: Inputs) -> Named:
    fn, args, kwargs = _equinox_call(given[0])
    named = naming.argument_leaves(fn, args, kwargs) + naming.named_leaves("self", fn)
    result = _marker, arrays, _static = function(*given[0], **given[1])
    outputs = [path for path, _ in naming.named_leaves("return", arrays)]
    return result, _by_identity(jax.tree.leaves(traced), named, "args"), [None, *outputs]


def _equinox_call(inner_args: Sequence[Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    from equinox._compile_utils import hashable_combine

    donated, kept, static = inner_args
    arrays = donated | kept
    fn, first, (rest, kwargs) = map(
        hashable_combine, map(arrays.get, ("fun", "first", "rest")), static
    )
    return fn, (first, *rest)[:-1], kwargs


def _by_identity(leaves: Sequence[Any], named: naming.NamedLeaves, root: str) -> list[str]:
    """Name tracers by where the user's function saw them; one seen twice gets each name in turn."""
    names = collections.defaultdict(list)
    for path, leaf in reversed(named):
        names[id(leaf)].append(path)
    return [
        names[id(leaf)].pop() if names[id(leaf)] else f"{root}<leaf {position}>"
        for position, leaf in enumerate(leaves)
    ]
