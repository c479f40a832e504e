"""Traces any callable, not only a jitted one, to replay or audit one call of it."""

import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from nanguard import _frameworks
from nanguard._arrays import naming
from nanguard._arrays.predicates import read_refs
from nanguard._compat import jits
from nanguard._errors import CannotReplay, Inputs, LibraryReadsValues
from nanguard._events import emitting
from nanguard._program import source_lines
from nanguard._program.leaks import Leaks
from nanguard._program.trace import Trace
from nanguard._signals import is_interrupt
from nanguard._trouble import brief


def trace_call(
    fn: Callable[..., Any], arguments: Inputs, inputs: Mapping[str, Any]
) -> tuple[jax.stages.Traced, list[str]]:
    """Run the function's Python with tracers in place of the `inputs`, which are named by path.

    Also gives the paths of the program's outputs: the arrays that the call returned or changed.
    """
    paths: list[str] = []

    def flat(*values: Any) -> list[Any]:
        traced = naming.with_argument_leaves(fn, *arguments, dict(zip(inputs, values, strict=True)))
        before = naming.flatten(traced)[0]
        outputs = outputs_of(fn, fn(*traced[0], **traced[1]), before, traced)
        written = {path for path, leaf in inputs.items() if isinstance(leaf, jax.Ref)}
        arrays = {path: x for path, x in outputs if _is_traced(x) and path not in written}
        paths.extend(arrays)
        return list(arrays.values())

    flat.__name__ = getattr(fn, "__name__", flat.__name__)
    with jax.disable_jit(False):
        return jits.plain_jit(flat).trace(*inputs.values()), paths


def capture(fn: Callable[..., Any], arguments: Inputs) -> Trace:
    """The program of one call, from `traced_inputs(fn, arguments)`. It leaves no tracer behind."""
    inputs = dict(traced_inputs(fn, arguments))
    leaks = Leaks([fn, *naming.flatten(arguments)[0]])
    try:
        with emitting.muted():
            traced, paths = trace_call(fn, arguments, inputs)
            jaxpr = jits.traced_jaxpr(traced)
    except Exception as error:
        if is_interrupt(error):
            raise
        kind = LibraryReadsValues if _is_a_librarys_read(error) else CannotReplay
        raise kind(f"JAX cannot trace the function ({brief(error)})") from error
    finally:
        replaced_a_value = leaks.take_out()
    if replaced_a_value:  # then the failed call replaced it too
        raise CannotReplay(
            "the function keeps arrays outside its arguments and changes them, so what it read is "
            "gone. Watch the jitted function that it calls"
        )
    return Trace(jaxpr, list(inputs), paths, is_compiled(fn))


def _is_a_librarys_read(error: Exception) -> bool:
    """Whether library code asked for a tracer's value, as a progress bar does for the loss."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    readers = [file for file in files if not source_lines.is_jax_file(file)][-1:]
    return isinstance(error, TypeError) and any(map(source_lines.is_installed_file, readers))


def is_compiled(fn: object) -> bool:
    return jits.is_jitted(fn) or jits.is_pmapped(fn) or _frameworks.is_wrapper(fn)


def traced_inputs(fn: Callable[..., Any], arguments: Inputs) -> naming.NamedLeaves:
    return [leaf for leaf in naming.argument_leaves(fn, *arguments) if _is_traced(leaf[1])]


def outputs_of(
    fn: Callable[..., Any], result: object, before: Sequence[object], arguments: Inputs
) -> naming.NamedLeaves:
    """The result's leaves, then those of the arguments that are new or may have been written."""
    outputs, after = naming.named_leaves("return", result), naming.flatten(arguments)[0]
    if len(after) == len(before) and all(map(_is_same, before, after)):
        return read_refs(outputs)
    named = naming.argument_leaves(fn, *arguments)
    if len(named) == len(before):
        outputs += [x for x, old in zip(named, before, strict=True) if not _is_same(old, x[1])]
    else:
        kept = {id(leaf) for leaf in before if not isinstance(leaf, jax.Ref)}
        outputs += [x for x in named if id(x[1]) not in kept]
    return read_refs(outputs)


def _is_same(before: object, after: object) -> bool:
    return before is after and not isinstance(after, jax.Ref)


def _is_traced(leaf: object) -> bool:
    """Python numbers stay as they are, since the function may branch on them; unless bad."""
    if isinstance(leaf, float):
        return not math.isfinite(leaf)
    is_numpy = isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUMm"
    return is_numpy or isinstance(leaf, jax.Array | jax.Ref)
