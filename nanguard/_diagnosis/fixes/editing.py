"""Writes terms into the user's source, in their names, line ends and indentation."""

import ast
import builtins
import collections
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import NamedTuple

from nanguard._diagnosis.fixes import caveats, reading, terms
from nanguard._diagnosis.fixes.files import Function, SourceFile, Splice
from nanguard._diagnosis.fixes.reading import Place, Variable
from nanguard._diagnosis.fixes.terms import Named, Term

_SHORT = re.compile(r"[\w.]+(\[[^][()]*\])?|-?[\d.e+-]+|[\w.]+ [=!<>]=? [\w.]+")  # fine to repeat
_LONG = 40  # characters
_IMPORTS = {
    "jax.numpy": ("import jax.numpy as jnp", "jnp"),
    "jax": ("import jax", "jax"),
}


class CannotSpell(Exception):
    """A term needs a value that the edited function does not have."""


class Candidate(NamedTuple):
    """An edited file that has yet to run.

    Attributes:
        tidier: Edits to prefer, which can only work if this one does.
        detail: Follows the rule's explanation.
        caveat: How it may differ from the unedited code in calls other than this one.
    """

    file: SourceFile | None
    tidier: Sequence[SourceFile] = ()
    detail: str = ""
    caveat: str = ""


def edited(replacements: Mapping[Place, Term]) -> Candidate:
    """The file with these terms in these places, which are in one call of one function.

    If a term needs values that only the caller has, the call is written out there instead.
    """
    scope = next(iter(replacements)).scope
    try:
        editor = Editor(scope)
        for place, term in replacements.items():
            editor.count_uses(term, place.node)
        for place, term in replacements.items():
            editor.replace(place.node, term)
    except CannotSpell:
        if scope.caller is None or (returned := reading.only_result(scope.function)) is None:
            return Candidate(None)
        before = scope.read(returned)
        after = before.replacing({place.term.key: term for place, term in replacements.items()})
        return edited({scope.caller: after}) if after.key != before.key else Candidate(None)
    written = " ".join(x.text for x in editor.splices)
    return Candidate(editor.result(), caveat=caveats.of_lost_settings(replacements, written))


