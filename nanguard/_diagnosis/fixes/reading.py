"""Reads the user's expressions as terms, through the variables and the helpers that they use."""

from __future__ import annotations

import ast
import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

from nanguard._diagnosis.fixes import terms
from nanguard._diagnosis.fixes.files import Function, SourceFile
from nanguard._diagnosis.fixes.running import Run
from nanguard._diagnosis.fixes.terms import Term
from nanguard._program.source_lines import Site

_DEEPEST = 60  # expressions inside one another, counting those behind variables
_MOST_HELPERS = 3


class Variable(NamedTuple):
    """A variable as `node` reads it. `binder` is what last assigned it; None for a global."""

    file: SourceFile
    node: ast.Name
    binder: ast.AST | None


class Place(NamedTuple):
    """An expression that ran, in the call that ran it."""

    scope: Scope
    node: ast.AST

    @property
    def term(self) -> Term:
        return self.scope.read(self.node)


def places_of(site: Site, run: Run) -> list[Place]:
    """An operation's call stack in the user's files, innermost first."""
    places: list[Place] = []
    for code, offset in reversed(site.own_calls):
        file = run.files.get(code.co_filename)
        if file and run.has_positions_of(code) and (node := file.node_at(code, offset)):
            caller = places[-1] if places else None
            places.append(Place(Scope(run, file, file.function_of(node), caller), node))
    return places[::-1]


