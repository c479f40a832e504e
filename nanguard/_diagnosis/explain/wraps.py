"""Finds the integer that wrapped on its way into the operation at fault."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from nanguard._arrays.predicates import is_discrete
from nanguard._compat import jaxprs
from nanguard._diagnosis.explain.lineage import Element, ElementOp, Lineage, kind_of
from nanguard._program.ir import Const, Op, Program


@dataclasses.dataclass(frozen=True)
class Wrap:
    """`true` is the result that the step's operands have in wider arithmetic."""

    step: ElementOp
    true: float


def find(program: Program, lineage: Lineage, operands: list[Element]) -> Wrap | None:
    """A wrap counts if it gave an operand its sign, or made it 0."""
    if not any(map(_can_wrap, program.walk())):
        return None
    for operand in operands:
        if kind_of(operand.value) in ("nan", "inf") or isinstance(operand.atom, Const):
            continue
        for step in lineage.follow(operand).steps:
            if step.op.record.mixes_bits:
                break
            if _can_wrap(step.op) and (true := _unwrapped(step)) is not None:
                return Wrap(step, true)
    return None


def _can_wrap(op: Op) -> bool:
    atoms = (*op.inputs, *op.outputs)
    is_integer = all(is_discrete(atom.aval) and atom.aval.dtype != bool for atom in atoms)
    return op.record.wraps and is_integer


def _unwrapped(step: ElementOp) -> float | None:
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
