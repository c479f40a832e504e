"""An interpreter that carries, beside each bad element, the tag of its birth."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nanguard._arrays.predicates import is_discrete, is_inexact
from nanguard._compat import jaxprs
from nanguard._diagnosis.origin import rules, tags
from nanguard._program.interpreter import Interpreter, Progress, Tagged
from nanguard._program.ir import Const, Loop, Op, Var

# The values whose badness is to be explained; True where only NaN counts.
Targets = Mapping[Var, bool]


class Masks(NamedTuple):
    """A question as data, so that one compiled loop can answer them all.

    Each is joined to a label by `|`: 0 lets such births count, and `CLEAN` leaves them untagged.
    """

    inf: Any
    outside_cotangent_products: Any

    def of_source(self, tag: Any) -> Any:
        return tag | self.outside_cotangent_products | (tag >= tags.INF) * self.inf

    def labels(self, op: Op, label: Any) -> tags.Labels:
        is_product = op.name in ("mul", "div") or op.record.family == "contraction"
        if not (is_product and op.site.on_cotangents):
            label = (tags.UNREAD if op.is_fill else label) | self.outside_cotangent_products
        return tags.Labels(label, label | self.inf)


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

    seconds_to_compile = 0.01

    def __init__(
        self,
        targets: Targets,
        question: Question,
        state: Any = tags.CLEAN,
        label: Any = tags.ELSEWHERE,
    ) -> None:
        self.targets, self.question, self.state, self.label = targets, question, state, label
        self.masks = Masks(*(tags.CLEAN * (question.births == x) for x in ("nan", "cotangent")))

    @property
    def kind(self) -> object:
        question = dataclasses.replace(self.question, births="bad")
        return type(self), question, frozenset(self.targets.items())

    def constant(self, const: Const) -> Tagged:
        if not is_inexact(const.aval) or np.isfinite(value := np.asarray(const.value)).all():
            return Tagged(const.value)
        is_blamed = const.is_librarys and self.question.blames_libraries
        label = tags.UNREAD if is_blamed else tags.UNREAD | tags.WRITTEN
        tag = self.masks.of_source(tags.of_source(value, label))
        return Tagged(const.value, tags.library_for(tag).asarray(tag))

    def primitive(self, op: Op, inputs: list[Tagged]) -> list[Tagged]:
        if op.is_fatal_check:
            return []
        if op.tests_own_difference:
            inputs = [Tagged(x.value) for x in inputs]
        return self.apply(op, inputs, self.masks.labels(op, self.label))

    def apply(self, op: Op, inputs: list[Tagged], labels: tags.Labels) -> list[Tagged]:
        if op.name not in self.question.unprobed or not is_inexact(op.outputs[0].aval):
            return apply(op, inputs, labels)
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

    def picked_by(self, decision: Tagged, values: list[Tagged]) -> list[Tagged]:
        """The results of a branch or a loop, given its index or its test."""
        if decision.tag is None:
            return values
        return [
            Tagged(x.value, _picked_by(decision.tag, x))
            if is_discrete(x.value) or (is_inexact(x.value) and x.tag is not None)
            else x
            for x in values
        ]

    def start(self, op: Loop, inputs: list[Tagged]) -> Progress:
        progress = super().start(op, inputs)
        if op.test is None or all(x.tag is None for x in inputs):
            return progress
        test = self.inherited_test(op, inputs, progress)
        if isinstance(answer := op.test.outputs[0], Var) and answer in self.targets:
            self.observe(answer, test)  # `iterate` observes the later ones
        return progress._replace(carry=self.picked_by(test, progress.carry))

    def iterate(self, op: Loop, inputs: list[Tagged], progress: Progress) -> Progress:
        progress = super().iterate(op, inputs, progress)
        if op.test is None:
            return progress
        (test,) = self.run(op.test, inputs[: op.test_consts] + progress.carry)
        return progress._replace(carry=self.picked_by(test, progress.carry))

    def is_stuck(self, op: Loop, inputs: list[Tagged], progress: Progress) -> Any:
        return self.state != tags.CLEAN

    def inherited_test(self, op: Loop, inputs: list[Tagged], progress: Progress) -> Tagged:
        """A `while`'s test, run so that nothing is born in it."""
        assert op.test is not None
        return self.without_births().run(op.test, inputs[: op.test_consts] + progress.carry)[0]

    def without_births(self) -> "Tagger":
        quiet = Tagger({}, self.question, label=tags.CLEAN)
        quiet.masks = self.masks
        return quiet


def least(tag: Any) -> Any:
    with jaxprs.on_mesh_of(tag):
        found = tags.least(tag)
    return jaxprs.for_this_mesh(found)


def _picked_by(decision: Any, x: Tagged) -> Any:
    xp = tags.library_for(decision, *x)
    # Under `vmap` a test has one element for each lane, and those are the carry's first axes.
    by = xp.expand_dims(decision, tuple(range(decision.ndim, np.ndim(x.value))))
    if is_discrete(x.value):
        return xp.asarray(tags.minimum(rules.full(x), by))
    return tags.where(x.tag == tags.CLEAN, x.tag, tags.decided(x.tag, by))


def can_give_birth(op: Op) -> bool:
    return any(is_inexact(var.aval) for var in op.outputs) and not op.record.only_moves_data


def apply(op: Op, inputs: Sequence[Tagged], labels: tags.Labels) -> list[Tagged]:
    """Run one primitive, and give its births the `labels`."""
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
    return list(map(functools.partial(tagged, labels), results, inherited))


def tagged(labels: tags.Labels, result: Any, inherited: Any) -> Tagged:
    with jaxprs.on_mesh_of(result):
        if is_inexact(result):
            labels = tags.Labels(*map(jaxprs.for_this_mesh, labels))
            return Tagged(result, _of_result(result, inherited, labels))
        if is_discrete(result) and inherited is not tags.CLEAN:
            return Tagged(result, jnp.minimum(rules.full(Tagged(result)), inherited))
    return Tagged(result)


_of_result = jax.jit(tags.of_result)  # so that it is traced once for each shape
