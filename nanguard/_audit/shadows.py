"""Estimates in one pass what each line adds to the results' error.

Beside each value runs its wide *shadow*, with the shares that earlier lines have in the gap between
the two. An operation mixes those by how far each operand's gap moves its result, and adds a share
for its own rounding. It cannot tell the parts of one gap apart, so a part that later cancels is
still counted, as a shift of all logits is. So the largest shares are then checked by experiments.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nanguard._audit.distances import distance, shares_of
from nanguard._audit.mixed import Arithmetic, MixedRun
from nanguard._audit.places import AuditRun, Place, Places
from nanguard._execution.executor import Session
from nanguard._program.interpreter import Tagged, row_of
from nanguard._program.ir import Branch, Const, Loop, Mapped, Op

Shares = Mapping[Place, float]

_NEGLIGIBLE = 1e-5
_SUMS = ("add", "add_any", "sub")  # an operand's gap passes through these as it is


class Shadow(NamedTuple):
    """A value that has none is exact. A constant's has no `shares`: they go to its reader."""

    wide: Any
    gap: float
    shares: Shares


def can_run(places: Places) -> bool:
    """It runs everything op by op."""
    ops = places.trace.for_replay.walk()
    return not any(
        isinstance(op, Mapped) or (isinstance(op, Loop) and not places.is_short(op)) for op in ops
    )


def blend(errors: Sequence[float], parts: Sequence[Shares]) -> Shares:
    total: dict[Place, float] = collections.defaultdict(float)
    for weight, shares in zip(shares_of(errors), parts, strict=True):
        for place, share in shares.items():
            total[place] += weight * share
    return {place: share for place, share in total.items() if share > _NEGLIGIBLE}


class ShadowRun(AuditRun):
    def __init__(self, session: Session, places: Places, arithmetic: Arithmetic) -> None:
        super().__init__(session)
        self.places, self.arithmetic = places, arithmetic

    def as_output(self, x: Tagged) -> Shares:
        return x.tag.shares if x.tag else {}

    def constant(self, const: Const) -> Tagged:
        value, wide = super().constant(const).value, self.arithmetic.constants.get(const)
        return Tagged(value, None if wide is None else Shadow(wide, distance(value, wide), {}))

    def primitive(self, op: Op, inputs: list[Tagged]) -> list[Tagged]:
        narrow = [x.value for x in super().primitive(op, inputs)]
        inexact = [i for i, x in enumerate(inputs) if x.tag]
        if not (narrow and (inexact or self.arithmetic.rounds(op))):
            return list(map(Tagged, narrow))

        def wide_except(*positions: int) -> list[Any]:
            operands = [x.value if i in positions else _wide(x) for i, x in enumerate(inputs)]
            return self.arithmetic.wide(op, operands)

        wide, own = wide_except(), {self.places.of(self.path, op): 1.0}
        if op.record.family in ("copy", "move") or len(inexact) < 2 or op.name in _SUMS:
            effects = [inputs[i].tag.gap for i in inexact]
        else:
            effects = [_gap(wide_except(i), wide) for i in inexact]
        effects = effects if any(effects) else [1.0] * len(effects)  # they act only together
        shares = blend(effects, [inputs[i].tag.shares or own for i in inexact])
        if self.arithmetic.rounds(op):
            exact = wide_except(*inexact) if inexact else wide
            shares = blend([_gap(narrow, exact), _gap(exact, wide)], [own, shares])
        return [_shadowed(x, y, shares) for x, y in zip(narrow, wide, strict=True)]

    def branch(self, op: Branch, inputs: list[Tagged]) -> list[Tagged]:
        results, index = super().branch(op, inputs), inputs[0].tag
        if not (index and index.gap):
            return results
        other = MixedRun(self.session, self.places, self.arithmetic)
        wide = other.branch(op, [Tagged(_wide(x)) for x in inputs])
        pairs = zip(results, wide, strict=True)
        return [_shadowed(x.value, y.value, index.shares) for x, y in pairs]

    def loop(self, op: Loop, inputs: list[Tagged]) -> list[Tagged]:
        first_row, rows = op.body_consts + op.carried, []
        consts, carry = inputs[: op.body_consts], inputs[op.body_consts : first_row]
        for count in range(op.length or 0):
            position = np.int32(op.position(count))
            given = [_mapped(lambda x, i=position: row_of(x, i), x) for x in inputs[first_row:]]
            results = self.within((op, count), self.run, op.body, consts + carry + given)
            carry = results[: op.carried]
            rows.append(results[op.carried :])
        return carry + [_stacked(x) for x in zip(*rows[:: -1 if op.reverse else 1], strict=True)]


def _wide(x: Tagged) -> Any:
    return x.tag.wide if x.tag else x.value


def _gap(found: Sequence[Any], true: Sequence[Any]) -> float:
    return max(distance(x, y, sampled=True) for x, y in zip(found, true, strict=True))


def _shadowed(value: Any, wide: Any, shares: Shares) -> Tagged:
    return Tagged(value, Shadow(wide, _gap([value], [wide]), shares))


def _mapped(fn: Callable[..., Any], x: Tagged) -> Tagged:
    return _shadowed(fn(x.value), fn(x.tag.wide), x.tag.shares) if x.tag else Tagged(fn(x.value))


def _stacked(rows: Sequence[Tagged]) -> Tagged:
    def stack(arrays: list[Any]) -> Any:
        return (jnp if any(isinstance(x, jax.Array) for x in arrays) else np).stack(arrays)

    value, shadows = stack([x.value for x in rows]), [x.tag for x in rows if x.tag]
    if not shadows:
        return Tagged(value)
    shares = blend([x.gap for x in shadows], [x.shares for x in shadows])
    return _shadowed(value, stack([_wide(x).astype(shadows[0].wide.dtype) for x in rows]), shares)
