"""Runs a step with some of its lines in wider floats, and the rest as they are written."""

import collections
import copy
import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nanguard._arrays.predicates import is_inexact
from nanguard._audit.places import AuditRun, Place, Places
from nanguard._compat import jaxprs, jits
from nanguard._errors import CannotReplay
from nanguard._execution import bounded, kernels, retype
from nanguard._execution.executor import Session
from nanguard._execution.retype import Width
from nanguard._program.interpreter import Interpreter, Tagged
from nanguard._program.ir import Const, Loop, Mapped, Op, Program


class Mode(enum.IntEnum):
    WIDE = 0
    NARROW = 1  # it rounds its operands, and computes as it is written
    ERRS = 2  # it computes wide, and adds the error that it would make by itself


@dataclasses.dataclass(eq=False)
class Arithmetic:
    """How one program's operations run in either width.

    Attributes:
        constants: The values that constants had before they were rounded to their dtype.
        is_all_wide: Whether no line will be asked to run narrow. Loops then compile faster.
    """

    width: Width
    constants: Mapping[Const, Any] = dataclasses.field(default_factory=dict)
    is_all_wide: bool = False
    compiled: dict[Op, Callable[..., Any]] = dataclasses.field(default_factory=dict)

    def rounds(self, op: Op) -> bool:
        if op.only_moves_or_casts and any(x in self.constants for x in op.inputs):
            return True
        is_narrow = any(self.width.changes(x.aval) for x in op.outputs)
        return (is_narrow or op.record.family == "contraction") and not op.record.only_moves_data

    def in_mode(self, mode: Mode, op: Op, operands: Sequence[Any], *, eager: bool) -> list[Any]:
        if mode == Mode.WIDE or not self.rounds(op):
            return self.wide(op, operands, eager=eager)
        rounded = [_cast(x, atom.aval.dtype) for x, atom in zip(operands, op.inputs, strict=True)]
        if eager:
            narrow = kernels.run(op, rounded)
        else:  # or XLA would keep the extra digits
            narrow = lax.optimization_barrier(
                op.apply(rounded := lax.optimization_barrier(rounded))
            )
        if mode == Mode.NARROW:
            return narrow
        given = [
            x if isinstance(a, Const) else y
            for a, x, y in zip(op.inputs, operands, rounded, strict=True)
        ]
        exact, wide = (self.wide(op, x, eager=eager) for x in (given, operands))
        return list(map(_with_error, wide, narrow, exact))

    def wide(self, op: Op, operands: Sequence[Any], *, eager: bool = True) -> list[Any]:
        operands = list(map(self.width.cast, operands))
        if not eager:
            return _in_width(self.width)(op, operands)
        if op.name == "convert_element_type" and is_inexact(op.outputs[0].aval):
            return [_cast(operands[0], self.width.of_dtype(op.outputs[0].aval.dtype))]
        names_a_dtype = any(map(self.width.changes, op.params.values()))
        is_plain = op.record.is_elementwise or op.record.only_moves_data
        is_plain &= op.name not in ("nextafter", "reduce_precision") and not names_a_dtype
        is_wide = not any(self.width.changes(x.aval) for x in (*op.inputs, *op.outputs))
        if is_plain or (is_wide and op.record.family != "contraction"):
            return kernels.run(op, operands)
        return list(map(kernels.on_host, kernels.compiled(op, _in_width(self.width))(operands)))


@functools.cache
def _in_width(width: Width) -> Callable[[Op, Sequence[Any]], list[Any]]:
    def compute(op: Op, operands: Sequence[Any]) -> list[Any]:
        if op.record.family == "contraction" and is_inexact(result := op.outputs[0].aval):
            wide = {"preferred_element_type": width.of_dtype(result.dtype)}
            return jaxprs.bind(op.eqn, operands, precision=retype.HIGHEST, **wide)
        return width.compute(op, operands)

    return compute


def _cast(x: Any, dtype: Any) -> Any:
    if not isinstance(dtype, np.dtype) or getattr(x, "dtype", None) == dtype:
        return x
    if isinstance(x, jax.Array):
        return lax.convert_element_type(x, dtype)
    with np.errstate(all="ignore"):
        return np.asarray(x).astype(dtype)


def _with_error(wide: Any, narrow: Any, exact: Any) -> Any:
    if not is_inexact(wide):
        return wide
    xp: Any = jnp if any(isinstance(x, jax.Array) for x in (wide, narrow, exact)) else np
    narrow = _cast(narrow, wide.dtype)
    with np.errstate(all="ignore"):
        return xp.where(xp.isfinite(exact), wide + (narrow - exact), wide)


