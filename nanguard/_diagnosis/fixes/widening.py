"""Rules that compute a few lines in a wider dtype."""

import ast
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nanguard._diagnosis.explain import wraps
from nanguard._diagnosis.fixes import reading
from nanguard._diagnosis.fixes.editing import Candidate, CannotSpell, Editor
from nanguard._diagnosis.fixes.fault import Fault
from nanguard._diagnosis.fixes.files import SourceFile, Splice
from nanguard._diagnosis.fixes.reading import Place, Scope
from nanguard._diagnosis.fixes.rule import Context, Form, Rule, never
from nanguard._execution import retype

_MOST_CALLERS = 3
_Region = Sequence[ast.AST]  # statements, or a lambda's body


def _is_narrow_array(seen: Any) -> bool:
    return isinstance(seen, jax.ShapeDtypeStruct) and retype.is_narrow(seen)


def _is_narrow_dtype(seen: Any) -> bool:
    is_scalar_type = isinstance(seen, type) and (
        hasattr(seen, "dtype") or issubclass(seen, np.generic)
    )
    return (is_scalar_type or isinstance(seen, np.dtype)) and retype.is_narrow(np.dtype(seen))


def _narrow_leaves(scope: Scope, node: ast.AST, region: _Region) -> Iterator[ast.AST]:
    """The narrow arrays that come into the region, and the narrow dtypes that it names."""
    seen = scope.seen(node)
    if _is_narrow_dtype(seen):
        yield node
    elif isinstance(node, ast.Attribute) and node.attr in ("shape", "ndim", "size", "astype"):
        inner = _narrow_leaves(scope, node.value, region)
        yield from (x for x in inner if x is not node.value and node.attr == "astype")
    elif _is_narrow_array(seen) and isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
        root = next((x for x in ast.walk(node) if isinstance(x, ast.Name)), None)
        if root is None or reading.binder_of(scope.file, root.id, root) not in region:
            yield node
    else:
        for child in ast.iter_child_nodes(node):
            yield from _narrow_leaves(scope, child, region)


def _regions(place: Place, earlier: list[Place], later: list[Place]) -> Iterator[_Region]:
    """The line that failed; then with what feeds it and the lines that it feeds; then all."""
    file, function = place.scope.file, place.scope.function
    if function is None or isinstance(function, ast.Lambda):
        yield [function.body if function else place.node]
        return

    def with_sources(statements: list[ast.AST]) -> list[ast.AST]:
        names = (x for top in statements for x in ast.walk(top) if isinstance(x, ast.Name))
        binders = [
            reading.binder_of(file, x.id, x) for x in names if _is_narrow_array(place.scope.seen(x))
        ]
        own = [
            x
            for x in binders
            if isinstance(x, ast.Assign | ast.AugAssign) and file.function_of(x) is function
        ]
        return list(dict.fromkeys([*statements, *own]))

    readers = [file.statement_of(x.node) for x in (place, *later) if x.scope.function is function]
    first, *next_lines = dict.fromkeys(readers)
    yield [first]
    sources = dict.fromkeys(
        file.statement_of(x.node) for x in earlier if x.scope.function is function
    )
    yield list(dict.fromkeys([first, *[x for x in sources if x is not first][:1]]))
    yield with_sources([first])
    yield with_sources([first, *next_lines[:1]])
    yield [
        x
        for x in reading.own_nodes(function)
        if isinstance(x, ast.Assign | ast.AugAssign | ast.Return)
    ]


def _widened(scope: Scope, region: _Region, ends: Sequence[ast.AST]) -> SourceFile | None:
    """The region in float32. What the `ends` evaluate to is cast back."""
    editor, leaves = (
        Editor(scope),
        [x for top in region for x in _narrow_leaves(scope, top, region)],
    )
    try:
        for leaf in leaves:
            wide = editor.name_for("jax.numpy.float32", leaf)
            if _is_narrow_dtype(scope.seen(leaf)):
                editor.splices.append(Splice(*scope.file.span(leaf), wide))
            else:
                editor.append(leaf, f".astype({wide})")
        for end in ends:
            if end not in leaves:
                editor.append(end, f".astype({_dtype_at(editor, end, leaves)})")
    except CannotSpell:
        return None
    return editor.result() if leaves else None


def _dtype_at(editor: Editor, end: ast.AST, leaves: list[ast.AST]) -> str:
    """An operand's dtype, if one is in sight, so that the code still works in any other."""
    scope = editor.scope
    for leaf in (x for x in leaves if isinstance(x, ast.Name) and _is_narrow_array(scope.seen(x))):
        is_same = reading.is_same_at(scope.file, leaf, end)
        if is_same and scope.seen(leaf).dtype == scope.seen(end).dtype:
            return f"{leaf.id}.dtype"
    return editor.name_for(f"jax.numpy.{scope.seen(end).dtype}", end)


