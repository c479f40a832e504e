"""The way from a birth to the bad output."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from nanguard._arrays.predicates import is_inexact
from nanguard._diagnosis.origin import op_by_op
from nanguard._diagnosis.origin.birth import Birth
from nanguard._diagnosis.origin.search import Search
from nanguard._execution.executor import Path
from nanguard._program.ir import Atom, Loop, Op, Program, Var
from nanguard._trouble import Contained
from nanguard.report import Frame, TrailStep

_LENGTH = 5


def passage(search: Search, birth: Birth) -> list[tuple[Op, str]]:
    """The operations that carried the bad value, each with its kind on leaving."""
    chain = _chain(search.program, birth.path, birth, search.targets)
    steps = [
        (op, birth.carriers[var]) for op, var in chain if is_inexact(var.aval) and not op.is_alarm
    ]
    kinds = [birth.kind, *(kind for _, kind in steps)]
    if kinds[0] == kinds[-1] == "inf":  # other elements turned NaN on the way, and were dropped
        return [(op, "inf") for op, _ in steps]
    # A loop's result can be NaN though the iteration that was opened gave only Inf.
    turn = next((i for i in range(len(steps)) if kinds[i : i + 2] == ["inf", "nan"]), None)
    if turn is not None and (holder := steps[turn][0]).programs:
        with Contained():
            if maker := _seen_to_make_nan(birth, holder) or _makes_nan(search, holder):
                steps[turn] = maker, "nan"
    return steps


def _seen_to_make_nan(birth: Birth, holder: Op) -> Op | None:
    """The last pass saw inside the holder, if it ran that op by op."""
    for op in (op for program in holder.programs for op in program.walk() if not op.programs):
        taken = {birth.carriers.get(x) for x in op.inputs if isinstance(x, Var)}
        given = set(map(birth.carriers.get, op.outputs))
        if "nan" in given and "inf" in taken and "nan" not in taken and not op.record.chooses:
            return op
    return None


def _makes_nan(search: Search, holder: Op) -> Op | None:
    birth = search.asking(births="nan").run()
    if birth is None or holder not in birth.path or all(map(op_by_op.is_finite, birth.operands)):
        return None
    values = birth.operand_values()
    return birth.path[-1] if not values or np.isinf(values).any() else None  # type: ignore[return-value]


def shown(birth: Birth, steps: list[tuple[Op, str]]) -> tuple[TrailStep, ...]:
    """The first few lines, each change of kind, and the last."""
    trail: list[TrailStep] = []
    last = birth.path[-1]
    previous = last.site.user_frame if isinstance(last, Op) else None
    kind = birth.kind
    for op, leaving in steps:
        frame = op.site.user_frame or Frame()
        is_news = frame.file and frame != previous and not op.record.only_moves_data
        if leaving != kind or is_news:
            previous, kind = frame, leaving
            if len(trail) == _LENGTH:
                del trail[-2 if trail[-1].kind != trail[-2].kind else -1]
            trail.append(TrailStep(primitive=op.name, kind=kind, file=frame.file, line=frame.line))
    return tuple(trail)


def is_only_passed_on(search: Search, birth: Birth) -> bool:
    """Whether the value reaches its target by being copied or chosen, with no arithmetic."""
    chain = _chain(search.program, birth.path, birth, search.targets)
    return all(var in _copies(op, birth.carriers, birth) for op, var in chain)


def _copies(op: Op, sources: Collection[Atom], birth: Birth) -> set[Atom]:
    """The results that can be copies of elements of the sources."""
    held = [atom in sources for atom in op.inputs]
    if not op.programs:
        is_copy = op.record.chooses or op.name == "convert_element_type"
        return set(op.outputs) if is_copy and any(held) else set()
    found: set[Atom] = set()
    computed: set[Atom] = set()  # by the branch that ran, whatever the others would have done
    for program in [op.body] if isinstance(op, Loop) else op.programs:
        pairs = zip(program.inputs, held[len(held) - len(program.inputs) :], strict=True)
        inside: set[Atom] = {var for var, is_held in pairs if is_held}
        for inner in program.ops:
            inside |= _copies(inner, inside, birth)
        for var, x in zip(op.outputs, program.outputs, strict=True):
            if x in inside:
                found.add(var)
            elif x in birth.carriers:
                computed.add(var)
    return found - computed


def _chain(
    program: Program, path: Path, birth: Birth, targets: Collection[Var]
) -> list[tuple[Op, Var]]:
    """Walk back from a target or output along the values that hold the birth's descendants."""
    makers = program.makers
    var = _first_carrier(birth, [v for v in makers if v in targets] + program.outputs)
    chain = []
    while var in makers and makers[var] is not path[0]:
        chain.append((makers[var], var))
        var = _first_carrier(birth, makers[var].inputs)
    head, *rest = path
    if not (isinstance(head, Op) and rest):
        return chain[::-1]
    arm = rest.pop(0) if isinstance(rest[0], int) else 0
    inner = head.body if isinstance(head, Loop) else head.programs[arm]  # type: ignore[index]
    inside = _chain(inner, tuple(rest), birth, targets)
    left_as = birth.carriers[inside[-1][1]] if inside else birth.kind
    changed_later = var is not None and birth.carriers[var] != left_as
    return inside + [(head, var)] * changed_later + chain[::-1]


def _first_carrier(birth: Birth, atoms: Sequence[Atom]) -> Any:
    carriers = [atom for atom in atoms if isinstance(atom, Var) and atom in birth.carriers]
    return min(
        carriers,
        key=lambda var: (not is_inexact(var.aval), birth.carriers[var] != "nan"),
        default=None,
    )
