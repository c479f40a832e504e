"""Finds the places inside a program that `at=` selects, and the checks that the user wrote."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeGuard

from nanguard import _settings
from nanguard._arrays import naming
from nanguard._arrays.predicates import is_inexact
from nanguard._arrays.screening import Selection
from nanguard._errors import UsageError, nearest
from nanguard._program.ir import Atom, Loop, Op, Program, Var
from nanguard._render import text
from nanguard.report import Frame


@dataclasses.dataclass(eq=False)
class Boundary:
    """Either one value to screen, or a check operation with its verdict and its values."""

    context: str
    path: str
    atoms: list[Atom]
    check: Op | None = None

    @property
    def name(self) -> str:
        return ": ".join(filter(None, (self.context, self.path))) or "check_finite"


def validate(selector: str) -> None:
    if not _settings.BOUNDARY.fullmatch(selector):
        raise UsageError(
            f"at={selector!r} is not a boundary. Use 'inputs', 'ops', 'op:<primitive>' or "
            "'scope:<glob>'."
        )


def find(
    program: Program,
    selectors: Sequence[str],
    input_paths: Sequence[str],
    selection: Selection,
    on_no_match: Callable[[str], None] = lambda message: None,
) -> list[Boundary]:
    """List the boundaries in program order."""
    found = []
    if "inputs" in selectors:
        found += [
            Boundary("at the inputs", path, [var])
            for path, var in zip(input_paths, program.inputs, strict=False)
            if selection.checks(path, var.aval) and not var.is_ref
        ]
    chosen: dict[Var, str] = {}
    for selector in selectors:
        chosen |= dict.fromkeys(_select(program, selector, on_no_match), selector)
    for op in _visible_ops(program):
        if op.is_fatal_check:
            check = op.params["check"]
            found.append(Boundary(check.context, "", op.inputs[: 1 + len(check.paths)], op))
        for var in op.outputs:
            if var in chosen and is_inexact(var.aval) and not var.is_ref:
                found.append(Boundary(f"at={chosen[var]!r}", _result_name(op), [var]))
    return found


def _result_name(op: Op) -> str:
    frame = op.site.user_frame or Frame()
    where = text.place(frame.file, frame.line)
    return f"{op.name} {'in the backward pass of' if op.backward else 'at'} {where}"


def _select(program: Program, selector: str, on_no_match: Callable[[str], None]) -> list[Var]:
    kind, _, pattern = selector.partition(":")
    ops = list(_visible_ops(program))
    if kind == "inputs":
        return []
    if kind == "ops":
        return list(_leaving(program, _user_call))
    if kind == "op":
        existing = sorted({op.name for op in ops if any(is_inexact(v.aval) for v in op.outputs)})
        names = {name for name in existing if naming.matches(name, [pattern])}
        selected = [var for op in ops if op.name in names for var in op.outputs]
    else:
        existing = sorted({op.site.scope for op in ops} - {""})
        selected = list(_leaving(program, lambda op: _matching_scope(op.site.scope, pattern)))
    if not selected:
        on_no_match(
            f"at={selector!r} matches nothing in this function. "
            f"What exists: {nearest(pattern, existing, most=20)}."
        )
    return selected


def _visible_ops(program: Program) -> Iterator[Op]:
    """Every operation that runs as the program's own: not a loop's test, nor a kernel's body."""
    for op in program.ops:
        for inner in _visible_programs(op):
            yield from _visible_ops(inner)
        if not op.in_kernel:
            yield op


def _visible_programs(op: Op) -> Sequence[Program]:
    if op.in_kernel:
        return ()
    return [op.body] if isinstance(op, Loop) else op.programs


def _user_call(op: Op) -> Hashable:
    return op.site.user_calls


def _matching_scope(scope: str, glob: str) -> Hashable:
    """The outermost scope on the path that the glob matches, by its name or with its parents'."""
    names = scope.split("/") if scope else []
    for end in range(1, len(names) + 1):
        if any(naming.matches("/".join(names[start:end]), [glob]) for start in range(end)):
            return tuple(names[:end])
    return None


def _leaving(
    program: Program, group: Callable[[Op], Hashable], enclosing: Hashable = None
) -> Iterator[Var]:
    """The values that are made in one group of operations and used outside it."""
    made_in: dict[Atom, Hashable] = {}

    def leaves(atom: Atom, destination: Hashable) -> TypeGuard[Var]:
        # A residual only waits for the backward half of the same group.
        is_result = isinstance(atom, Var) and not atom.residual
        return is_result and made_in.get(atom) not in (None, destination)

    for op in program.ops:
        own = group(op)
        for inner in _visible_programs(op):
            yield from _leaving(inner, group, own)
        for atom in op.inputs:
            if leaves(atom, own):
                yield atom
        made_in |= dict.fromkeys(op.outputs, own)
    yield from (atom for atom in program.outputs if leaves(atom, enclosing))