def _narrow_parts(scope: Scope, value: ast.AST | None) -> list[ast.AST]:
    if isinstance(value, ast.Tuple | ast.List | ast.Dict):
        items = value.values if isinstance(value, ast.Dict) else value.elts
        return [part for item in items for part in _narrow_parts(scope, item)]
    return [value] if value is not None and _is_narrow_array(scope.seen(value)) else []


def _ends(scope: Scope, region: _Region) -> Iterator[list[ast.AST]]:
    """Where to cast back: on leaving the region, or else on leaving the function."""
    function = scope.function
    if function is None or isinstance(function, ast.Lambda):
        yield _narrow_parts(scope, region[0])
        return
    names = (
        x for x in ast.walk(function) if isinstance(x, ast.Name) and _is_narrow_array(scope.seen(x))
    )
    outside = (x for x in names if scope.file.statement_of(x) not in region)
    read_later = {reading.binder_of(scope.file, x.id, x) for x in outside}
    leaving = [
        x
        for x in region
        if isinstance(x, ast.Return) or (x in read_later and isinstance(x, ast.Assign))
    ]
    returns = [x for x in reading.own_nodes(function) if isinstance(x, ast.Return)]
    for statements in (leaving, returns):
        yield [part for x in statements for part in _narrow_parts(scope, x.value)]


def _floats(context: Context) -> Iterator[Candidate]:
    fault = context.fault
    earlier, later = context.places(fault.upstream), context.places(fault.onward)
    stacks = [context.stack(op) for op in (*fault.origin, *fault.upstream[-1:])]
    for place in itertools.chain(
        stacks[0][:1], *(x[:1] for x in stacks[1:]), stacks[0][1:_MOST_CALLERS]
    ):
        for region in _regions(place, earlier, later):
            tidier = (
                _widened(place.scope, region, ends) for ends in _ends(place.scope, region) if ends
            )
            yield Candidate(
                _widened(place.scope, region, []), list(dict.fromkeys(filter(None, tidier)))
            )


def _has_narrow_floats(fault: Fault) -> bool:
    causes = (
        "overflow",
        "pole",
        "outside_domain",
        "singular_derivative",
        "mask",
        "singular_matrix",
    )
    ops = (*fault.origin, *fault.upstream) if fault.cause in causes else ()
    sizes = {
        x.aval.dtype.itemsize
        for op in ops
        for x in (*op.inputs, *op.outputs)
        if retype.is_narrow(x.aval)
    }
    return sizes == {2}  # a float8 is meant to round, and it is its scale that is wrong


def _integers(context: Context) -> Iterator[Candidate]:
    for place in context.places(context.fault.origin):
        node, seen = place.node, place.scope.seen
        operands = [*getattr(node, "args", ()), *ast.iter_child_nodes(getattr(node, "func", node))]
        for operand in (x for x in operands if isinstance(seen(x), jax.ShapeDtypeStruct)):
            editor = Editor(place.scope)
            try:
                editor.append(operand, f".astype({editor.name_for('jax.numpy.float32', node)})")
            except CannotSpell:
                return
            yield Candidate(editor.result())


def _has_outgrown_its_type(fault: Fault) -> bool:
    """An unsigned type says that a value is never negative. If one is, the data are at fault."""
    if fault.cause != "integer_overflow" or (step := fault.evidence.step) is None:
        return False
    return wraps.true_result(step) > 0 or jnp.issubdtype(fault.evidence.dtype, jnp.signedinteger)


WIDER_FLOAT = Rule(
    name="wider-float",
    explanation="These lines compute in float32.",
    is_exact=True,
    fits=_has_narrow_floats,
    is_advised=never,
    forms=(
        Form(
            "x * x / 512",
            "(x.astype(jnp.float32) * x.astype(jnp.float32) / 512).astype(x.dtype)",
            x="jnp.float16([300, 2])",
        ),
    ),
    edits=_floats,
)
FLOAT_FOR_INTEGER = Rule(
    name="float-for-integer",
    explanation="A float32 holds the result, to seven digits.",
    is_exact=True,
    fits=_has_outgrown_its_type,
    forms=(
        Form(
            "n * 40000", "n.astype(jnp.float32) * 40000", n="jnp.int32([70000, 2])", then="jnp.sqrt"
        ),
    ),
    edits=_integers,
)
