"""Expressions as trees that can be matched against a formula, and printed again.

The user's source, a program's operations and the catalogue's formulas are all read into `Term`s.
"""

from __future__ import annotations

import abc
import ast
import dataclasses
import functools
import inspect
import itertools
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

Key = int | str
Bindings = Mapping[str, "Term"]

CALLEE = "callee"
# What the formulas call each module, and what an edit imports it as.
MODULES = {
    "jnp": "jax.numpy",
    "jax": "jax",
    "special": "jax.scipy.special",
    "stats": "jax.scipy.stats",
}
_HOMES = ("jax.numpy", "jax.nn", "jax.scipy.special", "jax.numpy.linalg", "jax.ops", "jax.lax")
_SYNONYMS = {
    "acos": "arccos",
    "acosh": "arccosh",
    "absolute": "abs",
    "amax": "max",
    "amin": "min",
    "asin": "arcsin",
    "atan2": "arctan2",
    "atanh": "arctanh",
    "div": "divide",
    "erf_inv": "erfinv",
    "expit": "sigmoid",
    "integer_pow": "power",
    "logistic": "sigmoid",
    "mul": "multiply",
    "neg": "negative",
    "pow": "power",
    "select": "where",
    "sub": "subtract",
    "true_divide": "divide",
}
_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Pow: "power",
    ast.MatMult: "matmul",
    ast.USub: "negative",
}
_COMMUTE = ("add", "multiply", "maximum", "minimum", "logaddexp")


class Slot(NamedTuple):
    """Where in a term's text one of its parts stands."""

    key: Key


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """One expression.

    Attributes:
        head: A function of JAX's by its usual name, or "number", "variable" (of a formula),
            "object" (a module or function, by its dotted path), "index"; or "" for anything else.
        parts: Its arguments, by position in that function's signature. None if they are unknown.
        form: Its text, with slots for the parts. Empty if only one of its `aliases` can spell it.
        value: The number, name or path; or what tells a leaf from others.
        aliases: The user's variables that hold it.
        seen: What it evaluated to while tracing: an array's type, a number, a function.
        setting: The parameter or callable that it was read from, if other calls may pass another.
    """

    head: str = ""
    parts: Mapping[Key, Term] | None = dataclasses.field(default_factory=dict)
    form: tuple[str | Slot, ...] = ()
    value: Any = None
    aliases: tuple[Any, ...] = ()
    seen: Any = None
    setting: str = ""

    @functools.cached_property
    def key(self) -> int:
        """Equal for terms that compute the same thing in the same way."""
        text = () if self.head else ["".join(x.split()) for x in self.form if isinstance(x, str)]
        parts = sorted((str(k), x.key) for k, x in self.arguments.items())
        return hash((self.head, *text, repr(self.value), *parts))

    @property
    def arguments(self) -> dict[Key, Term]:
        return {k: x for k, x in (self.parts or {}).items() if k != CALLEE or not self.head}

    def __getitem__(self, key: Key) -> Term:
        return self.arguments[key]

    def walk(self) -> Iterator[Term]:
        """Itself and each distinct term inside it, outermost first."""
        queue, seen = [self], {self.key}
        for term in queue:  # it grows meanwhile
            yield term
            for part in term.arguments.values():
                if part.key not in seen:
                    seen.add(part.key)
                    queue.append(part)

    def holds(self, other: Term) -> bool:
        return any(term.key == other.key for term in self.walk())

    def replacing(self, replacements: Mapping[int, Term]) -> Term:
        """With other terms in place of those that have these keys."""
        done = dict(replacements)

        def visit(term: Term) -> Term:
            if term.key not in done:
                parts = {k: visit(x) for k, x in (term.parts or {}).items()}
                if all(x.key == (term.parts or {})[k].key for k, x in parts.items()):
                    return done.setdefault(term.key, term)
                done[term.key] = dataclasses.replace(term, parts=parts, aliases=())
            return done[term.key]

        return visit(self)

    def text(self, spell: Callable[[Term], str]) -> str:
        """`spell` gives each part's text. One gets parentheses only if it needs them."""
        parts = self.parts or {}
        pieces = [x if isinstance(x, str) else spell(parts[x.key]) for x in self.form]
        slots = [i for i, x in enumerate(self.form) if isinstance(x, Slot)]
        for i in slots:
            blanked = ["_" if j in slots else x for j, x in enumerate(pieces)]
            pieces[i] = fitted("".join(blanked[:i]), pieces[i], "".join(blanked[i + 1 :]))
        return "".join(pieces)


def fitted(before: str, text: str, after: str) -> str:
    """The text, in parentheses if it would mean something else between these two."""
    if text.isidentifier():
        return text
    bare, safe = (_parsed(f"({before}{x}{after})") for x in (text, f"({text})"))
    return text if safe in (bare, None) else f"({text})"


def _parsed(text: str) -> str | None:
    try:
        return ast.dump(ast.parse(text))
    except SyntaxError:
        return None


