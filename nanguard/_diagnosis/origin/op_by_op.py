"""Runs one primitive at a time.

Compiling is the cost. So equal operations share a kernel, and numpy does what it can reach.
"""

import dataclasses
import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nanguard._arrays.predicates import is_discrete, is_in_host_memory, is_inexact
from nanguard._compat import jaxprs, jits, platforms
from nanguard._diagnosis.origin import rules, tagger, tags
from nanguard._execution import shortcuts
from nanguard._program.interpreter import Tagged
from nanguard._program.ir import Atom, Op, Var

_SMALL = 1 << 20  # elements; up to here, compiling well takes longer than running badly
_NO_BIRTHS = np.full(2, tags.CLEAN)


@dataclasses.dataclass(frozen=True)
class _Function:
    """An operation, compared by what it computes."""

    key: Any
    is_small_on_cpu: bool
    op: Op = dataclasses.field(compare=False)


class _Kernels(NamedTuple):
    """One operation, compiled twice: for its results, and for the tags that they inherit."""

    results: Any
    inherited: Any


class _Plan(NamedTuple):
    """All that is worked out once for an operation, which a loop may run many times."""

    kernels: _Kernels
    shortcut: shortcuts.Shortcut | None
    can_give_birth: bool


class OpByOp(tagger.Tagger):
    """A tagger for straight-line programs, such as a `while`'s test, outside any trace."""

    def apply(self, op: Op, inputs: list[Tagged], label: Any) -> list[Tagged]:
        return list(map(without_clean_tag, apply(op, inputs, label)[0]))


def without_clean_tag(x: Tagged) -> Tagged:
    return Tagged(x.value) if x.tag is None or least(x.tag)[1] == tags.CLEAN else x


def apply(op: Op, inputs: Sequence[Tagged], label: Any) -> tuple[list[Tagged], list[Any]]:
    """As `tagger.apply`, and each result's `tags.least`. Finite results get no tags."""
    plan, operands = _plan(op), [x.value for x in inputs]
    if plan.shortcut and (arrays := shortcuts.operands(op, operands)):
        values = [np.asarray(plan.shortcut(*arrays))]
    else:
        values = plan.kernels.results(operands)
    known = [x for x in inputs if x.tag is not None]
    may_decide = known and any(map(is_discrete, values))
    if not may_decide and (
        not (known or plan.can_give_birth) or all(map(is_finite, filter(is_inexact, values)))
    ):
        return [Tagged(value) for value in values], []
    is_float = not may_decide and all(is_inexact(x.value) for x in known)
    blends = op.record.family == "arithmetic" and op.name != "complex"
    found: Sequence[Any]
    if not known and op.name != "gather":
        found = [tags.CLEAN] * len(values)
    elif blends and is_float and len(known) == 1:
        found = [known[0].tag]
    elif blends and is_float and all(suits_numpy(x.tag) for x in known):
        found = [functools.reduce(np.minimum, (np.asarray(x.tag) for x in known))]
    else:
        found = inherited(op, inputs, values)
    tagged = [_tagged(*pair, label) for pair in zip(values, found, strict=True)]
    return [x for x, _ in tagged], [least for _, least in tagged]


def inherited(op: Op, inputs: Sequence[Tagged], results: list[Any]) -> Sequence[Any]:
    """As `rules.inherited`."""
    plan, data = _plan(op), rules.data_positions(op)
    is_moved = plan.shortcut and op.record.only_moves_data and type(results[0]) is np.ndarray
    if is_moved and all(x.tag is None or i in data for i, x in enumerate(inputs)):
        moved = [full_tag(x) if i in data else x.value for i, x in enumerate(inputs)]
        return [plan.shortcut(*map(np.asarray, moved))]  # type: ignore[misc]
    return plan.kernels.inherited(list(inputs), results)  # type: ignore[no-any-return]


def full_tag(x: Tagged) -> Any:
    """As `rules.full`."""
    if x.tag is None and suits_numpy(x.value):
        return np.full(np.shape(x.value), tags.CLEAN)
    return rules.full(x)


def is_finite(value: Any) -> bool:
    if is_in_host_memory(value):
        return bool(np.isfinite(np.asarray(value)).all())
    with jaxprs.on_mesh_of(value):
        return bool(np.asarray(_all_finite(value)))


def least(tag: Any) -> np.ndarray:
    if suits_numpy(tag):
        tag = np.asarray(tag)
        return _NO_BIRTHS if tag.min(initial=tags.CLEAN) == tags.CLEAN else tags.least(tag, np)
    with jaxprs.on_mesh_of(tag):
        return np.asarray(_least(tag))


def _tagged(value: Any, inherited: Any, label: Any) -> tuple[Tagged, np.ndarray]:
    if not rules.takes_tags(value):
        return Tagged(value), _NO_BIRTHS
    if not (suits_numpy(value) and suits_numpy(inherited)):
        tag, is_unchanged = _tag_on_device(label, value, inherited)
        if is_unchanged:  # an optimiser makes many arrays of one gradient: let them share its tags
            tag = inherited
    elif is_inexact(value):
        tag = tags.of_result(np.asarray(value), np.asarray(inherited), label, np)
    else:
        tag = np.broadcast_to(np.asarray(inherited), value.shape)
    return Tagged(value, tag), least(tag)


def suits_numpy(array: Any) -> bool:
    return np.size(array) <= _SMALL and is_in_host_memory(array)


@jax.jit
def _tag_on_device(label: Any, value: Any, inherited: Any) -> tuple[Any, Any]:
    tag = tagger.tagged(label, value, inherited).tag
    with jaxprs.on_mesh_of(tag):
        return tag, jax.typeof(tag) == jax.typeof(inherited) and (tag == inherited).all()


_least = jax.jit(tags.least)
_all_finite = jax.jit(lambda value: jnp.isfinite(value).all())


_by_op: weakref.WeakKeyDictionary[Op, _Plan] = weakref.WeakKeyDictionary()


def _plan(op: Op) -> _Plan:
    if (found := _by_op.get(op)) is None:
        function = _function(op)
        shortcut = shortcuts.of(op) if function.is_small_on_cpu else None
        found = _by_op[op] = _Plan(_kernels(function), shortcut, tagger.can_give_birth(op))
    return found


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


@functools.lru_cache(maxsize=512)
def _kernels(function: _Function) -> _Kernels:
    op = function.op
    # Compiled hastily, a function that saturates may miss its limit by a last bit.
    unoptimised = function.is_small_on_cpu and not op.record.limits
    jit = functools.partial(
        jits.plain_jit,
        compiler_options={"xla_backend_optimization_level": 0} if unoptimised else None,
    )
    return _Kernels(jit(lambda xs: op.apply(xs)), jit(lambda xs, ys: rules.inherited(op, xs, ys)))
