"""What is counted of one operation's results: by numpy where they lie, or on their device."""

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nanguard._arrays.predicates import is_in_host_memory, is_inexact
from nanguard._diagnosis.origin import tags
from nanguard._execution import retype
from nanguard._program import primitives
from nanguard._program.interpreter import Tagged
from nanguard._program.ir import Const, Op, Program

# An operation in a loop meets its own earlier births, so there every label is aged at once.
NEW, OLD = tags.DTYPE(0), tags.DTYPE(1)
NARROW = ("float16", "float8_e5m2", "float8_e4m3fn")  # widest range first
FLUSHED_UP_TO = {name: float(jnp.finfo(name).smallest_subnormal) / 2 for name in NARROW}

_INFINITE_AT_ZERO = ("div", "log", "log2", "rsqrt")
_MASK_BELOW = -1e9
_NEAR_MASK = 0.01
_CHUNK = 1 << 16


class Sums(NamedTuple):
    """Counts of elements. They are floats, as a long loop's outgrow int32.

    Attributes:
        nan: Born here; `inf` likewise.
        overflows: The births that were too large for their dtype, and at no pole.
        cuts: For a loop: how often it was left because a NaN kept it going.
        poles: The divisors and operands of a log that float16 would flush to 0.
        log_sizes: The sum of log2 of the magnitudes that are `nonzero`.
        float16: How many of those that dtype would flush to 0; and so on for each of `NARROW`.
    """

    elements: Any = 0
    nan: Any = 0
    inf: Any = 0
    overflows: Any = 0
    underflows: Any = 0
    rounded_away: Any = 0
    cuts: Any = 0
    poles: Any = 0
    nonzero: Any = 0
    log_sizes: Any = 0
    float16: Any = 0
    float8_e5m2: Any = 0
    float8_e4m3fn: Any = 0


class Reading(NamedTuple):
    """The `Sums` are in one vector, which costs a compiled loop less than many scalars."""

    vector: Any = np.zeros(len(Sums()), np.float32)
    absmax: Any = np.float64(0)

    @classmethod
    def of(cls, sums: Sums, absmax: Any = 0.0, xp: Any = np) -> "Reading":
        return cls(xp.stack([xp.asarray(x, np.float32) for x in sums]), absmax)

    @property
    def sums(self) -> Sums:
        return Sums(*map(float, self.vector))

    def plus(self, other: "Reading", xp: Any = np) -> "Reading":
        return Reading(self.vector + other.vector, xp.maximum(self.absmax, other.absmax))


def finite_masks(program: Program) -> tuple[float, ...]:
    """The huge negative constants, such as `finfo.min`, that code writes in place of -inf."""
    numbers = {x for op in program.walk() for x in scalar_constants(op)}
    lowest = float(jnp.finfo(jnp.float16).min)
    return tuple(x for x in numbers if -np.inf < x <= _MASK_BELOW or x == lowest)


def scalar_constants(op: Op) -> list[float]:
    consts = (x for x in op.inputs if isinstance(x, Const) and is_real(x.aval))
    return [float(x.value) for x in consts if not x.aval.shape]


def is_real(x: Any) -> bool:
    return is_inexact(x) and jnp.issubdtype(x.dtype, jnp.floating)


def largest(x: Any) -> float:
    x = np.asarray(x) if is_in_host_memory(x) else x
    ends = (float(np.asarray(end(initial=0))) for end in (x.max, x.min))
    return max((abs(end) for end in ends if _MASK_BELOW < end < np.inf), default=0)


def read(op: Op, inputs: list[Tagged], results: list[Tagged], masks: tuple[float, ...]) -> Reading:
    operands = [x.value for x in inputs] if op.record.is_elementwise else []
    floats, exact = [x for x in results if is_inexact(x.value)], None
    in_place = all(map(_is_readable_in_place, jax.tree.leaves((operands, floats))))
    if op.record.family == "contraction" and _may_have_underflowed(results[0].value, in_place):
        exact = retype.FLOAT32.compute(op, [x.value for x in inputs])[0]
    arrays = operands, floats, exact
    if not in_place:
        return _compiled_measure(*arrays, op.name, masks)  # type: ignore[no-any-return]
    with np.errstate(all="ignore"):
        readings = [_measure(*chunk, op.name, masks, np) for chunk in _chunks(*arrays)]
    return functools.reduce(Reading.plus, readings, Reading())


