"""An interpreter that carries, beside each bad element, the tag of its birth."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from nanguard._arrays.predicates import is_inexact
from nanguard._diagnosis import rules, tags
from nanguard._program.interpreter import Interpreter, Tagged
from nanguard._program.ir import Const, Op, Var

# The values whose badness is to be explained; True where only NaN counts.
Targets = Mapping[Var, bool]


class Tagger(Interpreter):
    """Gives every birth the same `label`. `state` is the best birth that has reached a target."""

    def __init__(
        self,
        targets: Targets,
        state: Any = tags.CLEAN,
        label: Any = tags.ELSEWHERE,
        unprobed: Collection[str] = (),
    ) -> None:
        self.unprobed = unprobed  # primitives whose results only pass their operands' tags on
        self.targets = targets
        self.state = state
        self.label = label

    def constant(self, const: Const) -> Tagged:
        if not is_inexact(const.aval) or np.isfinite(value := np.asarray(const.value)).all():
            return Tagged(const.value)
        return Tagged(const.value, tags.of_source(value, tags.WRITTEN | tags.UNREAD, np))

    def primitive(self, op: Op, inputs: list[Tagged]) -> list[Tagged]:
        return [] if op.is_fatal_check else self.apply(op, inputs, self.label)

    def apply(self, op: Op, inputs: list[Tagged], label: Any) -> list[Tagged]:
        if op.name not in self.unprobed or not is_inexact(op.outputs[0].aval):
            return apply(op, inputs, label)
        (result,) = op.apply([x.value for x in inputs])
        (tag,) = rules.inherited(op, inputs, [result])
        return [Tagged(result, jnp.minimum(rules.full(Tagged(result)), tag))]

    def observe(self, var: Var, x: Tagged) -> Tagged:
        if var in self.targets and x.tag is not None:
            self.state = jnp.minimum(self.state, self.birth_at_target(var, tags.least(x.tag)))
        return x

    def birth_at_target(self, var: Var, least: Any) -> Any:
        return least[0 if self.targets[var] else 1]

    def full_tag(self, x: Tagged) -> Any:
        return rules.full(x) if is_inexact(x.value) else None

    def merge_states(self, stacked: Any) -> None:
        self.state = stacked.min()


def can_give_birth(op: Op) -> bool:
    return any(is_inexact(var.aval) for var in op.outputs) and not rules.only_moves_data(op.name)


def apply(op: Op, inputs: Sequence[Tagged], label: Any) -> list[Tagged]:
    """Run one primitive. Its births get `label`."""
    operands = [Tagged(jnp.asarray(x.value), x.tag) if is_inexact(x.value) else x for x in inputs]
    results = op.apply([x.value for x in inputs])
    tainted = any(x.tag is not None for x in inputs)
    if not (any(map(is_inexact, results)) and (tainted or can_give_birth(op))):
        return [Tagged(result) for result in results]
    if tainted or op.name == "gather":
        inherited = rules.inherited(op, operands, results)
    else:
        inherited = [tags.CLEAN] * len(results)
    return [
        Tagged(result, tags.of_result(result, tag, label)) if is_inexact(result) else Tagged(result)
        for result, tag in zip(results, inherited, strict=True)
    ]
