"""Runs one primitive at a time.

Compiling is the cost, at some 30 ms for each primitive and shape. So equal operations share a
kernel, and on a CPU small arrays stay numpy's: `shortcuts` move them, and one flat kernel serves an
elementwise primitive for every shape.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from nanguard._arrays.predicates import is_on_device
from nanguard._compat import jaxprs, jits, platforms
from nanguard._execution import shortcuts
from nanguard._program.ir import Atom, Op, Var

HASTY = {"xla_backend_optimization_level": 0}  # for what takes longer to compile than to run

_SMALL = 1 << 20  # elements; up to here, compiling well takes longer than running badly
_FLAT_SIZES = (256, 4096, 65536)


@dataclasses.dataclass(frozen=True)
class _Function:
    """An operation, compared by what it computes."""

    key: Any
    is_small: bool
    op: Op = dataclasses.field(compare=False)


class _Plan(NamedTuple):
    """All that is worked out once for an operation, which a loop may run many times."""

    function: _Function
    kernel: Callable[..., list[Any]]
    for_numpy: Callable[..., Any] | None


def run(op: Op, operands: Sequence[Any]) -> list[Any]:
    """The operands need not have the operation's dtypes, if it only moves them."""
    plan = _plan(op)
    if plan.for_numpy and all(type(x) is np.ndarray for x in operands):
        return [np.asarray(plan.for_numpy(*operands))]
    return list(map(on_host, plan.kernel(list(operands))))


def compiled(op: Op, fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn(op, *arrays)` as a function of the arrays, shared among equal operations."""
    return _compiled(_plan(op).function, fn)


def suits_numpy(aval: Any) -> bool:
    """Whether a value of this type is small, on the CPU, and has no sharding in its type."""
    if type(aval) is not jax.core.ShapedArray or not isinstance(aval.dtype, np.dtype):
        return False
    mesh = aval.sharding.mesh
    is_plain = mesh.empty or (mesh.size == 1 and mesh.are_all_axes_auto)
    return is_plain and aval.size <= _SMALL and platforms.of_replay() == "cpu"


def on_host(value: Any) -> Any:
    """As a numpy array, if it suits one and no result would move to another device for that."""
    if not (is_on_device(value) and suits_numpy(value.aval)):
        return value
    is_placed = value.committed and value.sharding.device_set != {_default_device()}
    return value if is_placed or not value.is_fully_addressable else np.asarray(value)


def as_operand(value: Any, aval: Any) -> Any:
    """An argument or a constant, narrowed as JAX narrows it on its way in."""
    if isinstance(value, jax.Array):
        return on_host(value)
    if not isinstance(getattr(aval, "dtype", None), np.dtype):
        return value
    with np.errstate(over="ignore"):
        return np.asarray(value, aval.dtype)


def _default_device() -> Any:
    return jax.config.jax_default_device or jax.local_devices()[0]  # type: ignore[attr-defined]


_plans: weakref.WeakKeyDictionary[Op, _Plan] = weakref.WeakKeyDictionary()


def _plan(op: Op) -> _Plan:
    if (plan := _plans.get(op)) is None:
        function = _function(op)
        kernel = _compiled(function, Op.apply)
        suits = len(op.outputs) == 1 and all(suits_numpy(x.aval) for x in (*op.inputs, *op.outputs))
        for_numpy = (shortcuts.of(op) or _flattened(op, kernel)) if suits else None
        plan = _plans[op] = _Plan(function, kernel, for_numpy)
    return plan


def _function(op: Op) -> _Function:
    is_small = all(getattr(x.aval, "size", 0) <= _SMALL for x in (*op.inputs, *op.outputs))
    key: Any = jaxprs.equation_key(op.eqn), op.substitute, len(op.inputs)
    try:
        hash(key)
    except TypeError:
        key = op.outputs[0], op.substitute
    unknown: list[Atom] = [Var(atom.aval) for atom in op.inputs]  # or constants would stay alive
    is_on_cpu = platforms.of_replay() == "cpu"
    return _Function(key, is_small and is_on_cpu, dataclasses.replace(op, inputs=unknown))


@functools.lru_cache(maxsize=1024)
def _compiled(function: _Function, fn: Callable[..., Any]) -> Callable[..., Any]:
    # Compiled hastily, a function that saturates may miss its limit by a last bit.
    is_hasty = function.is_small and not function.op.record.limits
    options = HASTY if is_hasty else None
    return jits.plain_jit(lambda *arrays: fn(function.op, *arrays), compiler_options=options)  # type: ignore[no-any-return]


def _flattened(op: Op, kernel: Callable[..., list[Any]]) -> Callable[..., np.ndarray] | None:
    shape, size = op.outputs[0].aval.shape, op.outputs[0].aval.size
    if not op.record.is_elementwise or op.substitute or size > _FLAT_SIZES[-1]:
        return None
    length = next(length for length in _FLAT_SIZES if size <= length)

    def padded(x: np.ndarray) -> np.ndarray:
        flat = np.zeros(length, x.dtype)
        flat[:size].reshape(shape)[...] = x
        return flat

    return lambda *xs: np.asarray(kernel(list(map(padded, xs)))[0])[:size].reshape(shape)
