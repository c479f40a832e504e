"""Traces a step as if its files had other text, without writing them or importing them again.

Every function of such a file is compiled with two bodies: the new one for the thread that is
trying the edit, and its old one for everybody else. For the length of the trace that code takes
the place of the live functions' own. So methods, closures and decorated functions all run the
edit, while other threads, and any closure that outlives the trace, behave as before.

The new body also notes what each expression evaluates to. That is how the rules know that `nn` is
`jax.nn`, and which variables are float16.
"""

import ast
import collections
import contextlib
import copy
import gc
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from nanguard._compat import jits
from nanguard._diagnosis.fixes.files import Function, SourceFile, first_line
from nanguard._errors import Inputs
from nanguard._program import capture
from nanguard._program.trace import Trace

_SWITCH = "<nanguard: the trial>"  # a constant, which the `Run` replaces after compiling
_NOTED = ast.Name | ast.Attribute | ast.Subscript | ast.Call | ast.BinOp | ast.UnaryOp | ast.Compare

_one_at_a_time = threading.RLock()


class Run:
    """One trace of the step with the text of `files`, where the process has loaded `originals`.

    Attributes:
        seen: For each expression that was evaluated: an array's type, a number, a library's
            function, or the code of one of the user's.
        namespaces: The globals of each file.
    """

    def __init__(
        self, originals: Mapping[str, SourceFile], files: Mapping[str, SourceFile]
    ) -> None:
        self.originals, self.files = originals, files
        self.seen: dict[ast.AST, Any] = {}
        self.namespaces: dict[str, dict[str, Any]] = {}
        self._nodes: list[ast.AST] = []
        self._thread: int | None = None

    def trace(self, fn: Callable[..., Any], arguments: Inputs) -> Trace:
        with _one_at_a_time, self._swapped_in(), jits.apart_from_cached_traces():
            return capture.capture(fn, arguments)

    def has_positions_of(self, code: CodeType) -> bool:
        """Whether the code's lines and columns are those of the text in `files`."""
        is_unedited = self.files[code.co_filename] is self.originals[code.co_filename]
        is_comprehension = code.co_name.startswith("<") and code.co_name != "<lambda>"
        return is_unedited or is_comprehension or any(x is self for x in code.co_consts)

    # The compiled functions call these two.

    def is_on(self) -> bool:
        return self._thread == threading.get_ident()

    def note(self, number: int, value: Any) -> Any:
        self.seen[self._nodes[number]] = self._summary(value)
        return value

    def _summary(self, value: Any) -> Any:
        """What the rules need of a value. It keeps no array alive."""
        if isinstance(value, jax.Array | np.ndarray):
            return jax.ShapeDtypeStruct(value.shape, value.dtype)
        if isinstance(value, int | float | np.generic | np.dtype | ModuleType | type):
            return value
        if not (inspect.isroutine(value) or str(type(value).__module__).startswith("jax")):
            return None
        code = getattr(inspect.unwrap(value), "__code__", None)
        if isinstance(code, CodeType) and code.co_filename in self.files:
            return code
        return value if callable(value) and not inspect.ismethod(value) else None

    @contextlib.contextmanager
    def _swapped_in(self) -> Iterator[None]:
        codes = {name: self._compile(name) for name in self.files}
        live = [
            x
            for x in gc.get_objects()
            if type(x) is FunctionType and x.__code__.co_filename in codes
        ]
        before = [function.__code__ for function in live]
        try:
            for function, old in zip(live, before, strict=True):
                self.namespaces[old.co_filename] = function.__globals__
                new = codes[old.co_filename].get(_identity(old))
                if new is not None and new.co_freevars == old.co_freevars:
                    function.__code__ = new
            self._thread = threading.get_ident()
            yield
        finally:
            self._thread = None
            for function, old in zip(live, before, strict=True):
                function.__code__ = old

    def _compile(self, name: str) -> dict[tuple[Any, ...], CodeType]:
        """The new code of each function, by the `_identity` of its old code."""
        original, edited = self.originals[name].tree, self.files[name].tree
        olds = dict(_functions(original))
        pairs = {new: olds[path] for path, new in _functions(edited) if path in olds}
        imports = _added_imports(original, edited)
        module = ast.fix_missing_locations(_Instrumenter(self._nodes, pairs, imports).visit(edited))
        with warnings.catch_warnings():  # the user has seen them
            warnings.simplefilter("ignore")
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT  # for a notebook
            code = self._bound(compile(module, name, "exec", flags, dont_inherit=True))
        old_lines = {first_line(new): first_line(old) for new, old in pairs.items()}
        found = collections.defaultdict(list)
        for inner in _inner_codes(code):
            if any(x is self for x in inner.co_consts):
                found[old_lines.get(inner.co_firstlineno), *_identity(inner)[1:]].append(inner)
        return {identity: codes[0] for identity, codes in found.items() if len(codes) == 1}

    def _bound(self, code: CodeType) -> CodeType:
        def bound(const: Any) -> Any:
            if isinstance(const, CodeType):
                return self._bound(const)
            return self if type(const) is str and const == _SWITCH else const

        return code.replace(co_consts=tuple(map(bound, code.co_consts)))


