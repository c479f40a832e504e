"""An interpreter that carries, beside each bad element, the tag of its birth."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nanguard._arrays.predicates import is_discrete, is_inexact
from nanguard._compat import jaxprs
from nanguard._diagnosis.origin import rules, tags
from nanguard._program.interpreter import Interpreter, Progress, Tagged
from nanguard._program.ir import Branch, Const, Loop, Op, Var

# The values whose badness is to be explained; True where only NaN counts.
Targets = Mapping[Var, bool]


@dataclasses.dataclass(frozen=True)
class Question:
    """What a replay looks for.

    Attributes:
        births: Where a value counts as born. "bad": where it is first NaN or Inf. "nan": where it
            is first NaN. "cotangent": where a cotangent is first multiplied by it.
        blames_libraries: Whether a library's NaN or Inf constant is born in its call. If not, it
            counts as written, like the user's.
        unprobed: Primitives whose results only pass their operands' tags on.
    """

    births: Literal["bad", "nan", "cotangent"] = "bad"
    blames_libraries: bool = True
    unprobed: Collection[str] = ()


class Tagger(Interpreter):
    """Gives every birth the same `label`. `state` is the best birth that has reached a target."""

    def __init__(
        self,
        targets: Targets,
        question: Question,
        state: Any = tags.CLEAN,
        label: Any = tags.ELSEWHERE,
    ) -> None:
        self.targets = targets
        self.question = question
        self.state = state
        self.label = label

    def constant(self, const: Const) -> Tagged:
        if self.question.births == "cotangent" or not is_inexact(const.aval):
            return Tagged(const.value)
        if np.isfinite(value := np.asarray(const.value)).all():
            return Tagged(const.value)
        is_blamed = const.is_librarys and self.question.blames_libraries
        label = tags.UNREAD if is_blamed else tags.UNREAD | tags.WRITTEN
        return Tagged(const.value, tags.of_source(value, label, np))

    def primitive(self, op: Op, inputs: list[Tagged]) -> list[Tagged]:
        return [] if op.is_fatal_check else self.apply(op, *self.prepared(op, inputs, self.label))

    def prepared(self, op: Op, inputs: list[Tagged], label: Any) -> tuple[list[Tagged], Any]:
        """The operands with the tags that count for `op`, and the label for its births."""
        if op.tests_own_difference:
            return [Tagged(x.value) for x in inputs], label
        if self.question.births == "cotangent":
            is_product = op.name in ("mul", "div") or op.record.family == "contraction"
            return inputs, label if op.site.on_cotangents and is_product else tags.CLEAN
        if self.question.births == "nan":
            inputs = list(map(_without_inf, inputs))
        return inputs, tags.UNREAD if op.is_fill else label

    def apply(self, op: Op, inputs: list[Tagged], label: Any) -> list[Tagged]:
        if op.name not in self.question.unprobed or not is_inexact(op.outputs[0].aval):
            return apply(op, inputs, label)
        (result,) = op.apply([x.value for x in inputs])
        (tag,) = rules.inherited(op, inputs, [result])
        return [Tagged(result, jnp.minimum(rules.full(Tagged(result)), tag))]

    def observe(self, var: Var, x: Tagged) -> Tagged:
        if var in self.targets and x.tag is not None:
            self.state = jnp.minimum(self.state, self.birth_at_target(var, least(x.tag)))
        return x

    def birth_at_target(self, var: Var, least: Any) -> Any:
        return least[0 if self.targets[var] else 1]

    def full_tag(self, x: Tagged) -> Any:
        return rules.full(x) if rules.takes_tags(x.value) else None

    def merge_states(self, stacked: Any) -> None:
        self.state = stacked.min()

    # Decisions

    def branch(self, op: Branch, inputs: list[Tagged]) -> list[Tagged]:
        return picked_by(inputs[0], super().branch(op, inputs))

    def start(self, op: Loop, inputs: list[Tagged]) -> Progress:
        progress = super().start(op, inputs)
        if op.test is None or all(x.tag is None for x in inputs):
            return progress
        test = self.inherited_test(op, inputs, progress)
        if isinstance(answer := op.test.outputs[0], Var) and answer in self.targets:
            self.observe(answer, test)  # `iterate` observes the later ones
        return progress._replace(carry=picked_by(test, progress.carry))

    def iterate(self, op: Loop, inputs: list[Tagged], progress: Progress) -> Progress:
        progress = super().iterate(op, inputs, progress)
        if op.test is None:
            return progress
        (test,) = self.run(op.test, inputs[: op.test_consts] + progress.carry)
        return progress._replace(carry=picked_by(test, progress.carry))

    def is_stuck(self, op: Loop, inputs: list[Tagged], progress: Progress) -> Any:
        return self.state != tags.CLEAN

    def inherited_test(self, op: Loop, inputs: list[Tagged], progress: Progress) -> Tagged:
        """A `while`'s test, run so that nothing is born in it."""
        assert op.test is not None
        return self.without_births().run(op.test, inputs[: op.test_consts] + progress.carry)[0]

    def without_births(self) -> "Tagger":
        return Tagger({}, self.question, label=tags.CLEAN)


def least(tag: Any) -> Any:
    with jaxprs.on_mesh_of(tag):
        found = tags.least(tag)
    return jaxprs.for_this_mesh(found)


def picked_by(decision: Tagged, values: list[Tagged]) -> list[Tagged]:
    """The results of a branch or a loop, given its index or its test."""
    if decision.tag is None:
        return values
    return [
        Tagged(x.value, _picked_by(decision.tag, x))
        if is_discrete(x.value) or (is_inexact(x.value) and x.tag is not None)
        else x
        for x in values
    ]


@jax.jit
def _picked_by(decision: Any, x: Tagged) -> Any:
    # Under `vmap` a test has one element for each lane, and those are the carry's first axes.
    by = lax.expand_dims(jnp.asarray(decision), range(decision.ndim, jnp.ndim(x.value)))
    if is_discrete(x.value):
        return jnp.minimum(rules.full(x), by)
    return jnp.where(x.tag == tags.CLEAN, x.tag, tags.decided(x.tag, by))


def _without_inf(x: Tagged) -> Tagged:
    return x if x.tag is None else Tagged(x.value, x.tag | (x.tag >= tags.INF) * tags.CLEAN)


def can_give_birth(op: Op) -> bool:
    return any(is_inexact(var.aval) for var in op.outputs) and not op.record.only_moves_data


def apply(op: Op, inputs: Sequence[Tagged], label: Any) -> list[Tagged]:
    """Run one primitive. Its births get `label`."""
    operands = [
        Tagged(jnp.asarray(x.value), x.tag) if rules.takes_tags(x.value) else x for x in inputs
    ]
    results = op.apply([x.value for x in inputs])
    tainted = any(x.tag is not None for x in inputs)
    if not (any(map(rules.takes_tags, results)) and (tainted or can_give_birth(op))):
        return [Tagged(result) for result in results]
    if tainted or op.name == "gather":
        inherited = rules.inherited(op, operands, results)
    else:
        inherited = [tags.CLEAN] * len(results)
    return list(map(functools.partial(tagged, label), results, inherited))


def tagged(label: Any, result: Any, inherited: Any) -> Tagged:
    with jaxprs.on_mesh_of(result):
        if is_inexact(result):
            return Tagged(result, tags.of_result(result, inherited, jaxprs.for_this_mesh(label)))
        if is_discrete(result) and inherited is not tags.CLEAN:
            return Tagged(result, jnp.minimum(rules.full(Tagged(result)), inherited))
    return Tagged(result)
