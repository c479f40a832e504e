"""Writes values, by path, into the arguments that a call has changed in place."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from nanguard._arrays import naming
from nanguard._errors import Inputs, UsageError


def set_variables(fn: Callable[..., Any], arguments: Inputs, values: Mapping[str, Any]) -> None:
    """Only Refs and NNX variables."""
    for root, argument in naming.named_arguments(fn, *arguments):
        _write(root, argument, values, variables_only=True)


def with_outputs(
    fn: Callable[..., Any], result: Any, arguments: Inputs, values: Mapping[str, Any]
) -> Any:
    """Replace a call's outputs: in its arguments in place, and in a copy of its result."""
    for root, argument in naming.named_arguments(fn, *arguments):
        if _write(root, argument, values, variables_only=False) is not argument:
            raise UsageError(f"{root} was changed in place, and nanguard cannot change it back")
    given = (*arguments[0], *arguments[1].values())
    if naming.flatten(result)[1].num_nodes > 1 and any(result is x for x in given):
        return result
    return naming.with_leaves("return", result, values)


def _write(path: str, node: Any, values: Mapping[str, Any], *, variables_only: bool) -> Any:
    """Gives what must stand in the node's place: itself, unless it cannot be changed."""
    if path in values:
        if naming.is_nnx_variable(node):
            node.set_value(values[path])
        elif isinstance(node, jax.Ref) or (_is_writable(node) and not variables_only):
            node[...] = values[path]
        elif not variables_only:
            return values[path]
        return node
    children, tree = naming.children(node)
    new = [
        _write(path + str(key), child, values, variables_only=variables_only)
        for key, child in children
    ]
    changed = [(key, x) for (key, child), x in zip(children, new, strict=True) if x is not child]
    with contextlib.suppress(AttributeError, TypeError):  # it is frozen, or a tuple
        for key, value in changed:
            _set(node, key, value)
        return node
    return tree.unflatten(new)


def _set(node: Any, key: object, value: object) -> None:
    match key:
        case jax.tree_util.GetAttrKey(name):
            setattr(node, name, value)
        case jax.tree_util.DictKey(index) | jax.tree_util.SequenceKey(index):
            node[index] = value
        case _:
            raise TypeError(key)


def _is_writable(node: object) -> bool:
    return isinstance(node, np.ndarray) and node.flags.writeable
