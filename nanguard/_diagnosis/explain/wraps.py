"""Finds the integer that wrapped on its way into the operation at fault."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from nanguard._arrays.predicates import is_discrete
from nanguard._compat import jaxprs
from nanguard._diagnosis.explain.evidence import Evidence
from nanguard._diagnosis.explain.lineage import ElementOp, kind_of
from nanguard._diagnosis.origin.birth import Birth
from nanguard._program.ir import Const, Op


def birth_behind(evidence: Evidence) -> Birth | None:
    """A wrap counts if it gave an operand its sign, or made it 0."""
    if (failed := evidence.step) is None or not any(map(_can_wrap, evidence.search.program.walk())):
        return None
    if evidence.where() or evidence.is_constant or evidence.op.record.is_extremum:
        return None
    for operand in failed.inputs or ([evidence.stray_index[0]] if evidence.stray_index else []):
        if kind_of(operand.value) in ("nan", "inf") or isinstance(operand.atom, Const):
            continue
        for step in evidence.lineage.follow(operand).steps:
            if step.op.record.mixes_bits:
                break
            if _can_wrap(step.op) and true_result(step) is not None:
                return step.as_birth()
    return None


def _can_wrap(op: Op) -> bool:
    atoms = (*op.inputs, *op.outputs)
    is_integer = all(is_discrete(atom.aval) and atom.aval.dtype != bool for atom in atoms)
    return op.record.wraps and is_integer


def true_result(step: ElementOp) -> float | None:
    """What the step's operands give in wider arithmetic; None if they did not wrap."""
    index, value = step.element.index, step.element.value
    wide: list[Any] = [x.astype(np.float32) for x in step.operands]
    if step.inputs:
        wide, index = [np.float32(x.value) for x in step.inputs], ()
    if step.op.name != "convert_element_type":
        types = {
            key: None for key in ("preferred_element_type", "out_dtype") if key in step.op.params
        }
        wide = jaxprs.bind(jaxprs.on_one_device(step.op.eqn), wide, **types)
    true = float(np.asarray(wide[0])[index])
    has_wrapped = abs(true - value) > 2 ** (jnp.iinfo(step.results[0].dtype).bits - 1)
    return true if has_wrapped and np.sign(true) != np.sign(value) else None