def is_array(seen: Any) -> bool:
    return isinstance(seen, jax.ShapeDtypeStruct)


def number(value: Any) -> Term:
    return Term("number", form=(repr(value),), value=value, seen=value)


def head_of(name: str, module: str) -> str:
    """The name that terms have for a function or a primitive of JAX's."""
    if ".stats." in module:
        return f"{module.rpartition('.')[2]}.{name}"
    if name in ("max", "min") and ".lax" in module:
        return f"{name}imum"
    return _SYNONYMS.get(name, name)


@functools.cache
def located(path: str) -> Any:
    """The object with this dotted path, or None."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


@functools.cache
def _parameters(head: str) -> Mapping[str, inspect.Parameter]:
    homes = ("jax.scipy.stats",) if "." in head else _HOMES
    function = next(filter(callable, (located(f"{home}.{head}") for home in homes if head)), None)
    try:
        return inspect.signature(function).parameters  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return {}


def _default(head: str, key: Key) -> Any:
    parameters = list(_parameters(head).values())
    is_known = isinstance(key, int) and key < len(parameters)
    return parameters[int(key)].default if is_known else inspect.Parameter.empty


class Reader(abc.ABC):
    """Turns syntax into terms. A subclass says what names mean."""

    @abc.abstractmethod
    def span(self, node: ast.AST) -> tuple[int, int]: ...

    @abc.abstractmethod
    def between(self, start: int, end: int) -> str: ...

    @abc.abstractmethod
    def seen(self, node: ast.AST) -> Any: ...

    @abc.abstractmethod
    def read(self, node: ast.AST) -> Term: ...

    def by_syntax(self, node: ast.AST) -> Term:
        seen = self.seen(node)
        match node:
            case ast.Constant(value):
                return dataclasses.replace(
                    self.composed(node, "number", {}), value=value, seen=value
                )
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)):
                return dataclasses.replace(
                    self.composed(node, "number", {}), value=-value, seen=-value
                )
            case ast.BinOp(left, op, right):
                return self.composed(node, _OPERATORS.get(type(op), ""), {0: left, 1: right})
            case ast.UnaryOp(op, operand):
                return self.composed(node, _OPERATORS.get(type(op), ""), {0: operand})
            case ast.Subscript(value, index):
                return self.composed(node, "index", {0: value, 1: index})
            case ast.Call(function, args, keywords) if found := self._called(function):
                if all(x.arg for x in keywords) and not any(type(x) is ast.Starred for x in args):
                    head, parts = found
                    parts |= dict(enumerate(args, 0 in parts))
                    names = list(_parameters(head))
                    parts |= {
                        names.index(x.arg) if x.arg in names else str(x.arg): x.value
                        for x in keywords
                    }
                    return self.composed(node, head, parts)
        if isinstance(node, ast.Lambda | ast.JoinedStr | ast.NamedExpr) or hasattr(
            node, "generators"
        ):
            return Term(value=id(node), seen=seen)  # its text cannot be moved
        return self.composed(node, "", dict(enumerate(_inner_expressions(node))))

    def _called(self, function: ast.AST) -> tuple[str, dict[Key, ast.AST]] | None:
        if isinstance(function, ast.Attribute) and is_array(self.seen(function.value)):
            return head_of(function.attr, ""), {0: function.value}
        callee = self.seen(function)
        module = str(getattr(callee, "__module__", ""))
        if callable(callee) and module.startswith("jax.") and hasattr(callee, "__name__"):
            return head_of(callee.__name__, module), {CALLEE: function}
        return None

    def composed(self, node: ast.AST, head: str, parts: Mapping[Key, ast.AST]) -> Term:
        (position, end), form = self.span(node), list[str | Slot]()
        for key, part in sorted(parts.items(), key=lambda item: self.span(item[1])):
            form += [self.between(position, self.span(part)[0]), Slot(key)]
            position = self.span(part)[1]
        form.append(self.between(position, end))
        read = {key: self.read(part) for key, part in parts.items()}
        return Term(head, read, tuple(form), seen=self.seen(node))


def _inner_expressions(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield from [child] if isinstance(child, ast.expr) else _inner_expressions(child)


class _FormulaReader(Reader):
    """In a formula, `jnp` and the other `MODULES` are themselves."""

    def __init__(self, text: str) -> None:
        self.text = text

    def span(self, node: Any) -> tuple[int, int]:
        return node.col_offset, node.end_col_offset

    def between(self, start: int, end: int) -> str:
        return self.text[start:end]

    def seen(self, node: ast.AST) -> Any:
        return located(path) if (path := self._path(node)) else None

    def read(self, node: ast.AST) -> Term:
        if path := self._path(node):
            return Term("object", form=(ast.unparse(node),), value=path, seen=located(path))
        if isinstance(node, ast.Name):
            return Term("variable", form=(node.id,), value=node.id)
        return self.by_syntax(node)

    def _path(self, node: ast.AST) -> str | None:
        if isinstance(node, ast.Attribute) and (parent := self._path(node.value)):
            return f"{parent}.{node.attr}"
        return MODULES.get(node.id) if isinstance(node, ast.Name) else None


@functools.cache
def _statements(text: str) -> list[tuple[str, Term]]:
    """A formula may name some values first: `n = jnp.sum(x); x / n`."""
    reader, statements = _FormulaReader(text := " ".join(text.split())), ast.parse(text).body
    names = [ast.unparse(x.targets[0]) if isinstance(x, ast.Assign) else "" for x in statements]
    return [(name, reader.read(x.value)) for name, x in zip(names, statements, strict=True)]  # type: ignore[attr-defined]


class Named(NamedTuple):
    """An alias that an edit may introduce, where it would otherwise repeat a term."""

    name: str
    is_wanted: bool = False  # also if the term is used once, to keep the line short


def filled(formula: str, then: Callable[[Term], Term] = lambda x: x, /, **bound: Term) -> Term:
    """The formula with terms for its variables. Each term that this makes goes through `then`."""

    def visit(term: Term) -> Term:
        if term.head == "variable" and term.value in bound:
            given = bound[term.value]
            return dataclasses.replace(
                given, aliases=(*given.aliases, Named(term.value, term.value in named))
            )
        parts, form = {k: visit(x) for k, x in (term.parts or {}).items()}, list(term.form)
        for key, part in list(parts.items()):
            if part.seen is _OMITTED and part.value == _default(term.head, key):
                place = form.index(Slot(key))
                del parts[key], form[place - 1 : place + 1]
        if 1 in parts and parts[1].seen is _OMITTED and (term.head, parts[1].value) in _NEUTRAL:
            return parts[0]
        if term.head == "add" and parts[1].head == "negative" and not _has_name(parts[1]):
            return filled("a - b", a=parts[0], b=parts[1][0])
        return then(dataclasses.replace(term, parts=parts, form=tuple(form)))

    named = [name for name, _ in _statements(formula)]
    for name, term in _statements(formula):
        bound[name] = visit(term)
    return bound[""]


_OMITTED = object()
_NEUTRAL = (("subtract", 0), ("divide", 1))


def _has_name(term: Term) -> bool:
    return not all(isinstance(x, Named) for x in term.aliases)


def matches(formula: str, term: Term) -> Iterator[Bindings]:
    """Each way in which the term has that form. An optional argument may be left out."""
    return _match(_statements(formula)[-1][1], term, {})


def _match(pattern: Term, term: Term, bound: Bindings) -> Iterator[Bindings]:
    if pattern.head == "variable":
        if bound.get(pattern.value, term).key == term.key:
            yield {pattern.value: term, **bound}
    elif pattern.head == "number":
        if term.head == "number" and pattern.value == term.value:
            yield bound
    else:
        for spelling in _spellings(term):
            if spelling.head == pattern.head:
                yield from _match_parts(pattern, spelling, bound)


def _match_parts(pattern: Term, term: Term, bound: Bindings) -> Iterator[Bindings]:
    wanted, given = pattern.arguments, term.arguments
    if term.parts is None:
        given = {
            k: Term(value=(term.key, k)) if x.head == "variable" else x for k, x in wanted.items()
        }
        given = given if all(x.head in ("", "number") for x in given.values()) else {}
    for key in wanted.keys() - given.keys():
        if (default := _default(term.head, key)) is not inspect.Parameter.empty:
            given[key] = dataclasses.replace(number(default), seen=_OMITTED)
    if given.keys() != wanted.keys():
        return
    orders = [given]
    if term.head in _COMMUTE and len(given) == 2:
        orders.append({0: given[1], 1: given[0]})
    for order in orders:
        found = [bound]
        for key, part in wanted.items():
            found = list(itertools.chain(*(_match(part, order[key], x) for x in found)))
        yield from found


def _spellings(term: Term) -> Iterator[Term]:
    """The term, and other ways to write it."""
    yield term
    parts = term.arguments
    if (term.head == "square" and parts) or (
        term.head == "multiply" and parts and parts[0].key == parts[1].key
    ):
        yield filled("x**2", x=parts[0])
    elif term.head == "log1p" and parts and parts[0].head == "negative":
        yield filled("jnp.log(1 - x)", x=parts[0][0])
    elif term.head == "log1p" and parts:
        yield filled("jnp.log(1 + x)", x=parts[0])
    elif term.head == "dot" and len(parts) == 2:
        yield filled("a @ b", a=parts[0], b=parts[1])
    elif term.head == "reciprocal" and parts:
        yield filled("1 / x", x=parts[0])
    elif term.head == "power" and parts and parts[1].value == 0.5:
        yield filled("jnp.sqrt(x)", x=parts[0])
    elif term.head == "power" and parts and parts[1].value == -1:
        yield filled("1 / x", x=parts[0])
