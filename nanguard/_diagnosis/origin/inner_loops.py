"""Runs a short loop with a large body bare, as one operation, if it is met again and again.

A simulator's step is the usual case. Op by op it would take most of a diagnosis, though it mostly
passes on a NaN that was born elsewhere. That can be tested without tags: if its results are finite
once the bad inputs have been made finite, those inputs are to blame.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from nanguard._arrays.predicates import is_inexact
from nanguard._diagnosis.origin import op_by_op, skimming, suspects, tags
from nanguard._execution import executor
from nanguard._program.interpreter import Tagged
from nanguard._program.ir import Loop

if TYPE_CHECKING:
    from nanguard._diagnosis.origin.passes import Pass

LEAST_SIZE = 400  # operations
LEAST_ITERATIONS = 8  # counting those of the loops around it
_MOST_BIRTHS = 4


def is_worth_compiling(op: Loop, path: executor.Path) -> bool:
    """If most of the body is another loop, it is that loop which is compiled."""
    if op.length is None or op.length > executor.FEW_ITERATIONS or op.body.size < LEAST_SIZE:
        return False
    around = (step.length or 1 for step in path if isinstance(step, Loop))
    inner = (x.body.size for x in op.body.walk() if isinstance(x, Loop))
    is_frequent = math.prod(around, start=op.length) >= LEAST_ITERATIONS
    return is_frequent and 2 * max(inner, default=0) < op.body.size


def results(walk: Pass, op: Loop, inputs: list[Tagged]) -> list[Tagged] | None:
    """None if a bad result may have been born in the loop, which must then be opened."""
    values = skimming.run_through(walk, op, [x.value for x in inputs])
    bad = {i: x for i, x in enumerate(values) if is_inexact(x) and not op_by_op.is_finite(x)}
    births = _nan_births(inputs) if bad else []
    if bad and not 0 < len(births) <= _MOST_BIRTHS:
        return None
    # From the last birth to the first, an element gets the tag of the latest that it cannot lack.
    found = {i: tags.of_source(x, tags.CLEAN) for i, x in bad.items()}
    for birth in reversed(births):
        tried = skimming.run_through(walk, op, [_without(birth, x) for x in inputs])
        for i, value in bad.items():
            is_mended = tags.library_for(tried[i]).isfinite(tried[i]) & (found[i] == tags.CLEAN)
            found[i] = tags.where(is_mended, tags.of_source(value, birth), found[i])
    if births and not all(op_by_op.is_finite(tried[i]) for i in bad):
        return None
    walk.search.has_skimmed = True
    return [Tagged(x, found.get(i)) for i, x in enumerate(values)]


def _nan_births(inputs: list[Tagged]) -> list[Any]:
    given = (np.unique(x.tag) for x in inputs if x.tag is not None and is_inexact(x.value))
    return sorted({tag for found in given for tag in found[found < tags.WRITTEN]})


def _without(birth: Any, x: Tagged) -> Any:
    """The value, finite where it descends from that birth or a later one."""
    if x.tag is None or not is_inexact(x.value):
        return x.value
    return suspects.made_finite(x.value, (x.tag >= birth) & (x.tag < tags.WRITTEN))
