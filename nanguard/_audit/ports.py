"""What a step's code would do in half precision, where that is not what its values suggest."""

import collections
import contextlib
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from nanguard._arrays.predicates import is_inexact
from nanguard._audit import readings
from nanguard._diagnosis.origin import tagger
from nanguard._errors import CannotReplay, Inputs
from nanguard._execution import reference, retype
from nanguard._program.ir import Op, Program

_HALF = jnp.finfo(jnp.float16)


class Port:
    """Knows the step as it is traced in half precision, or knows nothing if `program` is None."""

    def __init__(self, program: Program | None = None) -> None:
        ops = list(program.walk()) if program else []
        narrowed = {op.inputs[0] for op in ops if op.only_moves_or_casts and _is_narrow(op)}
        narrow = {_key(op) for op in ops if _is_narrow(op) or not narrowed.isdisjoint(op.outputs)}
        self._wide = set(map(_key, ops)) - narrow
        self._wide_until_cast = narrow - {_key(op) for op in ops if _is_narrow(op)}
        self._constants: dict[Any, list[float]] = collections.defaultdict(list)
        for op in ops:
            self._constants[op.site.own_calls] += readings.scalar_constants(op)

    @classmethod
    def of(cls, program: Program, call: tuple[Callable[..., Any], Inputs] | None) -> "Port":
        """A step that names float32 throughout ignores its arguments' dtypes, and shows nothing."""
        if _is_mostly_narrow(program):
            return cls(program)
        with contextlib.suppress(CannotReplay):
            ported = call and reference.traced_in(*call, _halved).for_replay
            if ported and (_is_mostly_narrow(ported) or _returns_only_narrow(ported)):
                return cls(ported)
        return cls()

    def stays_wide(self, op: Op) -> bool:
        """As a norm does that casts its operand to float32."""
        return _key(op) in self._wide

    def constants(self, op: Op) -> list[float]:
        """Its finite constants, without those that the code takes from the dtype's `finfo`."""
        found = [abs(x) for x in readings.scalar_constants(op) if x and np.isfinite(x)]
        if _key(op) in self._wide_until_cast:  # only its result must fit, and a mask is one
            found = [-x for x in readings.scalar_constants(op) if -np.inf < x < -_HALF.max]
        own = (jnp.finfo(x.aval.dtype) for x in op.inputs if readings.is_real(x.aval))
        limits = {float(x) for info in own for x in (info.max, info.tiny)}
        ported = [abs(x) for x in self._constants.get(op.site.own_calls, ())]
        if ported and not _is_narrow(op):
            limits = {x for x in found if x > _HALF.max >= max(ported)}
            limits |= {x for x in found if x < _HALF.smallest_subnormal <= min(ported)}
        return [x for x in found if x not in limits]


def _is_mostly_narrow(program: Program) -> bool:
    """By its matmuls, if it has any: an optimiser in float32 may have more operations."""
    floats = [op for op in program.walk() if not op.programs and tagger.can_give_birth(op)]
    ops = [op for op in floats if op.record.family == "contraction"] or floats
    return 3 * sum(any(retype.is_narrow(x.aval) for x in op.inputs) for op in ops) > len(ops)


def _returns_only_narrow(program: Program) -> bool:
    return {retype.is_narrow(x.aval) for x in program.outputs if is_inexact(x.aval)} == {True}


def _is_narrow(op: Op) -> bool:
    return any(retype.is_narrow(x.aval) for x in op.outputs)


def _halved(dtype: Any) -> Any:
    return _HALF.dtype if dtype in (np.float32, np.float64) else dtype


def _key(op: Op) -> tuple[Any, ...]:
    return op.site.calls, op.name, op.site.transposed