def _may_have_underflowed(product: Any, in_place: bool) -> bool:
    return retype.is_narrow(product) and not (in_place and np.asarray(product).all())


def _is_readable_in_place(x: Any) -> bool:
    return not isinstance(x, jax.core.Tracer) and is_in_host_memory(x)


def _chunks(
    operands: list[Any], results: list[Tagged], exact: Any
) -> Iterator[tuple[Any, Any, Any]]:
    """Slices along the first axis, so that measuring needs little memory of its own."""
    for result in results:
        shape = np.shape(result.value) or (1,)
        leaves, tree = jax.tree.flatten((operands, [result], exact))
        whole = [np.broadcast_to(np.asarray(leaf), shape) for leaf in leaves]
        rows = max(1, _CHUNK // max(1, math.prod(shape[1:])))
        for start in range(0, shape[0], rows):
            yield jax.tree.unflatten(tree, [leaf[start : start + rows] for leaf in whole])


def _measure(
    operands: list[Any],
    results: list[Tagged],
    exact: Any,
    primitive: str,
    masks: tuple[float, ...],
    xp: Any = jnp,
) -> Reading:
    def is_mask(x: Any) -> Any:
        near = [xp.abs(x / mask - 1) < _NEAR_MASK for mask in masks if is_real(x)]
        return functools.reduce(operator.or_, near, np.False_)

    total, record = Reading(), primitives.RECORDS.get(primitive, primitives.UNKNOWN)
    operands = list(map(_wide, operands))
    for narrow, tag in results:
        value = _wide(narrow)
        counted = ~functools.reduce(operator.or_, map(is_mask, [value, *operands]))
        size = xp.where(_both(counted, xp.isfinite(value)), xp.abs(value), 0)
        flags = {"nonzero": size > 0}
        flags |= {name: flags["nonzero"] & (size <= x) for name, x in FLUSHED_UP_TO.items()}
        if exact is not None:
            flags["underflows"] = (exact != 0) & (value == 0)
        elif record.underflows and record.is_elementwise:
            sources = (xp.isfinite(x) & (x != 0) for x in operands)
            flags["underflows"] = functools.reduce(_both, sources, _both(counted, value == 0))
        if primitive in _INFINITE_AT_ZERO:
            sizes = xp.abs(operands[record.pole_operand])
            flags["poles"] = (sizes > 0) & (sizes <= FLUSHED_UP_TO["float16"])
        if primitive in ("add", "add_any", "sub"):
            flags["rounded_away"] = _both(counted, _lost_a_term(primitive, operands, value, xp))
        if tag is not None:
            born = tag & (tags.LABEL | tags.WRITTEN) == NEW
            flags |= {"nan": born & xp.isnan(value), "inf": born & counted & xp.isinf(value)}
            if record.overflows:  # a cast to a dtype that has no Inf gives NaN
                too_large = born & counted if primitive == "convert_element_type" else flags["inf"]
                off_pole = operands[record.pole_operand] != 0 if operands else True
                flags["overflows"] = too_large & off_pole
        sums = Sums(value.size, **_counts(flags, xp), log_sizes=_log_sizes(size, xp))
        total = total.plus(Reading.of(sums, size.max(initial=0), xp), xp)
    return total


def _both(a: Any, b: Any) -> Any:
    return b if a is np.True_ else a & b


def _counts(flags: dict[str, Any], xp: Any) -> dict[str, Any]:
    if xp is np:
        return {name: np.count_nonzero(x) for name, x in flags.items()}
    stacked = jnp.stack(jnp.broadcast_arrays(*flags.values()))  # one reduction compiles faster
    counts = stacked.sum(range(1, stacked.ndim), dtype=np.float32)
    return dict(zip(flags, counts, strict=True))


def _log_sizes(size: Any, xp: Any) -> Any:
    return xp.log2(size + (size == 0)).sum()


def _lost_a_term(primitive: str, operands: list[Any], result: Any, xp: Any) -> Any:
    a, b = operands[0], -operands[1] if primitive == "sub" else operands[1]
    return xp.isfinite(result) & (((result == a) & (b != 0)) | ((result == b) & (a != 0)))


_compiled_measure = jax.jit(_measure, static_argnums=(3, 4))


def _wide(x: Any) -> Any:
    return x.astype(np.float32) if retype.is_narrow(x) else x
