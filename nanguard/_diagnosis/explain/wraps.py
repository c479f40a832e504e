"""Finds the integer that wrapped on its way into the operation at fault."""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np

from nanguard._arrays.predicates import is_discrete, is_inexact
from nanguard._compat import jaxprs
from nanguard._diagnosis.explain.evidence import Evidence
from nanguard._diagnosis.explain.lineage import ElementOp
from nanguard._diagnosis.origin.birth import Birth
from nanguard._program.ir import Op, Var


def birth_behind(evidence: Evidence) -> Birth | None:
    """A wrap counts if the true result mends the failure.

    Where that cannot be tried, it counts if it gave an operand its sign, or made it 0.
    """
    if (failed := evidence.step) is None or not any(map(_can_wrap, evidence.search.program.walk())):
        return None
    if evidence.where() or evidence.is_constant or evidence.op.record.is_extremum:
        return None
    operands = failed.inputs or ([evidence.stray_index[0]] if evidence.stray_index else [])
    operands = [x for x in operands if np.isfinite(x.value) and isinstance(x.atom, Var)]
    for operand in operands:
        steps = evidence.lineage.follow(operand).steps
        alike = itertools.takewhile(lambda step: not step.op.record.mixes_bits, steps)
        step = next(filter(_has_wrapped, alike), None)
        if step and _is_finite_without(evidence, step) is not False:
            return step.as_birth()
    for operand in operands or filter(None, [evidence.lineage.feeder(failed, "finite")]):
        step = next(filter(_has_wrapped, evidence.lineage.ancestors(operand)), None)
        if step and _is_finite_without(evidence, step):
            return step.as_birth()
    return None


def true_result(step: ElementOp) -> float:
    """What the step's operands give in wider arithmetic."""
    if step.inputs:  # one element is enough
        return float(_in_floats(step.op, [x.value for x in step.inputs]))
    return float(_in_floats(step.op, step.operands)[step.element.index])


def _can_wrap(op: Op) -> bool:
    atoms = (*op.inputs, *op.outputs)
    is_integer = all(is_discrete(atom.aval) and atom.aval.dtype != bool for atom in atoms)
    return op.record.wraps and is_integer


def _has_wrapped(step: ElementOp) -> bool:
    if not _can_wrap(step.op):
        return False
    true, value = true_result(step), step.element.value
    is_far = abs(true - value) > 2 ** (jnp.iinfo(step.results[0].dtype).bits - 1)
    return bool(is_far and np.sign(true) != np.sign(value))


def _is_finite_without(evidence: Evidence, wrap: ElementOp) -> bool | None:
    """None unless the wrapped integers are only cast to floats, which can take the true ones."""
    context, true = wrap.element.context, _in_floats(wrap.op, wrap.operands)
    program = evidence.recall.program(context)
    readers = [op for op in program.ops if wrap.element.atom in op.inputs]
    are_casts = all(
        x.name == "convert_element_type" and is_inexact(x.outputs[0].aval) for x in readers
    )
    is_inside = wrap.element.atom not in program.outputs and evidence.can_change(wrap)
    return (
        evidence.is_mended_by(wrap, true)
        if are_casts and is_inside and np.isfinite(true).all()
        else None
    )


def _in_floats(op: Op, operands: list[Any]) -> np.ndarray:
    wide: list[Any] = [np.asarray(x, np.float32) for x in operands]
    if op.name != "convert_element_type":
        types = {key: None for key in ("preferred_element_type", "out_dtype") if key in op.params}
        wide = jaxprs.bind(jaxprs.on_one_device(op.eqn), wide, **types)
    return np.asarray(wide[0])
