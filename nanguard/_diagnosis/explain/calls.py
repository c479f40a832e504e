"""Speaks of the JAX function that the user called, where the primitive alone would mean little."""

import inspect
from collections.abc import Sequence
from types import CodeType

from nanguard._diagnosis.explain.evidence import Evidence
from nanguard._diagnosis.explain.facts import Fact, fact
from nanguard._diagnosis.origin.birth import broadcast_index
from nanguard._program import source_lines
from nanguard._program.ir import Op, Program, Var
from nanguard._render import text


def public_name(op: Op) -> str | None:
    """The library function that the user's line calls. None for an operator."""
    return code.co_name if (code := public_function(op.site.library_calls)) else None


def public_function(frames: Sequence[source_lines.CallSite]) -> CodeType | None:
    for code, _ in reversed(frames):
        is_wrapper = "<" in code.co_qualname or code.co_flags & inspect.CO_VARARGS
        if not (is_wrapper or code.co_name.startswith("_")):
            return code
    return None


def name_of(evidence: Evidence) -> str | None:
    """That name, if the function is JAX's and computes more than the operation that failed."""
    op, calls = evidence.op, evidence.op.site.library_calls
    if op.backward or not all(source_lines.is_jax_file(code.co_filename) for code, _ in calls):
        return None
    ops = (
        x for x in _program(evidence).ops if is_in_same_call(x, op) and not x.only_moves_or_casts
    )
    return public_name(op) if any(x.name != op.name for x in ops) else None


def is_in_same_call(op: Op, other: Op) -> bool:
    return op.site.outside_jax == other.site.outside_jax and op.backward == other.backward


def in_words(evidence: Evidence) -> Fact | None:
    if (name := name_of(evidence)) is None:
        return None
    given = _arguments(evidence)
    shown = f", on {' and '.join(map(text.number, given))}" if given else ""
    sentence = f"This is inside your call of `{name}`{shown}."
    return fact("call", sentence, evidence.op, name=name, given=given)


def _arguments(evidence: Evidence) -> list[float | str]:
    """What went into the call: the element, if the function is elementwise, or else the type."""
    op, program, (*context, _) = evidence.op, _program(evidence), evidence.birth.path
    inside, given = [op], dict[Var, None]()
    for reader in inside:  # it grows meanwhile
        for var in (atom for atom in reader.inputs if isinstance(atom, Var)):
            if (maker := program.makers.get(var)) is None or not is_in_same_call(maker, op):
                given[var] = None
            elif maker not in inside:
                inside.append(maker)
    # A Python loop may feed one call to the next, and then their operations cannot be told apart.
    same = (x for x in inside[1:] if (x.name, x.site.calls) == (op.name, op.site.calls))
    is_repeat = any(x.outputs[0].aval == op.outputs[0].aval for x in same)
    if is_repeat or any(isinstance(x, Op) and is_in_same_call(x, op) for x in context):
        return []
    moves = (x for x in inside if not x.record.is_elementwise and x.name != "select_n")
    is_elementwise = all(x.name == "broadcast_in_dim" and not x.inputs[0].aval.shape for x in moves)
    if not (is_elementwise and evidence.step):
        return [text.type_name(var.aval) for var in given]
    index = evidence.step.element.index
    places = ((var, broadcast_index(index, var.aval.shape)) for var in given)
    return [evidence.lineage.read(tuple(context), *place).value for place in places]


def _program(evidence: Evidence) -> Program:
    return evidence.recall.program(evidence.birth.path[:-1])
