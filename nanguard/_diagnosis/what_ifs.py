"""Tries the obvious fixes on the failing call. Only those that really ran are reported."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nanguard._arrays import naming, screening
from nanguard._arrays.predicates import is_inexact
from nanguard._arrays.screening import Selection
from nanguard._compat import jaxprs, jits
from nanguard._diagnosis import batches
from nanguard._diagnosis.blame import Finding, is_finite_with
from nanguard._diagnosis.explain import describe
from nanguard._diagnosis.origin.passes import Birth
from nanguard._execution.budget import Budget
from nanguard._failure import Replay
from nanguard._program import capture
from nanguard._program.interpreter import Interpreter, Progress, Tagged
from nanguard._program.ir import Loop, Op
from nanguard._trouble import Contained
from nanguard.report import WhatIf

IN_FLOAT32 = "when this step runs in float32"

_FEW_ROWS = 0.25  # of the batch


def run(replay: Replay, selection: Selection, finding: Finding, budget: Budget) -> list[WhatIf]:
    if finding.birth is None or finding.is_given or jax.process_count() > 1:
        return []
    tried = []
    for attempt in (_without_rows, _in_float32):
        with Contained():  # one that cannot run has nothing to report
            budget.check()
            tried.append(attempt(replay, selection, finding.birth))
    return [what_if for what_if in tried if what_if is not None]


def _without_rows(replay: Replay, selection: Selection, birth: Birth) -> WhatIf | None:
    """Put a good row in the bad rows' place."""
    result = birth.result
    size = result.shape[0] if result.ndim else 0
    batch = batches.leaves_with_rows(replay, size)
    if not batch or not is_inexact(result) or _mixes_rows(birth):
        return None
    bad = jnp.isnan(result) if describe.kind_of(birth) == "nan" else jnp.isinf(result)
    is_bad = np.asarray(bad.any(axis=tuple(range(1, result.ndim))))
    if is_bad.sum() > max(1, size * _FEW_ROWS) or is_bad.all():
        return None
    sources = np.where(is_bad, is_bad.argmin(), np.arange(size))
    mended = batches.with_rows(batch, sources)
    rows = batches.listed(np.flatnonzero(is_bad).tolist())
    change = f"without batch {rows} (row {is_bad.argmin()} stood in)"
    return WhatIf(change=change, finite=True) if is_finite_with(replay, selection, mended) else None


def _mixes_rows(birth: Birth) -> bool:
    """The rows of one matrix that is factorised, or solved for, are no batch."""
    op = birth.path[-1]
    is_solve = isinstance(op, Op) and op.name in ("cholesky", "lu", "triangular_solve")
    return is_solve and birth.result.ndim == 2


def _in_float32(replay: Replay, selection: Selection, birth: Birth) -> WhatIf | None:
    uses_narrow = any(
        _is_narrow(v.aval) for op in replay.trace().for_replay.walk() for v in op.outputs
    )
    if not uses_narrow or not isinstance(birth.path[-1], Op):
        return None
    if replay.arguments is None:
        return None
    # Tracing again matters: a constant such as 1e-8 is already 0 in a float16 jaxpr.
    wide = {path: _widened(leaf) for path, leaf in replay.inputs if _is_narrow(leaf)}
    arguments = naming.with_argument_leaves(replay.fn, *replay.arguments, wide)
    trace = capture.capture(replay.fn, arguments)
    inputs = [leaf for _, leaf in capture.traced_inputs(replay.fn, arguments)]

    def screen(inputs: list[Any]) -> Any:
        outputs = _Float32().run(trace.for_replay, [Tagged(x) for x in inputs])
        return selection.screen(zip(trace.output_paths, [x.value for x in outputs], strict=True))

    finite = screening.passes([jits.plain_jit(screen)(inputs)])
    # Where the code itself names a narrow dtype, its constants and random bits are still narrow.
    is_wide = not any(_is_narrow(x.aval) for op in trace.for_replay.walk() for x in op.outputs)
    return WhatIf(change=IN_FLOAT32, finite=finite) if finite or is_wide else None


def _is_narrow(x: Any) -> bool:
    dtype = getattr(x, "dtype", x)
    return (
        isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    )


def _widened(x: Any) -> Any:
    return lax.convert_element_type(x, jnp.float32) if _is_narrow(x) else x


class _Float32(Interpreter):
    """Computes in float32 wherever the program asks for a narrower float."""

    def constant(self, const: Any) -> Tagged:
        return Tagged(_widened(const.value) if _is_narrow(const.aval) else const.value)

    def primitive(self, op: Op, inputs: list[Tagged]) -> list[Tagged]:
        operands = [x.value for x in inputs]
        if op.is_fatal_check:
            return []
        if op.name == "scatter-add":  # its parameters hold an addition in the narrow type
            numbers, mode = op.params["dimension_numbers"], op.params["mode"]
            return [Tagged(lax.scatter_add(*operands[:3], numbers, mode=mode))]  # type: ignore[call-arg]
        if op.name == "bitcast_convert_type":
            results = op.apply([operands[0].astype(op.inputs[0].aval.dtype)])
        elif op.substitute is not None and op.name == "mul":
            results = [jnp.multiply(*operands)]
        elif wider := {k: np.dtype("float32") for k, v in op.params.items() if _is_narrow(v)}:
            results = jaxprs.bind(op.eqn, operands, **wider)
        else:
            results = op.apply(operands)
        return [Tagged(_widened(result)) for result in results]

    def unobserved(self) -> Interpreter:
        return self

    def start(self, op: Loop, inputs: list[Tagged]) -> Progress:
        return jax.tree.map(_widened, super().start(op, inputs))
