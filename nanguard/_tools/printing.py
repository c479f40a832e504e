"""Prints for traced code: values when the program runs, or types while it is traced."""

import builtins
import functools
import sys
from collections.abc import Sequence
from typing import IO, Any, TypeVar

import jax

from nanguard._arrays import naming, statistics
from nanguard._arrays.predicates import as_array, read_refs
from nanguard._compat import jits
from nanguard._render.text import type_name

_T = TypeVar("_T")


def print(label: str, x: _T, print_data: bool = True, file: IO[str] | None = None) -> _T:
    """Print each leaf of `x` with its shape, dtype and residency when the program runs.

    Works in and out of `jax.jit`; under `vmap` it prints once for each lane.

    Args:
        label: Text to put in front. It is not a format string.
        x: Any pytree. It is returned.
        print_data: Whether to show the values too. A long array is cut short.
        file: Where to write; by default, `sys.stdout` as it is at that time.
    """
    leaves = read_refs(naming.named_leaves(str(label), x)) or [(str(label), x)]
    traced = {i: leaf for i, (_, leaf) in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}
    lines = [(path, _place(leaf) if i in traced else leaf) for i, (path, leaf) in enumerate(leaves)]
    write = functools.partial(_write, lines, print_data, file)
    if traced or not jits.is_top_level():
        jax.debug.callback(write, jax.lax.stop_gradient(traced))
    else:
        write({})
    return x


def static_print(*values: Any) -> None:
    """Print once, while tracing: arrays as their dtypes and shapes, anything else as it is."""
    builtins.print(*(jax.tree.map(_static, value) for value in values))


class _Text(str):
    """Shows without quotes inside a list or dict."""

    def __repr__(self) -> str:
        return str(self)


def _static(leaf: Any) -> Any:
    return _Text(type_name(leaf)) if hasattr(leaf, "shape") and hasattr(leaf, "dtype") else leaf


def _place(tracer: Any) -> str:
    """What a trace knows of residency; the callback itself only ever sees a copy on the host."""
    sharding = jax.typeof(tracer).sharding
    if sharding.mesh.manual_axes:
        return f"{jax.default_backend()}, one shard of shard_map"
    return (
        f"{jax.default_backend()} sharded {sharding.spec}"
        if any(sharding.spec)
        else jax.default_backend()
    )


def _write(
    lines: Sequence[tuple[str, Any]], print_data: bool, file: IO[str] | None, traced: dict[int, Any]
) -> None:
    text = ""
    for i, (path, leaf) in enumerate(lines):
        array = traced[i] if i in traced else as_array(leaf)
        if array is None:
            text += f"{path}: {leaf!r}\n"
            continue
        place = leaf if i in traced else statistics.residency(array)
        data = statistics.excerpt(array) if print_data and place != "abstract" else ""
        separator = "\n" if "\n" in data else " = " if data else ""
        text += f"{path}: {type_name(array)} ({place}){separator}{data}\n"
    stream = sys.stdout if file is None else file
    stream.write(text)  # in one piece, as several devices may print at once
    stream.flush()
