"""Runs operations in other arithmetic than the program asks for."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from nanguard._compat import jaxprs
from nanguard._program.interpreter import Interpreter, Tagged
from nanguard._program.ir import Const, Op, Program

HIGHEST = lax.Precision.HIGHEST, lax.Precision.HIGHEST
# Their parameters hold the function that combines, traced for the narrow type.
_SCATTERS: dict[str, Any] = {
    "scatter-add": lax.scatter_add,
    "scatter-max": lax.scatter_max,
    "scatter-min": lax.scatter_min,
    "scatter-mul": lax.scatter_mul,
}


def is_narrow(x: Any) -> bool:
    """Whether an array, a type or a dtype is a float of fewer than 32 bits."""
    dtype = getattr(x, "dtype", x)
    is_float = isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating)
    return is_float and dtype.itemsize < 4


@dataclasses.dataclass(frozen=True)
class Width:
    """The least number of `bits` that a float is to have; and a signed integer, if `integers`.

    64 bits need `jax.enable_x64`.
    """

    bits: int
    integers: bool = False

    def of_dtype(self, dtype: Any) -> Any:
        if not isinstance(dtype, np.dtype):
            return dtype
        if dtype.kind == "c":
            return np.dtype(f"complex{max(2 * self.bits, 8 * dtype.itemsize)}")
        if dtype.itemsize * 8 < self.bits and jnp.issubdtype(dtype, jnp.floating):
            return np.dtype(f"float{self.bits}")
        is_short = dtype.kind == "i" or (dtype.kind == "u" and dtype.itemsize < 4)  # not a PRNG's
        return np.dtype(f"int{self.bits}") if self.integers and is_short else dtype

    def changes(self, x: Any) -> bool:
        """For an array, a type or a dtype."""
        dtype = getattr(x, "dtype", x)
        return isinstance(dtype, np.dtype) and self.of_dtype(dtype) != dtype

    def cast(self, x: Any) -> Any:
        if not self.changes(x):
            return x
        wide = self.of_dtype(x.dtype)
        return (
            lax.convert_element_type(x, wide) if isinstance(x, jax.Array) else np.asarray(x, wide)
        )

    def compute(self, op: Op, operands: Sequence[Any]) -> list[Any]:
        """The operation's results, in this width. One that depends on its dtypes keeps them."""
        operands = list(map(self.cast, operands))
        if op.name == "reduce_precision" and self.changes(op.outputs[0].aval):
            return operands  # as `jax.checkpoint` rounds what it keeps
        if op.name in _SCATTERS:
            numbers, mode = op.params["dimension_numbers"], op.params["mode"]
            return [_SCATTERS[op.name](*operands[:3], numbers, mode=mode)]
        if _depends_on_its_dtypes(op):
            pairs = zip(operands, op.inputs, strict=True)
            results = op.apply(
                [x.astype(a.aval.dtype) if self.changes(a.aval) else x for x, a in pairs]
            )
        elif op.substitute is not None and op.name == "mul":
            results = [jnp.multiply(*operands)]
        elif wider := {
            k: self.of_dtype(v)
            for k, v in op.params.items()
            if isinstance(v, np.dtype) and self.changes(v)
        }:
            results = jaxprs.bind(op.eqn, operands, **wider)
        else:
            results = op.apply(operands)
        return list(map(self.cast, results))


FLOAT32, FLOAT64 = Width(32), Width(64)


def _depends_on_its_dtypes(op: Op) -> bool:
    """It reads bits, or was given code or result types for these dtypes, as a callback is."""
    if op.hands_over:
        return False
    is_typed = "result_avals" in op.params or any(True for _ in jaxprs_in_params(op.params))
    return (
        is_typed
        or op.name in ("bitcast_convert_type", "nextafter")
        or op.name.startswith("random_")
    )


class Widened(Interpreter):
    def __init__(self, width: Width) -> None:
        self.width = width

    @property
    def kind(self) -> object:
        return type(self), self.width

    def constant(self, const: Const) -> Tagged:
        if isinstance(const.value, jax.Array) or not hasattr(const.aval, "dtype"):
            return Tagged(self.width.cast(const.value))
        return Tagged(self.width.cast(np.asarray(const.value, const.aval.dtype)))

    def compute(self, op: Op, operands: Sequence[Any]) -> list[Any]:
        return self.width.compute(op, operands)

    def unobserved(self) -> Interpreter:
        return Widened(self.width)

    def room_for(self, aval: Any, neighbours: Sequence[Tagged]) -> Any:
        return self.width.cast(super().room_for(aval, neighbours))


def rounds_its_factors(op: Op, platform: str) -> bool:
    """Whether it is a float32 matmul or convolution whose products are narrower than that."""
    if op.record.family != "contraction" or op.inputs[0].aval.dtype != np.float32:
        return False
    precision = op.params["precision"]
    if precision is None or isinstance(precision, tuple):  # a CPU reads neither
        return platform != "cpu" and precision != HIGHEST
    return bool(precision != lax.DotAlgorithmPreset.F32_F32_F32)


class AtHighestPrecision(Interpreter):
    def compute(self, op: Op, operands: Sequence[Any]) -> list[Any]:
        if op.record.family == "contraction":
            return jaxprs.bind(op.eqn, operands, precision=HIGHEST)
        return op.apply(operands)

    def unobserved(self) -> Interpreter:
        return self


def imitate_dot_algorithms(program: Program) -> None:
    """Make each matmul that asks for narrow factors round them, as a CPU does for some shapes."""
    for op in (op for op in program.walk() if op.name == "dot_general"):
        if _bits_of_factors(op.eqn) and op.inputs[0].aval.dtype == np.float32:
            op.substitute = _with_rounded_factors


def _bits_of_factors(eqn: JaxprEqn) -> tuple[int, int] | None:
    """Of the exponent and of the mantissa."""
    bits = {"BF16_BF16_F32": (8, 7), "F16_F16_F32": (5, 10), "TF32_TF32_F32": (8, 10)}
    return bits.get(getattr(eqn.params["precision"], "name", ""))


def _with_rounded_factors(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    rounded = [lax.reduce_precision(x, *_bits_of_factors(eqn) or ()) for x in operands]
    return jaxprs.bind(eqn, rounded, precision=HIGHEST)
