"""Runs a long loop without tags, except for the few iterations in which something turns bad.

Compiling a loop with tags takes three times as long as compiling it bare. But most iterations only
pass on what they were given: nothing bad, or the same bad elements. So the loop runs bare, and
stops before an iteration in which an element of its carry turns bad, or a stacked result turns
worse than any before. That one runs op by op, with tags, as do the next until these have settled.

An element that stays bad through the bare iterations keeps its tag, if it did so in the last tagged
one. Any other bad element is `UNSURE`; if the answer depends on it, the search runs with tags.
"""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nanguard._arrays.predicates import is_inexact
from nanguard._diagnosis.origin import op_by_op, tags
from nanguard._program.interpreter import Interpreter, Progress, Tagged, row_of
from nanguard._program.ir import Loop

if TYPE_CHECKING:
    from nanguard._diagnosis.origin.passes import Pass

LEAST_SIZE = 64  # operations. A shorter body compiles with tags in about a second
_MOST_EVENTFUL = 64  # iterations of one loop in one pass


def skim(
    walk: Pass, op: Loop, inputs: list[Tagged], progress: Progress, stop: int
) -> tuple[Progress, bool]:
    """Also gives whether it came to `stop` or to the loop's end, before too much had happened."""
    before = progress.carry
    is_settled = all(x.tag is None or not (x.tag != tags.CLEAN).any() for x in before)
    is_settled &= all(op_by_op.is_finite(x.value) for x in before if is_inexact(x.value))
    while progress.done < stop:
        if is_settled:
            progress, met_event = _run_bare(walk, op, inputs, progress, stop, before)
            if not met_event:
                break
        if not walk.goes_on(op, inputs, progress):
            break
        if walk.eventful_iterations[op] == _MOST_EVENTFUL:
            return progress, False
        walk.eventful_iterations[op] += 1
        before, progress = progress.carry, walk.open_iteration(op, inputs, progress)
        is_settled = not any(map(_is_unsettled, before, progress.carry))
    return progress, True


def run_through(walk: Pass, op: Loop, values: list[Any]) -> list[Any]:
    """A scan's results, from the same bare loop, which now stops for nothing."""
    assert op.length is not None
    start = walk.start(op, inputs := [Tagged(x) for x in values])
    skimmer = _Skimmer(op, [np.int8(0)] * len(start.stacked), may_halt=False)
    end = walk.run_compiled(skimmer, op, inputs, _untagged(start), op.length)
    return [x.value for x in end.carry + end.stacked]


def _untagged(progress: Progress) -> Progress:
    return Progress(progress.done, *([Tagged(x.value) for x in part] for part in progress[1:]))


def _is_unsettled(old: Tagged, new: Tagged) -> bool:
    """Whether an element has turned bad, or an earlier birth has spread to it."""
    if not is_inexact(old.value):
        return False
    has_spread = (new.tag < old.tag) & (new.tag & tags.LABEL < tags.ELSEWHERE)
    return bool((_has_turned(old.value, new.value) | has_spread).any())


def _run_bare(
    walk: Pass, op: Loop, inputs: list[Tagged], progress: Progress, stop: int, before: list[Tagged]
) -> tuple[Progress, bool]:
    worst = [_worst(x.value) for x in progress.stacked]
    skimmer = _Skimmer(op, jax.device_get(worst), may_halt=True)
    end = walk.run_compiled(
        skimmer, op, [Tagged(x.value) for x in inputs], _untagged(progress), stop
    )
    if end.done == progress.done:
        return progress._replace(stacked=_with_tags(end.stacked, progress.stacked)), skimmer.state
    walk.search.has_skimmed = True
    carry = list(map(_carried, end.carry, progress.carry, before))
    stacked = list(map(_stacked, _with_tags(end.stacked, progress.stacked)))
    return Progress(end.done, carry, stacked), skimmer.state


def _with_tags(values: list[Tagged], tagged: list[Tagged]) -> list[Tagged]:
    return [Tagged(x.value, old.tag) for x, old in zip(values, tagged, strict=True)]


def _carried(now: Tagged, last: Tagged, before_last: Tagged) -> Tagged:
    if last.tag is None or not (last.tag != tags.CLEAN).any():
        return Tagged(now.value, last.tag)
    is_kept = (last.tag == before_last.tag) | (last.tag == tags.CLEAN)
    tag = tags.where(is_kept, last.tag, last.tag & tags.INF | tags.UNSURE)
    if is_inexact(now.value):
        tag = tags.where(_kind(now.value) == 0, tags.CLEAN, tag)
    return Tagged(now.value, tag)


def _stacked(rows: Tagged) -> Tagged:
    if not is_inexact(rows.value) or not (rows.tag != tags.CLEAN).any():
        return rows
    unsure = tags.of_source(rows.value, tags.UNSURE)
    return Tagged(rows.value, tags.where(rows.tag == tags.CLEAN, unsure, rows.tag))


def _kind(value: Any) -> Any:
    """0 for a finite element, 1 for Inf and 2 for NaN."""
    library = tags.library_for(value)
    return (~library.isfinite(value)).astype(np.int8) + library.isnan(value).astype(np.int8)


def _worst(value: Any) -> Any:
    return _kind(value).max(initial=0) if is_inexact(value) else np.int8(0)


def _has_turned(old: Any, new: Any) -> Any:
    return ((kind := _kind(new)) != 0) & (kind != _kind(old))


class _Skimmer(Interpreter):
    """`worst` are the worst kinds that the stacked results hold. `state` says that it halted."""

    def __init__(self, op: Loop, worst: list[Any], *, may_halt: bool) -> None:
        self.op, self.settings, self.state = op, (worst, np.bool_(may_halt)), np.False_

    def halts(self, op: Loop) -> Any:
        return self.state if op is self.op else False

    def iterate(self, op: Loop, inputs: list[Tagged], progress: Progress) -> Progress:
        after = super().iterate(op, inputs, progress)
        if op is not self.op:
            return after
        pairs = zip(progress.carry, after.carry, strict=True)
        events = [_has_turned(x.value, y.value).any() for x, y in pairs if is_inexact(x.value)]
        for rows, worst in zip(after.stacked, self.settings[0], strict=True):
            if is_inexact(rows.value):
                events.append(_worst(row_of(rows.value, op.position(progress.done))) > worst)
        self.state = functools.reduce(operator.or_, events, jnp.bool_(False)) & self.settings[1]
        done, carry = lax.cond(self.state, lambda: progress[:2], lambda: after[:2])
        return Progress(done, carry, after.stacked)