class Scope(terms.Reader):
    """One call of a function.

    Attributes:
        caller: The expression that made the call, if it calls the function directly.
        helpers: If the call has returned, and is only read for its result: how many such calls
            enclose it, itself included. Its variables are then gone.
    """

    def __init__(
        self,
        run: Run,
        file: SourceFile,
        function: Function | None,
        caller: Place | None = None,
        helpers: int = 0,
    ) -> None:
        self.run, self.file, self.function, self.helpers = run, file, function, helpers
        is_direct = caller is not None and caller.scope.callee(caller.node) == (file, function)
        self.caller = caller if is_direct else None
        self._terms: dict[ast.AST, Term] = {}
        self._depth: int = caller.scope._depth if caller else 0

    def span(self, node: ast.AST) -> tuple[int, int]:
        return self.file.span(node)

    def between(self, start: int, end: int) -> str:
        return self.file.text[start:end]

    def seen(self, node: ast.AST) -> Any:
        return self.run.seen.get(node)

    def read(self, node: ast.AST) -> Term:
        if node not in self._terms:
            self._depth += 1
            self._terms[node] = self._read(node)
            self._depth -= 1
        return self._terms[node]

    def _read(self, node: ast.AST) -> Term:
        seen = self.seen(node)
        if isinstance(node, ast.Name):
            return self._variable(node)
        if isinstance(node, ast.AugAssign):  # as the value that it assigns
            symbol = ast.unparse(ast.BinOp(ast.Name("a"), node.op, ast.Name("b")))
            return terms.filled(symbol, a=self.read(node.target), b=self.read(node.value))
        term = self._result_of(node) or self._attribute(node) or self.by_syntax(node)
        if isinstance(seen, float) and math.isinf(seen):
            return dataclasses.replace(term, head="number", value=seen)
        if isinstance(node, ast.Call) and self._may_call_another(node):
            return dataclasses.replace(term, setting=ast.unparse(node.func))
        return term

    def _may_call_another(self, call: ast.Call) -> bool:
        """Whether the callee is a variable, an attribute, or a method that several classes have."""
        root = callee = call.func
        while isinstance(root, ast.Attribute | ast.Subscript):
            root = root.value
        if not isinstance(root, ast.Name) or terms.is_array(
            self.seen(getattr(callee, "value", root))
        ):
            return False
        binder = binder_of(self.file, root.id, root)
        if binder is None or isinstance(binder, ast.FunctionDef | ast.Import | ast.ImportFrom):
            return False
        if self.helpers and root.id != "self":  # the call that is being edited has passed it
            return False
        definitions = (x for file in self.run.files.values() for x in file.parents)
        name = getattr(callee, "attr", None)
        return sum(isinstance(x, ast.FunctionDef) and x.name == name for x in definitions) != 1

    def _variable(self, node: ast.Name) -> Term:
        binder = binder_of(self.file, node.id, node)
        is_own = binder is not None and self.function in self.file.around(binder)
        term = self._assigned(node.id, binder) if binder and self._depth < _DEEPEST else None
        owner = id(self) if is_own and self.helpers else self.file.name
        is_passed = isinstance(binder, ast.arg) and not self.helpers
        if is_passed and isinstance(self.seen(node), int | float):
            term = Term(value=(owner, node.id, id(binder)), setting=node.id)
        term = term or Term(value=(owner, node.id, id(binder)))
        aliases = () if is_own and self.helpers else (Variable(self.file, node, binder),)
        seen = term.seen if self.seen(node) is None else self.seen(node)
        return dataclasses.replace(term, aliases=(*aliases, *term.aliases), seen=seen)

    def _assigned(self, name: str, binder: ast.AST) -> Term | None:
        match binder:
            case ast.arg() if self.caller and self.file.function_of(binder) is self.function:
                given = self._arguments().get(name)
                return given and given.term
            case ast.AugAssign():
                return self.read(binder)
            case ast.Assign([ast.Name()], value) | ast.AnnAssign(
                ast.Name(), _, ast.expr() as value
            ):
                return self.read(value)
            case ast.Assign([ast.Tuple(targets)], value):
                names, values = [getattr(x, "id", None) for x in targets], self.read(value)
                between = {x.strip("() \r\n") for x in values.form if isinstance(x, str)}
                is_tuple = between <= {"", ","} and len(values.arguments) == len(names)
                return values[names.index(name)] if is_tuple and name in names else None
        return None

    def _arguments(self) -> Mapping[str, Place]:
        assert self.caller and self.function
        call, signature = self.caller.node, self.function.args
        if not isinstance(call, ast.Call) or any(isinstance(x, ast.Starred) for x in call.args):
            return {}
        names = [x.arg for x in signature.posonlyargs + signature.args]
        defaults = dict(zip(names[::-1], signature.defaults[::-1], strict=False))
        defaults |= {
            k.arg: x for k, x in zip(signature.kwonlyargs, signature.kw_defaults, strict=True) if x
        }
        given = list(call.args)
        if isinstance(self.file.parents[self.function], ast.ClassDef) and names[:1] == ["self"]:
            given.insert(0, getattr(call.func, "value", call.func))
        passed = dict(zip(names, given, strict=False)) | {
            x.arg: x.value for x in call.keywords if x.arg
        }
        places = {
            name: Place(self, x)
            for name, x in defaults.items()
            if all(x.arg for x in call.keywords)
        }
        return places | {name: Place(self.caller.scope, x) for name, x in passed.items()}

    def callee(self, node: ast.AST) -> tuple[SourceFile, Function] | None:
        """The user's own function that the node calls."""
        code = self.seen(node.func) if isinstance(node, ast.Call) else None
        if not isinstance(code, CodeType) or not self.run.has_positions_of(code):
            return None
        definition = (file := self.run.files[code.co_filename]).definition_of(code)
        return (file, definition) if definition else None

    def _result_of(self, node: ast.AST) -> Term | None:
        """For a call of a helper: what that returns, which can still be spelt as the call."""
        if self.helpers >= _MOST_HELPERS or not (callee := self.callee(node)):
            return None
        if (returned := only_result(callee[1])) is None:
            return None
        result = Scope(self.run, *callee, Place(self, node), self.helpers + 1).read(returned)
        call = self.by_syntax(node)
        return dataclasses.replace(result, aliases=(call, *result.aliases), seen=call.seen)

    def _attribute(self, node: ast.AST) -> Term | None:
        """For `self.probs`: what the class computes it from, in terms of its other attributes."""
        if not (isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"):
            return None
        owner = next((x for x in self.file.around(node) if isinstance(x, ast.ClassDef)), None)
        values = _attributes(owner) if owner and self.helpers < _MOST_HELPERS else {}
        if (value := values.get(node.attr)) is None or not terms.is_array(self.seen(value)):
            return None
        method = self.file.function_of(value)
        inner, instance = Scope(self.run, self.file, method, None, self.helpers + 1), node.value
        selves = (x for x in ast.walk(value) if isinstance(x, ast.Name) and x.id == "self")
        known = {inner.read(x).key: self.read(instance) for x in selves}
        for name, other in values.items():
            if self.file.function_of(other) is method and not (kept := inner.read(other)).head:
                form = (terms.Slot(0), f".{name}")
                known[kept.key] = Term("", {0: self.read(instance)}, form, seen=kept.seen)
        term = inner.read(value).replacing(known)
        return dataclasses.replace(term, aliases=(self.by_syntax(node),)) if term.head else None


def _attributes(owner: ast.ClassDef) -> dict[str, ast.expr]:
    """The attributes that one statement assigns, or that a property returns."""
    found = collections.defaultdict(list)
    for node in ast.walk(owner):
        match node:
            case ast.Assign([ast.Attribute(ast.Name("self"), name)], value):
                found[name].append(value)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                for target, value in zip(map(ast.unparse, targets), values, strict=False):
                    found[target.removeprefix("self.")] += [value] * target.startswith("self.")
            case ast.FunctionDef(name, _, _, [decorator]) if "property" in ast.unparse(decorator):
                found[name] += filter(None, [only_result(node)])
    return {name: values[0] for name, values in found.items() if len(values) == 1}


def only_result(function: Function | None) -> ast.expr | None:
    """What a function returns, if it does so in one place, at its end."""
    if function is None or isinstance(function, ast.Lambda):
        return function and function.body
    returns = [x for x in own_nodes(function) if isinstance(x, ast.Return)]
    return returns[0].value if returns == function.body[-1:] else None


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """What is inside the node, without the insides of the functions that it defines."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, Function | ast.ClassDef):
            yield from own_nodes(child)


def binder_of(file: SourceFile, name: str, at: ast.AST) -> ast.AST | None:
    """The statement or parameter that has given the name the value that it has at this node.

    If that depends on the path taken, it is the `if` or the loop. None stands for a global.
    """
    for child, parent in itertools.pairwise(file.around(at)):
        if isinstance(parent, ast.Module | ast.ClassDef):
            continue
        block = next(
            (x for _, x in ast.iter_fields(parent) if isinstance(x, list) and child in x), []
        )
        earlier = block[: block.index(child)] if isinstance(child, ast.stmt) else []
        if binder := next((x for x in reversed(earlier) if _binds([x], name)), None):
            return parent if _is_rebound(file, name, at, child, block) else binder
        if isinstance(parent, Function):
            parameters = (x for x in ast.walk(parent.args) if isinstance(x, ast.arg))
            if parameter := next((x for x in parameters if x.arg == name), None):
                return parent if _is_rebound(file, name, at, child, block) else parameter
            if _binds(block, name):
                return parent
        elif _binds(_bound_on_entry(parent), name):
            return parent
    return None


def is_same_at(file: SourceFile, variable: ast.Name, at: ast.AST) -> bool:
    return binder_of(file, variable.id, variable) is binder_of(file, variable.id, at)


def _is_rebound(file: SourceFile, name: str, at: ast.AST, child: ast.AST, block: list[Any]) -> bool:
    """Whether a closure reads the name, and so may see what is assigned after its definition."""
    is_closure = file.function_of(at) is not file.function_of(child)
    return is_closure and child in block and _binds(block[block.index(child) + 1 :], name)


def _bound_on_entry(node: ast.AST) -> Sequence[ast.AST]:
    if isinstance(node, ast.For | ast.While | ast.Try | ast.match_case):
        return [node]
    return [x.target for x in getattr(node, "generators", ())] or getattr(node, "items", [])


def _binds(nodes: Sequence[ast.AST], name: str) -> bool:
    inner = (x for top in nodes if not isinstance(top, Function) for x in own_nodes(top))
    for node in (*nodes, *inner):
        if isinstance(node, ast.Name) and node.id == name and not isinstance(node.ctx, ast.Load):
            return True
        defined = getattr(node, "asname", None) or getattr(node, "name", None) or ""
        if defined.partition(".")[0] == name:  # by an import, a `def` or a `class`
            return True
    return False