def unrounded_constants(program: Program, wider: Program) -> dict[Const, Any]:
    """Those for which the wider trace has, in the same call, a value that rounds to theirs."""
    candidates = collections.defaultdict(list)
    for const in _constants(wider):
        candidates[const.site.own_calls, const.aval.shape].append(_value_of(const))
    found = {}
    for const in _constants(program):
        own = _value_of(const)
        alike = candidates[const.site.own_calls, const.aval.shape]
        alike = [x for x in alike if np.array_equal(_cast(x, own.dtype), own)]
        if alike and not any(np.array_equal(x, _cast(own, x.dtype)) for x in alike[:1]):
            found[const] = alike[0]
    return found


def _value_of(const: Const) -> np.ndarray:
    return np.asarray(kernels.as_operand(const.value, const.aval))


def _constants(program: Program) -> list[Const]:
    atoms = dict.fromkeys(x for op in program.walk() for x in op.inputs)
    return [x for x in atoms if isinstance(x, Const) and is_inexact(x.aval)]


class MixedRun(AuditRun):
    """A value stays in the dtype that made it, and is wide where it crosses control flow."""

    def __init__(
        self,
        session: Session,
        places: Places,
        arithmetic: Arithmetic,
        mode_of: Callable[[Place], Mode] | None = None,
    ) -> None:
        super().__init__(session)
        self.places, self.arithmetic, self._mode_of = places, arithmetic, mode_of
        self._positions = {}

    def _mode(self, op: Op) -> Mode:
        if self._mode_of is None or not self.arithmetic.rounds(op):
            return Mode.WIDE
        return self._mode_of(self.places.of(self.path, op))

    def constant(self, const: Const) -> Tagged:
        return Tagged(self.arithmetic.constants.get(const, super().constant(const).value))

    def compute(self, op: Op, operands: Sequence[Any]) -> list[Any]:
        return self.arithmetic.in_mode(self._mode(op), op, operands, eager=True)

    def filled(self, values: Sequence[Tagged]) -> list[Tagged]:
        return [Tagged(self.arithmetic.width.cast(x.value)) for x in values]

    def room_for(self, aval: Any, neighbours: Sequence[Tagged]) -> Any:
        return self.arithmetic.width.cast(super().room_for(aval, neighbours))

    def unobserved(self) -> Interpreter:
        return self

    def fast_forward(self, op: Loop, inputs: list[Tagged], progress: Any, stop: int) -> Any:
        return super().fast_forward(op, self.filled(inputs), progress, stop)

    def mapped(self, op: Mapped, inputs: list[Tagged]) -> list[Tagged]:
        staged = self.unopened(op, 0)

        def run(settings: Any, inputs: list[Tagged]) -> Any:
            (own := copy.copy(staged)).settings = settings
            return own.with_state(own.mapped)(staged.state, op, inputs)

        compiled = self.arithmetic.compiled.setdefault(op, jits.plain_jit(run))
        state, results = compiled(staged.settings, self.filled(inputs))
        self._check(state)
        return results  # type: ignore[no-any-return]

    def unopened(self, op: Op, start: int) -> Interpreter:
        ops = [x for program in op.programs for x in program.walk() if not x.programs]
        staged = _StagedMix(self.arithmetic, ops)
        staged.settings = np.array(list(map(self._mode, ops)), np.int8)
        return staged

    def take_over(self, op: Op, unopened: Interpreter, done: Any) -> None:
        self._check(unopened.state)

    def _check(self, iterations: Any) -> None:
        if iterations >= bounded.MOST_ITERATIONS:
            raise CannotReplay(f"a `while` is still going after {int(iterations):,} iterations")


class _StagedMix(bounded.Bounded):
    """Compiled once for all experiments: `settings` has the `Mode` of each operation."""

    def __init__(self, arithmetic: Arithmetic, ops: list[Op]) -> None:
        super().__init__(arithmetic.width)
        self.arithmetic, self.positions = arithmetic, {op: i for i, op in enumerate(ops)}

    @property
    def kind(self) -> object:
        return self.arithmetic

    def constant(self, const: Const) -> Tagged:
        value = self.arithmetic.constants.get(const)
        return super().constant(const) if value is None else Tagged(self.width.cast(value))

    def compute(self, op: Op, operands: Sequence[Any]) -> list[Any]:
        if self.arithmetic.is_all_wide or not self.arithmetic.rounds(op):
            return self.arithmetic.wide(op, operands, eager=False)
        mode = self.settings[self.positions[op]]
        ways = [self.arithmetic.in_mode(x, op, operands, eager=False) for x in Mode]
        return [
            lax.select_n(mode.astype(np.int32), *map(self.width.cast, map(jnp.asarray, results)))
            for results in zip(*ways, strict=True)
        ]
