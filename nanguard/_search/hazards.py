"""Where a program can fail, by what the primitives' records say."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp

from nanguard._arrays.predicates import is_inexact
from nanguard._execution import retype
from nanguard._program.ir import Op, Program, Var

_EDGES = (0.0, 1.0, -1.0)  # every primitive has its poles and edges among these
_HARMLESS = 0.5


class Hazard(NamedTuple):
    """A value that an operand of a site must not reach; or, with no `operand`, its overflow.

    Attributes:
        edge: That value; for an overflow, the largest that the dtype holds.
        side: 1 if the domain lies above the `edge`, -1 if below, and 0 for a pole inside it.
    """

    site: int
    operand: int | None = None
    edge: float = 0
    side: int = 0

    @property
    def loss_scale(self) -> float:
        """Beside an overflow, the cotangent of a huge value would be flushed to 0 without one."""
        return min(math.sqrt(self.edge), 1e18) if self.operand is None else 1

    def distance(self, operands: list[Any], result: Any) -> Any:
        """That of the nearest element. One that is there already is masked, and does not count."""
        if self.operand is None:
            sizes = jnp.abs(retype.FLOAT32.cast(result))
            largest = jnp.max(jnp.where(jnp.isfinite(sizes), sizes, 0), initial=1e-30)
            return (math.log(self.edge) - jnp.log(largest)).astype(jnp.float32)
        gaps = retype.FLOAT32.cast(operands[self.operand]) - self.edge
        gaps = gaps * self.side if self.side and jnp.isrealobj(gaps) else jnp.abs(gaps)
        return jnp.min(jnp.where(gaps > 0, gaps, jnp.inf), initial=jnp.inf).astype(jnp.float32)


class Sites:
    """The operations that can make NaN or Inf of ordinary numbers. Layers share theirs.

    Attributes:
        hazards_at: For each operation, the numbers of its `hazards`.
    """

    def __init__(self, program: Program) -> None:
        numbers, hazards = dict[object, int](), dict[Hazard, int]()
        self.of: dict[Op, int] = {}
        self.hazards_at: dict[Op, list[int]] = {}
        for op in filter(_is_site, program.walk()):
            site = self.of[op] = numbers.setdefault(
                (op.site.calls, op.name, op.backward), len(numbers)
            )
            self.hazards_at[op] = [hazards.setdefault(x, len(hazards)) for x in _hazards(op, site)]
        self.count, self.hazards = len(numbers), list(hazards)


def _is_site(op: Op) -> bool:
    if op.programs or not any(is_inexact(x.aval) for x in op.outputs):
        return False
    record = op.record
    return bool(record.has_edge or record.steep_at or record.is_derivative_term or _overflows(op))


def _overflows(op: Op) -> bool:
    """In float32 it takes an exponential. A sum or product of ordinary numbers will not do."""
    return op.record.grows_fast or (op.record.overflows and retype.is_narrow(op.outputs[0].aval))


def _hazards(op: Op, site: int) -> Iterator[Hazard]:
    if _overflows(op):
        yield Hazard(site, edge=float(jnp.finfo(op.outputs[0].aval.dtype).max))
    if op.params.get("y", -1) >= 0:  # a whole power has its pole only if it is negative
        return
    for position, atom in enumerate(op.inputs):
        for edge in _EDGES if isinstance(atom, Var) and is_inexact(atom.aval) else ():
            below, at, above = (_with(op, position, edge + step) for step in (-1e-3, 0, 1e-3))
            side = int(op.record.is_undefined_at(*below)) - int(op.record.is_undefined_at(*above))
            if side or op.record.has_pole_at(*at):
                yield Hazard(site, position, edge, side)


def _with(op: Op, position: int, value: float) -> list[float]:
    return [value if i == position else _HARMLESS for i in range(len(op.inputs))]
