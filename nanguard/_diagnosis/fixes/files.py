"""A file of the user's, or a notebook's cell, as text and as syntax."""

import ast
import dataclasses
import difflib
import errno
import functools
import io
import itertools
import linecache
import os
import re
import shutil
import tempfile
import tokenize
from collections.abc import Iterable
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple, Self

from nanguard._errors import UsageError, import_extra
from nanguard._render import text as rendering

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_OPERATIONS = ast.Call | ast.BinOp | ast.UnaryOp | ast.Subscript | ast.Attribute | ast.AugAssign


class Splice(NamedTuple):
    start: int
    end: int
    text: str


@dataclasses.dataclass(frozen=True)
class SourceFile:
    """`text` has the file's own line ends, and no byte order mark."""

    name: str
    text: str
    encoding: str = "utf-8"

    @classmethod
    def read(cls, name: str) -> Self | None:
        """None if there is no source, or none that parses."""
        try:
            if os.path.isfile(name):
                data = Path(name).read_bytes()
                encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
                found = cls(name, data.decode(encoding), encoding)
            else:
                found = cls(name, "".join(linecache.getlines(name)))
            return found if found.tree.body else None
        except (OSError, SyntaxError, ValueError):
            return None

    @property
    def data(self) -> bytes:
        return self.text.encode(self.encoding)

    @functools.cached_property
    def tree(self) -> ast.Module:
        return ast.parse(self.text)

    @functools.cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    def around(self, node: ast.AST) -> list[ast.AST]:
        """The node, and those that enclose it, innermost first."""
        found = [node]
        while found[-1] in self.parents:
            found.append(self.parents[found[-1]])
        return found

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(x for x in self.around(node) if isinstance(x, ast.stmt))

    def function_of(self, node: ast.AST) -> Function | None:
        return next(
            (x for x in self.around(node) if isinstance(x, Function) and x is not node), None
        )

    def definition_of(self, code: CodeType) -> Function | None:
        for node in (x for x in self.parents if isinstance(x, Function)):
            names = tuple(x.arg for x in node.args.posonlyargs + node.args.args)
            found = getattr(node, "name", "<lambda>"), first_line(node), names
            if found == (code.co_name, code.co_firstlineno, code.co_varnames[: code.co_argcount]):
                return node
        return None

    def node_at(self, code: CodeType, offset: int) -> ast.AST | None:
        """The call or operator that the instruction at this offset runs."""
        _, last_line, _, last_column = position = position_of(code, offset)
        nodes = self._operations_by_end.get((last_line, last_column), [])
        exact = [x for x in nodes if (x.lineno, x.col_offset) == (position[0], position[2])]
        # For a method on a later line than its object, Python starts the position at the method.
        return next(
            iter(exact or [x for x in nodes if isinstance(x, ast.Call | ast.Attribute)]), None
        )

    @functools.cached_property
    def _operations_by_end(self) -> dict[tuple[Any, Any], list[Any]]:
        found: dict[tuple[Any, Any], list[Any]] = {}
        for node in self.parents:
            if isinstance(node, _OPERATIONS):
                found.setdefault((node.end_lineno, node.end_col_offset), []).append(node)
        return found

    @functools.cached_property
    def _lines(self) -> Any:
        return import_extra("asttokens", "fixes").LineNumbers(self.text)

    def span(self, node: Any) -> tuple[int, int]:
        start, end = (
            self._lines.line_to_offset(line, self._lines.from_utf8_col(line, column))
            for line, column in (
                (node.lineno, node.col_offset),
                (node.end_lineno, node.end_col_offset),
            )
        )
        return start, end

    def segment(self, node: ast.AST) -> str:
        return self.text[slice(*self.span(node))]

    def line_start(self, line: int) -> int:
        return int(self._lines.line_to_offset(line, 0))

    def indent_of(self, statement: ast.stmt) -> str | None:
        """None if it does not begin its line, as in `if ready: go()`."""
        before = self.text[self.line_start(statement.lineno) : self.span(statement)[0]]
        return None if before.strip() or self.segment(statement).startswith("elif") else before

    @functools.cached_property
    def newline(self) -> str:
        return found[0] if (found := re.search(r"\r\n?|\n", self.text)) else "\n"

    def spliced(self, splices: Iterable[Splice]) -> Self:
        ordered = sorted(splices, key=lambda x: x[:2])  # insertions at one place keep their order
        pieces, position = [], 0
        for start, end, text in ordered:
            pieces += [self.text[position:start], text]
            position = max(position, end)
        return dataclasses.replace(self, text="".join(pieces) + self.text[position:])

    def diff_to(self, edited: Self) -> str:
        """As `patch -p0` takes it, from the working directory."""
        old, new = (
            re.findall(r"[^\n]*\n|[^\n]+", x.data.decode(x.encoding.removesuffix("-sig")))
            for x in (self, edited)
        )
        label = self.label
        lines = difflib.unified_diff(
            old, new, label + "\t" * (" " in label), label + "\t" * (" " in label)
        )
        return "".join(
            x if x.endswith("\n") else f"{x}\n\\ No newline at end of file\n" for x in lines
        )

    @property
    def label(self) -> str:
        if not os.path.isfile(self.name):
            return rendering.cell(self.name) or self.name
        path = Path(self.name).absolute()
        return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def overwrite(name: str, before: bytes, after: bytes) -> None:
    """All or nothing, and only if the file still holds what was edited."""
    path = Path(name).resolve()  # a link stays a link
    try:
        if path.read_bytes() != before:
            raise UsageError(f"{name} has changed since the fix was tried. Run the command again.")
        if not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (new := Path(folder, path.name)).write_bytes(after)
            shutil.copymode(path, new)
            new.replace(path)
    except OSError as error:
        raise UsageError(f"Cannot write {name}: {error.strerror}. It is unchanged.") from error


def first_line(function: Function) -> int:
    """As in `co_firstlineno`."""
    return min(x.lineno for x in (function, *getattr(function, "decorator_list", ())))


def position_of(code: CodeType, offset: int) -> tuple[Any, Any, Any, Any]:
    """The first and last line, and the first and last column, of an instruction."""
    return next(itertools.islice(code.co_positions(), offset // 2, None), (None,) * 4)  # type: ignore[return-value]
