"""Finds a `tanh`, a sigmoid or an `exp` that was rounded to its limit, and so caused a failure.

Any arithmetic may lie in between. A suspect counts only if the failure goes away once its results
have been moved a little off the limit.
"""

import itertools
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from nanguard._arrays.predicates import is_inexact
from nanguard._diagnosis.explain import describe
from nanguard._diagnosis.explain.evidence import Evidence, once
from nanguard._diagnosis.explain.facts import Fact, equation, fact
from nanguard._diagnosis.explain.lineage import Element, ElementOp, Lineage

_MOST_TRIED = 2
_NUDGE = 8  # units in the last place, so that the rounding that follows leaves some of it


@once
def behind(evidence: Evidence, position: int) -> ElementOp | None:
    """The saturated step behind one operand of the operation that failed."""
    can_saturate = any(op.record.limits for op in evidence.search.program.walk())
    if not (can_saturate and evidence.step and evidence.step.inputs):
        return None
    suspects = _suspects(evidence.lineage, evidence.step.inputs[position])
    tried = itertools.islice(suspects, _MOST_TRIED)
    return next((step for step, nudged in tried if evidence.is_mended_by(step, nudged)), None)


def as_fact(step: ElementOp) -> Fact:
    sentence = f"Rounding made it so: {step.op.name} is at its limit at {describe.place(step.op)}"
    return fact("saturated", f"{sentence}: {equation(step)}.", step)


def _suspects(lineage: Lineage, operand: Element) -> Iterator[tuple[ElementOp, np.ndarray]]:
    eps = 0.0  # of the narrowest float on the way: a cast may be what does the rounding
    for step in lineage.ancestors(operand):
        if is_inexact(step.results[0]):
            eps = max(eps, float(jnp.finfo(step.results[0].dtype).eps))
        if not step.op.record.limits or np.iscomplexobj(step.results[0]):
            continue
        x, result = (np.asarray(a, np.float64) for a in (step.operands[0], step.results[0]))
        low, high = step.op.record.limits
        limit = np.where(result > (low + high) / 2, high, low)
        is_rounded = (np.abs(result - limit) <= eps / 2 * np.abs(limit)) & (x != 0) & np.isfinite(x)
        if is_rounded[step.element.index]:
            goes_up = (limit == low) | ((step.op.name == "exp") & (x > 0))
            nudged = limit + np.where(goes_up, 1, -1) * _NUDGE * eps
            yield step, np.where(is_rounded, nudged, result).astype(step.results[0].dtype)
