"""Tags values outside any trace, where a finite result needs no tag and numpy can do the rest."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nanguard._arrays.predicates import is_discrete, is_in_host_memory, is_inexact
from nanguard._compat import jaxprs
from nanguard._diagnosis.origin import rules, tagger, tags
from nanguard._diagnosis.origin.tagger import Question, Tagger, Targets
from nanguard._execution import kernels
from nanguard._execution.executor import Executor, Path, Session
from nanguard._program.interpreter import Interpreter, Tagged
from nanguard._program.ir import Op

_NO_BIRTHS = np.full(2, tags.CLEAN)


class TaggingExecutor(Executor, Tagger):
    """Gives every birth the same `label`, in opened and unopened code alike."""

    def __init__(
        self, session: Session, targets: Targets, question: Question, focus: Path = ()
    ) -> None:
        Executor.__init__(self, session, focus)
        Tagger.__init__(self, targets, question)

    def apply(self, op: Op, inputs: list[Tagged], labels: tags.Labels) -> list[Tagged]:
        return apply(op, inputs, labels) if self.eager else super().apply(op, inputs, labels)

    def unopened(self, op: Op, start: int) -> Interpreter:
        return Tagger(self.targets, self.question, self.state, self.label)

    def take_over(self, op: Op, unopened: Interpreter, done: Any) -> None:
        self.state = unopened.state

    def without_births(self) -> Tagger:
        if not self.eager:
            return super().without_births()
        quiet = TaggingExecutor(self.session, {}, self.question)
        quiet.label = tags.CLEAN
        return quiet


def apply(op: Op, inputs: Sequence[Tagged], labels: tags.Labels) -> list[Tagged]:
    """As `tagger.apply`, but a result with nothing to tag gets no tag."""
    values = kernels.run(op, [x.value for x in inputs])
    known = [x for x in inputs if x.tag is not None]
    may_decide = known and any(map(is_discrete, values))
    may_be_bad = known or tagger.can_give_birth(op)
    if not may_decide and (not may_be_bad or all(map(is_finite, filter(is_inexact, values)))):
        return [Tagged(value) for value in values]
    is_blend = op.record.family == "arithmetic" and op.name != "complex" and not may_decide
    found: Sequence[Any]
    if not known and op.name != "gather":
        found = [tags.CLEAN] * len(values)
    elif is_blend and len(known) == 1 and is_inexact(known[0].value):
        found = [known[0].tag]
    else:
        found = inherited(op, inputs, values)
    return list(map(functools.partial(_tagged, labels), values, found))


def inherited(op: Op, inputs: Sequence[Tagged], results: list[Any]) -> Sequence[Any]:
    """As `rules.inherited`."""
    arrays = (*results, *(array for x in inputs for array in x if array is not None))
    if rules.takes_numpy(op) and all(type(x) is np.ndarray for x in arrays):
        return rules.inherited(op, list(inputs), results)
    found = kernels.compiled(op, rules.inherited)(list(inputs), results)
    return list(map(kernels.on_host, found))


def is_finite(value: Any) -> bool:
    if is_in_host_memory(value):
        return bool(np.isfinite(np.asarray(value)).all())
    with jaxprs.on_mesh_of(value):
        return bool(np.asarray(_all_finite(value)))


def least(tag: Any) -> np.ndarray:
    """As `tags.least`."""
    if not isinstance(tag, jax.Array):
        return _NO_BIRTHS if tag.min(initial=tags.CLEAN) == tags.CLEAN else tags.least(tag)
    with jaxprs.on_mesh_of(tag):
        return np.asarray(_least(tag))


def without_clean_tag(x: Tagged) -> Tagged:
    return Tagged(x.value) if x.tag is None or least(x.tag)[1] == tags.CLEAN else x


def _tagged(labels: tags.Labels, value: Any, inherited: Any) -> Tagged:
    if not rules.takes_tags(value) or (is_discrete(value) and inherited is tags.CLEAN):
        return Tagged(value)
    if isinstance(value, jax.Array) or isinstance(inherited, jax.Array):
        tag, is_unchanged = _tag_on_device(labels, value, inherited)
        # An optimiser makes many arrays of one gradient: let them share its tags.
        return Tagged(value, inherited if is_unchanged else tag)
    if is_inexact(value):
        return Tagged(value, np.asarray(tags.of_result(value, inherited, labels)))
    return Tagged(value, np.broadcast_to(inherited, value.shape))


@jax.jit
def _tag_on_device(labels: tags.Labels, value: Any, inherited: Any) -> tuple[Any, Any]:
    tag = tagger.tagged(labels, value, inherited).tag
    with jaxprs.on_mesh_of(tag):
        return tag, jax.typeof(tag) == jax.typeof(inherited) and (tag == inherited).all()


_least = jax.jit(tags.least)
_all_finite = jax.jit(lambda value: jnp.isfinite(value).all())
