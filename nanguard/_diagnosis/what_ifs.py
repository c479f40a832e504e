"""Tries the obvious fixes on the failing call. Only those that really ran are reported."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from nanguard._arrays import naming
from nanguard._arrays.predicates import is_inexact
from nanguard._compat import platforms
from nanguard._diagnosis import batches
from nanguard._diagnosis.explain.facts import Fact, Sentence, fact
from nanguard._diagnosis.finding import Finding
from nanguard._diagnosis.origin.birth import Birth
from nanguard._diagnosis.trial import Trial
from nanguard._execution import retype
from nanguard._failure import Replay
from nanguard._program import capture
from nanguard._program.ir import Op
from nanguard._trouble import Contained
from nanguard.report import WhatIf

_IN_FLOAT32 = "when this step runs in float32"
_AT_HIGHEST = 'at the "highest" matmul precision'
_NEAR_AN_EDGE = ("outside_domain", "pole", "singular_matrix", "singular_derivative", "rounding")
_FEW_ROWS = 0.25  # of the batch


def run(trial: Trial, finding: Finding) -> list[WhatIf]:
    if finding.birth is None or finding.is_given or jax.process_count() > 1:
        return []
    tried = []
    may_be_rounding = finding.cause in _NEAR_AN_EDGE
    for attempt in (_without_rows, _in_float32, *[_at_highest_precision] * may_be_rounding):
        with Contained():  # one that cannot run has nothing to report
            tried.append(attempt(trial, finding.birth))
    return [what_if for what_if in tried if what_if is not None]


def with_what_helped(hint: Sequence[Sentence], tried: Sequence[WhatIf]) -> list[Sentence]:
    helped = {what_if.change for what_if in tried if what_if.finite}
    if _AT_HIGHEST in helped:  # other advice would take the operands for right
        said = "A float32 matmul rounds its factors to fewer bits here, and that decides it."
        advice = """Pass it `precision="highest"`. For all that name no precision, set
            `jax.default_matmul_precision("highest")`."""
        hint = [*(x for x in hint if isinstance(x, Fact)), fact("precision", said), advice]
    if _IN_FLOAT32 in helped:
        hint = [*hint, fact("float32", "Computing this part in float32 avoids it.")]
    return list(hint)


def _without_rows(trial: Trial, birth: Birth) -> WhatIf | None:
    """Put a good row in the bad rows' place."""
    result = birth.result
    size = result.shape[0] if result.ndim else 0
    batch = batches.leaves_with_rows(trial.replay, size)
    if not batch or not is_inexact(result) or _mixes_rows(birth):
        return None
    bad = jnp.isnan(result) if birth.kind == "nan" else jnp.isinf(result)
    is_bad = np.asarray(bad.any(axis=tuple(range(1, result.ndim))))
    if is_bad.sum() > max(1, size * _FEW_ROWS) or is_bad.all():
        return None
    sources = np.where(is_bad, is_bad.argmin(), np.arange(size))
    mended = batches.with_rows(batch, sources)
    rows = batches.listed(trial.replay, batch, np.flatnonzero(is_bad).tolist())
    change = f"without {rows} (row {is_bad.argmin()} stood in)"
    return WhatIf(change=change, finite=True) if trial.is_finite(mended) else None


def _mixes_rows(birth: Birth) -> bool:
    """The rows of one matrix that is factorised, or solved for, are no batch."""
    op = birth.path[-1]
    is_solve = isinstance(op, Op) and op.name in ("cholesky", "lu", "triangular_solve")
    return is_solve and birth.result.ndim == 2


def _in_float32(trial: Trial, birth: Birth) -> WhatIf | None:
    fn, arguments = trial.replay.fn, trial.replay.arguments
    if not (_has_narrow_floats(trial.replay) and isinstance(birth.path[-1], Op) and arguments):
        return None
    # Tracing again matters: a constant such as 1e-8 is already 0 in a float16 jaxpr.
    wide = {path: retype.FLOAT32.cast(x) for path, x in trial.replay.inputs if retype.is_narrow(x)}
    arguments = naming.with_argument_leaves(fn, *arguments, wide)
    trace, inputs = capture.capture(fn, arguments), capture.traced_inputs(fn, arguments)
    replay = Replay(fn=fn, load=lambda: (inputs, arguments), trace=lambda: trace)
    finite = dataclasses.replace(trial, replay=replay).is_finite_in(retype.Widened(retype.FLOAT32))
    # Where the code itself names a narrow dtype, its constants and random bits are still narrow.
    is_telling = finite or not _has_narrow_floats(replay)
    return WhatIf(change=_IN_FLOAT32, finite=finite) if is_telling else None


def _at_highest_precision(trial: Trial, birth: Birth) -> WhatIf | None:
    if not isinstance(op := birth.path[-1], Op):
        return None
    before = trial.replay.trace().for_replay.slice(op.outputs).walk()
    if not any(retype.rounds_its_factors(x, platforms.of_replay()) for x in before):
        return None
    return WhatIf(change=_AT_HIGHEST, finite=trial.is_finite_in(retype.AtHighestPrecision()))


def _has_narrow_floats(replay: Replay) -> bool:
    ops = replay.trace().for_replay.walk()
    return any(retype.is_narrow(var.aval) for op in ops for var in op.outputs)
