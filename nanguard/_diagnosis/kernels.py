"""Runs one primitive at a time. Compiling is the cost, so equal operations share a kernel."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nanguard import _compat, _statistics
from nanguard._diagnosis import tagger, tags
from nanguard._program.interpreter import Tagged
from nanguard._program.ir import Op
from nanguard._statistics import is_inexact


@dataclasses.dataclass(frozen=True)
class _Function:
    """An operation, compared by what it computes."""

    key: Any
    op: Op = dataclasses.field(compare=False)


def apply(op: Op, inputs: Sequence[Tagged], label: Any) -> tuple[list[Tagged], Sequence[Any]]:
    """As `tagger.apply`, and each result's `tags.least`. Finite work needs no tags."""
    if all(x.tag is None for x in inputs):
        values = evaluate(op, [x.value for x in inputs])
        if not tagger.can_give_birth(op) or all(map(is_finite, filter(is_inexact, values))):
            return [Tagged(value) for value in values], ()
    results, least = _kernels(_function(op))[1](list(inputs), label)
    return results, [_NOTHING if pair is None else np.asarray(pair) for pair in least]


def evaluate(op: Op, operands: Sequence[Any]) -> list[Any]:
    return _kernels(_function(op))[0](list(operands))


def is_finite(value: Any) -> bool:
    if _statistics.is_in_host_memory(value):  # numpy reads it in place, with nothing to compile
        return bool(np.isfinite(np.asarray(value)).all())
    return bool(np.asarray(_all_finite(value)))


def least(tag: Any) -> np.ndarray:
    return np.asarray(_least(tag))


_NOTHING = np.full(2, tags.CLEAN)
_least = jax.jit(tags.least)
_all_finite = jax.jit(lambda value: jnp.isfinite(value).all())


def _function(op: Op) -> _Function:
    key = _compat.equation_key(op.eqn), op.substitute
    try:
        hash(key)
    except TypeError:
        return _Function(op, op)
    return _Function(key, op)


@functools.lru_cache(maxsize=512)
def _kernels(function: _Function) -> tuple[Any, Any]:
    op = dataclasses.replace(function.op, inputs=[])  # or the cache would keep constants alive

    def tagged(inputs: list[Tagged], label: Any) -> Any:
        results = tagger.apply(op, inputs, label)
        return results, [None if x.tag is None else tags.least(x.tag) for x in results]

    return jax.jit(lambda operands: op.apply(operands)), jax.jit(tagged)
