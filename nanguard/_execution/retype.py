"""Runs operations in other arithmetic than the program asks for."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from nanguard._compat import jaxprs
from nanguard._program.interpreter import Interpreter, Tagged
from nanguard._program.ir import Const, Op

_HIGHEST = lax.Precision.HIGHEST, lax.Precision.HIGHEST


def is_narrow(x: Any) -> bool:
    """Whether an array, a type or a dtype is a float of fewer than 32 bits."""
    dtype = getattr(x, "dtype", x)
    is_float = isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating)
    return is_float and dtype.itemsize < 4


def widened(x: Any) -> Any:
    return lax.convert_element_type(x, jnp.float32) if is_narrow(x) else x


def in_float32(op: Op, operands: Sequence[Any]) -> list[Any]:
    """The operation's results, with float32 wherever it has a narrower float."""
    operands = list(map(widened, operands))
    if op.name == "scatter-add":  # its parameters hold an addition in the narrow type
        numbers, mode = op.params["dimension_numbers"], op.params["mode"]
        return [lax.scatter_add(*operands[:3], numbers, mode=mode)]  # type: ignore[call-arg]
    if op.name == "bitcast_convert_type":
        results = op.apply([operands[0].astype(op.inputs[0].aval.dtype)])
    elif op.substitute is not None and op.name == "mul":
        results = [jnp.multiply(*operands)]
    elif wider := {k: np.dtype("float32") for k, v in op.params.items() if is_narrow(v)}:
        results = jaxprs.bind(op.eqn, operands, **wider)
    else:
        results = op.apply(operands)
    return list(map(widened, results))


class InFloat32(Interpreter):
    def constant(self, const: Const) -> Tagged:
        return Tagged(widened(const.value) if is_narrow(const.aval) else const.value)

    def compute(self, op: Op, operands: Sequence[Any]) -> list[Any]:
        return in_float32(op, operands)

    def unobserved(self) -> Interpreter:
        return self

    def room_for(self, aval: Any, neighbours: Sequence[Tagged]) -> Any:
        return widened(super().room_for(aval, neighbours))


def rounds_its_factors(op: Op, platform: str) -> bool:
    """Whether it is a float32 matmul or convolution whose products are narrower than that."""
    if op.record.family != "contraction" or op.inputs[0].aval.dtype != np.float32:
        return False
    precision = op.params["precision"]
    if precision is None or isinstance(precision, tuple):  # a CPU reads neither
        return platform != "cpu" and precision != _HIGHEST
    return bool(precision != lax.DotAlgorithmPreset.F32_F32_F32)


class AtHighestPrecision(Interpreter):
    def compute(self, op: Op, operands: Sequence[Any]) -> list[Any]:
        if op.record.family == "contraction":
            return jaxprs.bind(op.eqn, operands, precision=_HIGHEST)
        return op.apply(operands)

    def unobserved(self) -> Interpreter:
        return self
