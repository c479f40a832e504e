"""Runs one primitive at a time.

Compiling is the cost. So equal operations share a kernel, and numpy does what it can reach.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nanguard._arrays.predicates import is_in_host_memory, is_inexact
from nanguard._compat import jaxprs, jits
from nanguard._diagnosis import rules, tagger, tags
from nanguard._program.interpreter import Tagged
from nanguard._program.ir import Op

_SMALL = 1 << 20  # elements; up to here, compiling well takes longer than running badly


@dataclasses.dataclass(frozen=True)
class _Function:
    """An operation, compared by what it computes."""

    key: Any
    is_small: bool
    op: Op = dataclasses.field(compare=False)


class _Kernels(NamedTuple):
    """One operation, compiled twice: for its results, and for the tags that they inherit."""

    results: Any
    inherited: Any


def apply(op: Op, inputs: Sequence[Tagged], label: Any) -> tuple[list[Tagged], list[Any]]:
    """As `tagger.apply`, and each result's `tags.least`. Finite results get no tags."""
    kernels = _kernels(_function(op))
    values = kernels.results([x.value for x in inputs])
    tainted = any(x.tag is not None for x in inputs)
    if not (tainted or tagger.can_give_birth(op)) or all(
        map(is_finite, filter(is_inexact, values))
    ):
        return [Tagged(value) for value in values], []
    known = [x.tag for x in inputs if x.tag is not None]
    if not tainted and op.name != "gather":
        inherited = [tags.CLEAN] * len(values)
    elif rules.blends_elementwise(op.name) and all(map(_suits_numpy, known)):
        inherited = [functools.reduce(np.minimum, map(np.asarray, known))]
    else:
        inherited = kernels.inherited(list(inputs), values)
    tagged = [_tagged(*pair, label) for pair in zip(values, inherited, strict=True)]
    return [x for x, _ in tagged], [least for _, least in tagged]


def is_finite(value: Any) -> bool:
    if is_in_host_memory(value):
        return bool(np.isfinite(np.asarray(value)).all())
    return bool(np.asarray(_all_finite(value)))


def least(tag: Any) -> np.ndarray:
    return tags.least(np.asarray(tag), np) if _suits_numpy(tag) else np.asarray(_least(tag))


def _tagged(value: Any, inherited: Any, label: Any) -> tuple[Tagged, np.ndarray]:
    if not is_inexact(value):
        return Tagged(value), np.full(2, tags.CLEAN)
    if _suits_numpy(value) and _suits_numpy(inherited):
        tag = tags.of_result(np.asarray(value), np.asarray(inherited), label, np)
    else:
        tag = _of_result(value, inherited, label)
    return Tagged(value, tag), least(tag)


def _suits_numpy(array: Any) -> bool:
    return array.size <= _SMALL and is_in_host_memory(array)


_least = jax.jit(tags.least)
_of_result = jax.jit(tags.of_result)
_all_finite = jax.jit(lambda value: jnp.isfinite(value).all())


def _function(op: Op) -> _Function:
    is_small = all(getattr(x.aval, "size", 0) <= _SMALL for x in (*op.inputs, *op.outputs))
    key = jaxprs.equation_key(op.eqn), op.substitute
    try:
        hash(key)
    except TypeError:
        return _Function(op, is_small, op)
    return _Function(key, is_small, op)


@functools.lru_cache(maxsize=512)
def _kernels(function: _Function) -> _Kernels:
    op = dataclasses.replace(function.op, inputs=[])  # or the cache would keep constants alive
    hasty = function.is_small and jax.default_backend() == "cpu"
    jit = functools.partial(
        jits.plain_jit, compiler_options={"xla_backend_optimization_level": 0} if hasty else None
    )
    return _Kernels(jit(lambda xs: op.apply(xs)), jit(lambda xs, ys: rules.inherited(op, xs, ys)))
