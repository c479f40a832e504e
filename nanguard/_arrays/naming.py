"""Names pytree leaves as users write them, and matches globs against those names."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from nanguard._trouble import Contained

NamedLeaves = list[tuple[str, Any]]

_NO_KEY = "[<flat index "  # how JAX names the child of a pytree that was registered without keys
_KEY = re.compile(r"""\.\w+|\[(?:'[^']*'|"[^"]*"|[^\]])*\]""")
_LOSS_SCALE = re.compile(r"(dynamic|loss)_?scale", re.IGNORECASE)
_child_names: dict[tuple[type, int], list[str]] = {}


def named_leaves(root: str, tree: Any) -> NamedLeaves:
    """Return each leaf with its path, such as `state.params['dense']`."""
    return list(_walk(root, tree))


def _walk(root: str, tree: Any) -> Iterator[tuple[str, Any]]:
    try:
        leaves = jax.tree.leaves_with_path(tree, is_leaf=_is_named_whole)
    except (TypeError, ValueError):  # outside jit, a dict may have keys that JAX cannot sort
        items = tree.items() if isinstance(tree, dict) else ()
        for key, item in enumerate(tree) if isinstance(tree, list | tuple) else items:
            yield from _walk(f"{root}[{key!r}]", item)
        return
    for keys, leaf in leaves:
        path = root + jax.tree_util.keystr(keys)
        if _NO_KEY in path:
            path = root + _with_attributes(tree, keys)
        if is_nnx_variable(leaf):  # its one child is `.value`, which users do not write
            for inner_keys, inner in jax.tree.leaves_with_path(leaf):
                yield path + _with_attributes(leaf, inner_keys, skip=1), inner
        else:
            yield path, leaf


def _with_attributes(node: Any, keys: Sequence[Any], skip: int = 0) -> str:
    """A path in which the children of a pytree that has no keys are named as its attributes."""
    parts = []
    for key in keys:
        found, tree = children(node)
        if isinstance(key, jax.tree_util.FlattenedIndexKey):
            parts.append(_attributes(node, tree)[key.key])
        else:
            parts.append(str(key))
        node = next(child for own, child in found if own == key)
    return "".join(parts[skip:])


def _attributes(node: Any, tree: PyTreeDef) -> list[str]:
    """Where the class puts each child when it is rebuilt; failing that, the child's position."""
    if (known := (type(node), tree.num_leaves)) not in _child_names:
        markers = [object() for _ in range(tree.num_leaves)]
        attributes: dict[int, str] = {}
        with Contained(expected=Exception):  # its constructor may insist on arrays
            rebuilt = inspect.getmembers_static(jax.tree.unflatten(tree, markers))
            attributes = {id(value): f".{name}" for name, value in reversed(rebuilt)}
        _child_names[known] = [attributes.get(id(x), f"[{i}]") for i, x in enumerate(markers)]
    return _child_names[known]


def flatten(tree: Any, *, whole_variables: bool = False) -> tuple[list[Any], PyTreeDef]:
    """As `jax.tree.flatten`, for anything that a plain function may take or return."""
    is_leaf = _is_named_whole if whole_variables else _is_iterator
    try:
        return jax.tree.flatten(tree, is_leaf)
    except (TypeError, ValueError):  # a dict whose keys JAX cannot sort stays whole
        return jax.tree.flatten(tree, lambda node: is_leaf(node) or _has_odd_keys(node))


def children(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """One level of a pytree: each child with its key, and the structure. A leaf has no children."""
    if _has_odd_keys(node):
        return [(jax.tree_util.DictKey(key), child) for key, child in node.items()], None
    found, tree = jax.tree.flatten_with_path(node, lambda x: x is not node or _is_iterator(x))
    return [(keys[0], child) for keys, child in found if keys], tree


def _has_odd_keys(node: object) -> bool:
    return isinstance(node, dict) and set(map(type, node)) not in (set(), {str}, {int})


def _is_iterator(node: object) -> bool:
    return hasattr(type(node), "__next__")  # JAX warns of these, unless `is_leaf` claims them


def _is_named_whole(node: object) -> bool:
    return is_nnx_variable(node) or _is_iterator(node)


def is_nnx_variable(node: Any) -> bool:
    return _is_nnx_variable_type(type(node))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _is_nnx_variable_type(cls: type) -> bool:
    return any(c.__name__ == "Variable" and c.__module__.startswith("flax.") for c in cls.__mro__)


def named_arguments(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[tuple[str, Any]]:
    """Pair each argument with its parameter's name, in the order that JAX flattens them."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    names += [f"{rest}[{i}]" for i in range(len(args) - len(names))]
    return [*zip(names, args, strict=False), *sorted(kwargs.items())]


def argument_leaves(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> NamedLeaves:
    return [leaf for name, arg in named_arguments(fn, args, kwargs) for leaf in _walk(name, arg)]


def with_leaves(root: str, tree: Any, replacements: Mapping[str, Any]) -> Any:
    """Copy a tree, replacing the leaves at the given paths."""
    leaves = [replacements.get(path, leaf) for path, leaf in _walk(root, tree)]
    return jax.tree.unflatten(flatten(tree)[1], leaves)


def with_argument_leaves(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    replacements: Mapping[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    named = named_arguments(fn, args, kwargs)
    values = [with_leaves(name, value, replacements) for name, value in named]
    return tuple(values[: len(args)]), dict(zip(sorted(kwargs), values[len(args) :], strict=True))


def prefixes(path: str) -> list[str]:
    """The paths of the subtrees that hold a leaf, outermost first."""
    return [path[: key.start()] for key in _KEY.finditer(path)] + [path]


def says_loss(name: str) -> bool:
    return "loss" in name.lower() and not says_loss_scale(name)


def says_loss_scale(name: str) -> bool:
    return bool(_LOSS_SCALE.search(name))


def matches(path: str, globs: Iterable[str]) -> bool:
    """Whether a glob matches `path` or a subtree that holds it. Only `*` and `?` are special."""
    return any(_pattern(spelling).match(path) for g in globs for spelling in spellings(g))


def meanings(glob: str, paths: Sequence[str]) -> list[str]:
    """The glob if it matches one of the paths; or else its spellings as a last key that do."""
    for forms in ([glob], [f"*[{glob!r}]", f"*.{glob}"]):
        if found := [x for x in forms if any(matches(path, [x]) for path in paths)]:
            return found
    return []


def spellings(glob: str) -> list[str]:
    """What a glob or a stored path can mean if it names a child as JAX does: `<flat index 0>`."""
    if not (found := re.search(r"\[?<flat index (\d+|[*?])>\]?", glob)):
        return [glob]
    known = (enumerate(names) for names in list(_child_names.values()))
    fitting = {name for names in known for i, name in names if found[1] in (str(i), "*", "?")}
    rests = spellings(glob[found.end() :])
    return [glob[: found.start()] + name + rest for name in fitting for rest in rests]


def matches_name(name: str, globs: Iterable[str]) -> bool:
    """Whether a glob matches a function's qualified name, or its last part."""
    return matches(name, globs) or matches(name.rpartition(".")[2], globs)


@functools.lru_cache(maxsize=1024)
def _pattern(glob: str) -> re.Pattern[str]:
    body = re.escape(glob).replace(r"\*", ".*").replace(r"\?", ".")
    either_quote = re.sub("['\"]", "['\"]", body)
    return re.compile(either_quote + r"(?:$|[.\[/])", re.DOTALL)


def globals_of(fn: Any) -> dict[str, Any]:
    """The globals of the module that defines the function, under all its wrappers."""
    while isinstance(fn := inspect.unwrap(fn), functools.partial):
        fn = fn.func
    return getattr(fn, "__globals__", {})


def name_of(fn: Any) -> str:
    if (name := getattr(fn, "__qualname__", None)) and name != "<unnamed function>":  # JAX's word
        return str(name)
    inner = fn.func if isinstance(fn, functools.partial) else getattr(fn, "__wrapped__", None)
    return getattr(fn, "__name__", type(fn).__qualname__) if inner is None else name_of(inner)