class Editor:
    """Collects the splices of one edit of one function."""

    def __init__(self, scope: reading.Scope) -> None:
        self.scope, self.file = scope, scope.file
        self.splices: list[Splice] = []
        self._imports: dict[str, None] = {}
        self._new_names: set[str] = set()
        self._uses = collections.Counter[tuple[int, ast.stmt]]()
        self._hoisted: dict[tuple[int, ast.stmt], str] = {}

    def result(self) -> SourceFile:
        return _without_new_dead_code(
            self.file, self.file.spliced([*self._import_lines(), *self.splices])
        )

    def replace(self, node: ast.AST, term: Term) -> None:
        text, (start, end) = self.spelt(term, node), self.file.span(node)
        if isinstance(node, ast.AugAssign):
            text = f"{self.file.segment(node.target)} = {text}"
        elif isinstance(parent := self.file.parents[node], ast.expr):
            first, last = self.file.span(parent)
            text = terms.fitted(self.file.text[first:start], text, self.file.text[end:last])
        if (
            "\n" in text
            and isinstance(node, ast.expr)
            and not _parses(text)
            and not self._is_enclosed(node)
        ):
            text = f"({text})"
        self.splices.append(Splice(start, end, text))

    def append(self, node: ast.AST, suffix: str) -> None:
        """Write a method call after the expression."""
        (start, end), is_atom = (
            self.file.span(node),
            not isinstance(node, ast.BinOp | ast.UnaryOp | ast.IfExp),
        )
        self.splices += [
            Splice(start, start, "" if is_atom else "("),
            Splice(end, end, ")" * (not is_atom) + suffix),
        ]

    def insert(self, line: str, before: ast.stmt) -> None:
        if (indent := self.file.indent_of(before)) is None:
            raise CannotSpell
        start = self.file.line_start(
            min(x.lineno for x in (before, *getattr(before, "decorator_list", ())))
        )
        self.splices.append(Splice(start, start, f"{indent}{line}{self.file.newline}"))

    def count_uses(self, term: Term, at: ast.AST) -> None:
        """What one statement repeats gets a variable."""
        self._uses[use := (term.key, self.file.statement_of(at))] += 1
        if self._uses[use] == 1 and not any(self._is_valid(x, at) for x in term.aliases):
            for part in (term.parts or {}).values():
                self.count_uses(part, at)

    def spelt(self, term: Term, at: ast.AST) -> str:
        """The term's text, as it must read at that node."""

        def spell(term: Term) -> str:
            statement = self.file.statement_of(at)
            if known := self._hoisted.get((term.key, statement)):
                return known
            text = self._as_written(term, at, spell) or self._built(term, at, spell)
            names = sorted(
                (x for x in term.aliases if isinstance(x, Named)), key=lambda x: not x.is_wanted
            )
            is_wanted = names and (
                self._uses[term.key, statement] > 1 or (names[0].is_wanted and len(text) > _LONG)
            )
            if not is_wanted or _SHORT.fullmatch(text) or not self._runs_once(at):
                return text
            name = self._hoisted[term.key, statement] = self.fresh_name(names[0].name)
            self.insert(f"{name} = {text if _parses(text) else f'({text})'}", statement)
            return name

        return spell(term)

    def _as_written(self, term: Term, at: ast.AST, spell: Callable[[Term], str]) -> str | None:
        for alias in term.aliases:
            if self._is_valid(alias, at):
                return alias.node.id if isinstance(alias, Variable) else alias.text(spell)
        for alias in term.aliases:
            if isinstance(alias, Variable) and self._is_overwritten(alias, at):
                statement = self.file.statement_of(alias.node)
                if (term.key, statement) not in self._hoisted:
                    name = self._hoisted[term.key, statement] = self.fresh_name(
                        f"{alias.node.id}_before"
                    )
                    self.insert(f"{name} = {alias.node.id}", statement)
                return self._hoisted[term.key, statement]
        return None

    def _built(self, term: Term, at: ast.AST, spell: Callable[[Term], str]) -> str:
        if term.head == "object":
            return self.name_for(term.value, at)
        if term.form:
            return term.text(spell)
        if isinstance(term.seen, ModuleType) and term.seen.__name__.partition(".")[0] == "jax":
            return self.name_for(term.seen.__name__, at)  # a helper's file calls it otherwise
        raise CannotSpell

    def _is_valid(self, alias: object, at: ast.AST) -> bool:
        """Whether a variable, or a helper's call, means there what it meant where it was read."""
        if isinstance(alias, Term):
            return all(self._is_in_sight(x, at) for x in (alias.parts or {}).values())
        if not isinstance(alias, Variable):
            return False
        name = alias.node.id
        if reading.binder_of(self.file, name, at) is not alias.binder:
            return False
        here, there = (self.scope.run.namespaces.get(x.name, {}) for x in (self.file, alias.file))
        return alias.file is self.file or here.get(name) is there.get(name)

    def _is_in_sight(self, term: Term, at: ast.AST) -> bool:
        """Whether it can be spelt as the user spelt it."""
        if variables := [x for x in term.aliases if isinstance(x, Variable | Term)]:
            return self._is_valid(variables[0], at)
        return bool(term.form) and all(
            self._is_in_sight(x, at) for x in (term.parts or {}).values()
        )

    def _is_overwritten(self, alias: Variable, at: ast.AST) -> bool:
        """Whether it was read in an earlier statement, which is sure to have run."""
        if alias.file is not self.file or not self._runs_once(alias.node):
            return False
        statement = self.file.statement_of(alias.node)
        is_around = self.file.parents[statement] in self.file.around(at)
        return is_around and statement.lineno < self.file.statement_of(at).lineno

    def _runs_once(self, node: ast.AST) -> bool:
        """Whether a line before the node's statement runs just when the node does."""
        statement = self.file.statement_of(node)
        between = itertools.takewhile(lambda x: x is not statement, self.file.around(node))
        is_apart = any(
            isinstance(x, ast.Lambda | ast.IfExp | ast.BoolOp) or hasattr(x, "generators")
            for x in between
        )
        return (
            not (is_apart or isinstance(statement, ast.While | Function))
            and self.file.indent_of(statement) is not None
        )

    def _is_enclosed(self, node: ast.AST) -> bool:
        return not _parses(self.file.segment(node))

    def fresh_name(self, wish: str) -> str:
        around = self.file.around(self.scope.function or self.file.tree)
        outermost = next((x for x in around[::-1] if isinstance(x, Function)), self.file.tree)
        names = (getattr(x, "id", None) or getattr(x, "arg", None) for x in ast.walk(outermost))
        taken = {*names, *self._new_names, *self._globals, *vars(builtins)}
        name = next(x for x in (wish, *(f"{wish}_{i}" for i in range(2, 99))) if x not in taken)
        self._new_names.add(name)
        return name

    @property
    def _globals(self) -> dict[str, object]:
        return self.scope.run.namespaces.get(self.file.name, {})

    def name_for(self, path: str, at: ast.AST) -> str:
        """The shortest way there from the names in sight. If there is none, JAX gets imported."""
        visible = {
            name: x
            for name, x in self._globals.items()
            if reading.binder_of(self.file, name, at) is None
            if isinstance(x, ModuleType) or callable(x)
        }
        visible = {name: x for name, x in visible.items() if not name.startswith("_")}
        # A function, or an earlier edit, may have imported more.
        for node, seen in self.scope.run.seen.items():
            is_module = isinstance(seen, ModuleType) and node in self.file.parents
            if is_module and isinstance(node, ast.Name) and reading.is_same_at(self.file, node, at):
                visible[node.id] = seen
        steps = path.split(".")
        for count in range(len(steps), 0, -1):
            target = terms.located(".".join(steps[:count]))
            if names := [name for name, x in visible.items() if x is target]:
                return ".".join([names[0], *steps[count:]])
        module = next(x for x in _IMPORTS if path.startswith(x))
        statement, name = _IMPORTS[module]
        if name in self._globals or reading.binder_of(self.file, name, at):
            raise CannotSpell
        self._imports[statement] = None
        return name + path.removeprefix(module)

    def _import_lines(self) -> Iterator[Splice]:
        """Before the first import from JAX, or else after the file's opening imports."""
        body = self.file.tree.body
        opening = list(itertools.takewhile(_opens_a_file, body))
        jaxs = (
            x
            for x in body
            if isinstance(x, ast.Import | ast.ImportFrom) and re.match(r"\w+ jax\b", ast.unparse(x))
        )
        line = next((x.lineno for x in jaxs), (opening[-1].end_lineno or 0) + 1 if opening else 0)
        line = line or min(x.lineno for x in (body[0], *getattr(body[0], "decorator_list", ())))
        start = self.file.line_start(line)
        return (Splice(start, start, text + self.file.newline) for text in sorted(self._imports))


