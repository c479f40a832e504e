"""A function's jaxpr or StableHLO as text. Nothing is run."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

from nanguard._arrays import naming
from nanguard._compat import jaxprs, jits
from nanguard._errors import UsageError
from nanguard._program import capture

Destination = str | os.PathLike[str] | IO[str] | None


def format_jaxpr(fn: Any, /, *args: Any, **kwargs: Any) -> str:
    """Return the jaxpr of `fn(*args, **kwargs)`, after a header with JAX's version and the inputs.

    Arguments may be `jax.ShapeDtypeStruct`s. `fn` may also be a jaxpr or a `jax.stages.Traced`.
    """
    if isinstance(fn, Jaxpr | ClosedJaxpr):
        return jaxpr_text(fn, ())
    traced, paths = _traced(fn, args, kwargs)
    return jaxpr_text(traced.jaxpr, paths)


def format_stablehlo(fn: Any, /, *args: Any, **kwargs: Any) -> str:
    """As `format_jaxpr`, for the StableHLO that the function lowers to."""
    return stablehlo_text(*_traced(fn, args, kwargs))


def dump_jaxpr(to: Destination, fn: Any, /, *args: Any, **kwargs: Any) -> None:
    """Write `format_jaxpr(fn, ...)` to a path or a stream; to stdout if `to` is None."""
    _write(to, format_jaxpr(fn, *args, **kwargs))


def dump_stablehlo(to: Destination, fn: Any, /, *args: Any, **kwargs: Any) -> None:
    """Write `format_stablehlo(fn, ...)` to a path or a stream; to stdout if `to` is None."""
    _write(to, format_stablehlo(fn, *args, **kwargs))


def jaxpr_text(jaxpr: Any, paths: Sequence[str]) -> str:
    return f"{header(jaxpr, paths, '#')}{jaxpr}\n"


def stablehlo_text(traced: Any, paths: Sequence[str]) -> str:
    return header(traced.jaxpr, paths, "//") + traced.lower().as_text()


def header(jaxpr: Any, paths: Sequence[str], comment: str) -> str:
    """The text is not stable across JAX versions, so each trace says where it came from."""
    avals = [var.aval for var in jaxprs.jaxpr_parts(jaxpr)[0].invars]
    names = paths if len(paths) == len(avals) else [f"input {i}" for i in range(len(avals))]
    inputs = [f"{name}: {aval.str_short()}" for name, aval in zip(names, avals, strict=True)]
    return "".join(f"{comment} {line}\n" for line in [f"jax {jax.__version__}", *inputs])


def _traced(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Sequence[str]]:
    if isinstance(fn, Jaxpr | ClosedJaxpr):
        closed = fn if isinstance(fn, ClosedJaxpr) else ClosedJaxpr(fn, ())
        avals = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in closed.in_avals]
        return jits.plain_jit(jaxpr_as_fun(closed)).trace(*avals), ()
    if isinstance(fn, jax.stages.Traced):
        return fn, fn.jaxpr.jaxpr.debug_info.arg_names or ()
    if not callable(fn):
        raise UsageError(
            f"Expected a function, a jaxpr or a traced function, got {type(fn).__name__}."
        )
    fn = getattr(fn, "__nanguard_bare__", fn)
    if jits.is_jitted(fn):
        return _traced(fn.trace(*args, **kwargs), (), {})
    # Leaves that are no arrays, such as a flag or an activation function, stay as they are.
    inputs = {p: x for p, x in naming.argument_leaves(fn, args, kwargs) if _is_input(x)}
    return capture.trace_call(fn, (args, kwargs), inputs)[0], list(inputs)


def _is_input(leaf: Any) -> bool:
    return isinstance(leaf, float | complex) or (hasattr(leaf, "shape") and hasattr(leaf, "dtype"))


def _write(to: Destination, text: str) -> None:
    if isinstance(to, str | os.PathLike):
        Path(to).parent.mkdir(parents=True, exist_ok=True)
        Path(to).write_text(text, encoding="utf-8")
    elif to is None or hasattr(to, "write"):
        (to or sys.stdout).write(text)
    else:
        raise UsageError(
            f"The first argument must be a path, a stream or None, not {type(to).__name__}."
        )
