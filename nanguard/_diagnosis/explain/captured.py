"""Finds the name by which the user's code knows an array that it captured."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from nanguard._arrays import naming
from nanguard._program.ir import Const


def name_of(const: Const, fn: Callable[..., Any]) -> str | None:
    """JAX copies what it captures, so the array is known by its contents. None if several fit."""
    wanted = np.asarray(const.value)

    def is_same(x: Any) -> bool:
        is_array = isinstance(x, np.ndarray | jax.Array) and not isinstance(x, jax.core.Tracer)
        if not is_array or x.shape != wanted.shape or x.dtype.kind in "OSUMm":
            return False
        with np.errstate(all="ignore"):
            return np.array_equal(np.asarray(x).astype(wanted.dtype), wanted, equal_nan=True)

    found = {path: x for name, value in _in_sight(const, fn) for path, x in _parts(name, value)}
    names = [path for path, x in found.items() if is_same(x)]
    return names[0] if len({id(found[name]) for name in names}) == 1 else None


def _in_sight(const: Const, fn: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
    """The globals that the calling code names, and what the step itself closes over."""
    own = naming.globals_of(fn)
    spaces = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())] + [own]
    by_file = {space.get("__file__"): space for space in spaces}
    for code, _ in const.site.user_calls:
        space = by_file.get(code.co_filename, own)
        yield from ((name, space[name]) for name in code.co_names if name in space)
    while isinstance(fn := inspect.unwrap(fn), functools.partial):
        yield from fn.keywords.items()
        fn = fn.func
    if inspect.ismethod(fn):
        yield "self", fn.__self__
    elif inspect.isfunction(fn):
        yield from inspect.getclosurevars(fn).nonlocals.items()


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    for path, leaf in naming.named_leaves(name, value):
        yield path, leaf
        if not (inspect.ismodule(leaf) or isinstance(leaf, type | jax.Array)):
            yield from ((f"{path}.{key}", x) for key, x in getattr(leaf, "__dict__", {}).items())
