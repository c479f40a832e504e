"""Marks what a jaxpr does not say: who wrote a NaN or Inf constant, and what a NaN test is for."""

import collections
import math
import re
from types import CodeType

import jax
import numpy as np

from nanguard._arrays.predicates import is_inexact
from nanguard._program import source_lines
from nanguard._program.ir import Atom, Const, Op, Program

_SHAPING = ("broadcast_in_dim", "convert_element_type", "neg", "pvary", "reshape")
_NON_FINITE = re.compile(r"[-+_]?(n|neg_?|pos_?)?(inf|infinity|nan)", re.IGNORECASE)


def mark(program: Program) -> None:
    reducing = {op.site.outside_jax for op in program.ops if op.record.is_extremum}
    for op in program.ops:
        for inner in op.programs:
            mark(inner)
        op.tests_own_difference = _tests_own_difference(program, op)
    for const in {atom for op in program.ops for atom in op.inputs} | {*program.outputs}:
        if isinstance(const, Const) and _is_one_bad_value(const):
            is_identity = const.site.outside_jax in reducing
            library_code = (code for code, _ in const.site.library_calls)
            const.is_librarys = is_identity or any(map(_spells_non_finite, library_code))
    _mark_fills(program)


def is_spelt_out(const: Const) -> bool:
    """Whether the line that reads an Inf constant names one. Else it may be a large number."""
    own = const.site.user_frame
    line = source_lines.source_line(own) if own else None
    if line is None:
        return any(_spells_non_finite(code) for code, _ in const.site.user_calls[:1])
    return const.is_librarys or any(map(_NON_FINITE.fullmatch, re.findall(r"\w+", line)))


def _is_one_bad_value(const: Const) -> bool:
    """An array that mixes NaN or Inf with numbers is a table, and so the user's."""
    if not is_inexact(const.aval) or isinstance(const.value, jax.core.Tracer | jax.Ref):
        return False
    value = np.asarray(const.value)
    return value.size > 0 and not np.isfinite(value.flat[0]) and not np.isfinite(value).any()


def _spells_non_finite(code: CodeType) -> bool:
    """If a library's code does not, it only passes on a constant that the user gave it."""
    words = (*code.co_names, *(x for x in code.co_consts if isinstance(x, str)))
    numbers = (x for x in code.co_consts if isinstance(x, float))
    return any(map(_NON_FINITE.fullmatch, words)) or not all(map(math.isfinite, numbers))


def _mark_fills(program: Program) -> None:
    readers: dict[Atom, list[Op]] = collections.defaultdict(list)
    for op in program.ops:
        for atom in op.inputs:
            readers[atom].append(op)
    for op in program.ops:
        if op.name not in _SHAPING or op.outputs[0] in program.outputs:
            continue
        source, maker = op.inputs[0], program.makers.get(op.inputs[0])
        if (maker and maker.is_fill) or (isinstance(source, Const) and _is_one_bad_value(source)):
            op.is_fill = all(
                not reader.programs and reader.site.line_outside_jax == op.site.line_outside_jax
                for reader in readers[op.outputs[0]]
            )


def _tests_own_difference(program: Program, op: Op) -> bool:
    if op.name != "ne" or op.inputs[0] is not op.inputs[1]:
        return False
    maker = program.makers.get(op.inputs[0])
    return bool(maker and maker.name == "sub" and maker.site.outside_jax == op.site.outside_jax)
