"""For a primitive with no rule: finds what feeds each bad result, by making the suspects finite."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from nanguard._arrays.predicates import is_inexact
from nanguard._diagnosis.origin import tags
from nanguard._diagnosis.origin.tags import CLEAN
from nanguard._program.interpreter import Tagged
from nanguard._program.ir import Op

MOST_SUSPECTS = 64


def inherited(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    """Run `op` with all bad elements made finite, then let them back in, one tag at a time.

    A result element inherits the tag that made it as bad as it really is. One that was bad from
    the start is born here. Those that are left after `MOST_SUSPECTS` runs are `UNSURE`.
    """
    suspects = [x.tag if is_inexact(x.value) else None for x in operands]
    floats = {i: result for i, result in enumerate(results) if is_inexact(result)}
    if not floats or all(tag is None for tag in suspects):
        return [CLEAN] * len(results)

    def attempt(loop: tuple[Any, Any, dict[int, Any]]) -> tuple[Any, Any, dict[int, Any]]:
        count, admitted, found = loop
        values = [
            x.value if tag is None else made_finite(x.value, (tag != CLEAN) & (tag >= admitted))
            for x, tag in zip(operands, suspects, strict=True)
        ]
        tried, newest = op.apply(values), jnp.where(count == 0, CLEAN, admitted - 1)
        found = {
            i: jnp.where((tag == tags.UNSURE) & _is_as_bad(tried[i], floats[i]), newest, tag)
            for i, tag in found.items()
        }
        waiting = (jnp.where(t >= admitted, t, CLEAN) for t in suspects if t is not None)
        next_tag = functools.reduce(jnp.minimum, (tag.min(initial=CLEAN) for tag in waiting))
        return count + 1, jnp.minimum(next_tag, CLEAN - 1) + 1, found

    def is_unfinished(loop: tuple[Any, Any, dict[int, Any]]) -> Any:
        is_open = jnp.array([(tag == tags.UNSURE).any() for tag in loop[2].values()]).any()
        return (loop[0] <= MOST_SUSPECTS) & (is_open | op.is_collective)  # devices must agree

    unsure = {i: jnp.where(jnp.isfinite(x), CLEAN, tags.UNSURE) for i, x in floats.items()}
    found = lax.while_loop(is_unfinished, attempt, (0, tags.DTYPE(0), unsure))[2]
    return [found.get(i, CLEAN) for i in range(len(results))]


def made_finite(value: Any, where: Any) -> Any:
    """The stand-ins differ, since equal ones could make a matrix singular or a variance 0."""
    xp = tags.library_for(value, where)
    stand_ins = 0.75 + 0.2 * xp.sin(xp.arange(np.size(value), dtype=np.float32) ** 1.5)
    return xp.where(where, stand_ins.reshape(np.shape(value)).astype(value.dtype), value)


def _is_as_bad(tried: Any, real: Any) -> Any:
    return ~jnp.isfinite(tried) & (jnp.isnan(tried) == jnp.isnan(real))