def _identity(code: CodeType) -> tuple[Any, ...]:
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return code.co_firstlineno, code.co_qualname, parameters


def _inner_codes(code: CodeType) -> Iterator[CodeType]:
    for const in code.co_consts:
        if isinstance(const, CodeType):
            yield const
            yield from _inner_codes(const)


def _functions(node: ast.AST, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, Function]]:
    """Each function, with a path that no edit changes: names, counted within their parent."""
    counts, stack = collections.Counter[str](), list(ast.iter_child_nodes(node))[::-1]
    while stack:
        if isinstance(child := stack.pop(), Function):
            counts[name := getattr(child, "name", "")] += 1
            yield (*path, name, counts[name]), child
            yield from _functions(child, (*path, name, counts[name]))
        else:
            stack += list(ast.iter_child_nodes(child))[::-1]


def _added_imports(original: ast.Module, edited: ast.Module) -> dict[str, ast.expr]:
    """An expression for each name that the edit imports, so that the module gets no new global."""
    before = {ast.dump(x) for x in original.body if isinstance(x, ast.Import)}
    added = (x for x in edited.body if isinstance(x, ast.Import) and ast.dump(x) not in before)
    return {
        alias.asname or alias.name.partition(".")[0]: ast.parse(
            f"__import__({alias.name!r}, fromlist={['_'] * bool(alias.asname)})", mode="eval"
        ).body
        for statement in added
        for alias in statement.names
    }


class _Instrumenter:
    """Builds a copy of the edited module, in which each function has both of its bodies."""

    def __init__(
        self, nodes: list[ast.AST], olds: Mapping[Any, Any], imports: Mapping[str, Any]
    ) -> None:
        self.nodes, self.olds, self.imports = nodes, olds, imports

    def visit(self, node: Any, *, notes: bool = False) -> Any:
        if isinstance(node, list):
            return [self.visit(x, notes=notes) for x in node]
        if not isinstance(node, ast.AST) or isinstance(node, ast.pattern | ast.arg):
            return node
        if isinstance(node, Function) and node in self.olds:
            return self._with_both_bodies(node, notes)
        copied: Any = copy.copy(node)
        for field, value in ast.iter_fields(node):
            setattr(
                copied,
                field,
                self.visit(value, notes=notes and field not in ("annotation", "returns")),
            )
        is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        if not (notes and is_read and isinstance(node, _NOTED)):
            return copied
        if isinstance(node, ast.Name) and node.id in self.imports:
            copied = self.imports[node.id]
        self.nodes.append(node)
        return ast.copy_location(_call("note", ast.Constant(len(self.nodes) - 1), copied), node)

    def _with_both_bodies(self, node: Any, notes: bool) -> Any:
        copied, new, old = copy.copy(node), self.visit(node.body, notes=True), self.olds[node].body
        if isinstance(node, ast.Lambda):
            copied.body = ast.IfExp(_call("is_on"), new, old)
        else:
            old = _WithoutDeclarations().visit(ast.Module(copy.deepcopy(old), [])).body
            copied.body = [ast.If(_call("is_on"), new, old)]
        return copied


class _WithoutDeclarations(ast.NodeTransformer):
    """A function may say `global x` only before it uses x, and the new body has said so."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Global | ast.Nonlocal):
            return ast.Pass()
        return node if isinstance(node, Function | ast.ClassDef) else self.generic_visit(node)


def _call(method: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Constant(_SWITCH), method, ast.Load()), list(args), [])