def _opens_a_file(statement: ast.stmt) -> bool:
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_docstring or isinstance(statement, ast.Import | ast.ImportFrom)


def _parses(text: str) -> bool:
    """Whether the expression can stand without brackets around its line breaks."""
    try:
        ast.parse(text, mode="eval")
    except SyntaxError:
        return False
    return True


def _without_new_dead_code(before: SourceFile, after: SourceFile) -> SourceFile:
    """Remove the assignments whose last reader the edit has replaced. Their comments stay."""
    unread_before = {before.segment(x) for x in _unread(before)}
    while dead := [x for x in _unread(after) if after.segment(x) not in unread_before]:
        (start, end), line_end = (
            after.span(dead[0]),
            after.line_start((dead[0].end_lineno or 0) + 1),
        )
        if (rest := after.text[end:line_end].lstrip(" \t")).startswith("#"):
            after = after.spliced([Splice(start, line_end - len(rest), "")])
        else:
            after = after.spliced([Splice(after.line_start(dead[0].lineno), line_end, "")])
    return after


def _unread(file: SourceFile) -> Iterator[ast.Assign]:
    """Assignments of one variable at a function's top level, which nothing goes on to read."""
    for function in (x for x in file.parents if isinstance(x, ast.FunctionDef)):
        nodes = list(ast.walk(function))
        if any(
            isinstance(x, ast.Global | ast.Nonlocal) or getattr(x, "id", "") == "locals"
            for x in nodes
        ):
            continue
        reads = [
            x
            for x in nodes
            if isinstance(x, ast.Name)
            and (isinstance(x.ctx, ast.Load) or isinstance(file.parents[x], ast.AugAssign))
        ]
        for statement, following in itertools.pairwise(function.body):
            match statement:
                case ast.Assign([ast.Name(name)]) if (
                    file.indent_of(statement) and statement.end_lineno != following.lineno
                ):
                    binders = {reading.binder_of(file, name, x) for x in reads if x.id == name}
                    if statement not in binders and all(
                        isinstance(x, ast.Assign | ast.AugAssign | ast.arg) for x in binders
                    ):
                        yield statement
