"""Says when an edit that is right for this call may change others.

A trial runs one path through the code, with one value for each setting. These checks read the
source for what it did not run. An edit with a caveat is offered, but not as exact.
"""

import ast
from collections.abc import Iterable, Mapping

from nanguard._diagnosis.fixes import reading
from nanguard._diagnosis.fixes.reading import Place
from nanguard._diagnosis.fixes.terms import Term


def of_lost_settings(replacements: Mapping[Place, Term], written: str) -> str:
    """For an edit that writes out what a setting stands for, such as `self.activation`."""
    lost = {
        old.setting: None
        for place, new in replacements.items()
        for old in place.term.walk()
        if old.setting and not new.holds(old) and f"{old.setting}(" not in written
    }
    names = " and ".join(f"`{x}`" for x in lost)
    return names and f"It no longer reads {names}, so it holds only for what this call sets there."


def of_changed_value(place: Place, undone_at: Iterable[Place]) -> str:
    """For an edit that changes a value, and relies on a later expression to undo the change."""
    file, function = place.scope.file, place.scope.function
    ends = {file.statement_of(x.node) for x in undone_at if function in file.around(x.node)}
    if function is None or not ends:
        return "It changes what this function returns, so check its other callers."
    first = file.statement_of(place.node)
    changed = set() if first in ends else _names(first, ast.Store)
    for node in reading.own_nodes(function):
        if getattr(node, "lineno", 0) <= first.lineno or not (
            read := changed & _names(node, ast.Load)
        ):
            continue
        if isinstance(node, ast.If | ast.IfExp | ast.Match):
            return f"It changes `{min(read)}`, so check the branches that this call does not take."
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign):
            assigned = _names(node, ast.Store)
            changed = changed - assigned if node in ends else changed | assigned
    return ""


def _names(node: ast.AST, use: type) -> set[str]:
    return {x.id for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, use)}
