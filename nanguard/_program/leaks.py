"""Tracing a plain function runs its Python again. This keeps tracers out of the user's objects."""

import collections
import contextlib
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from nanguard._errors import CannotReplay

_DEPTH = 4
_MOST_CONTAINERS = 10_000
_MISSING = object()


@contextlib.contextmanager
def undone(fn: Any, arguments: Sequence[Any]) -> Iterator[None]:
    """Undo what the block stores in objects that `fn` or its arguments can reach.

    Counters next to the function are reset. Deeper down only tracers are taken out, because other
    threads may be writing there. If a tracer replaced a value, the failed call replaced it too, so
    what that call read is gone and no replay can be trusted.
    """
    before = [(holder, _entries(holder), depth) for holder, depth in _reachable([fn, *arguments])]
    try:
        yield
    finally:
        replaced = [_restore(holder, entries, depth <= 1) for holder, entries, depth in before]
    if any(replaced):
        raise CannotReplay(
            "the function keeps arrays outside its arguments and changes them, so what it read is "
            "gone. Watch the jitted function that it calls"
        )


def _reachable(roots: list[Any]) -> Iterator[tuple[Any, int]]:
    queue = collections.deque((root, 0) for root in roots)
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MOST_CONTAINERS:
        item, depth = queue.popleft()
        if id(item) in seen or isinstance(item, jax.Array | type | types.ModuleType | str | float):
            continue
        seen[id(item)] = item
        if isinstance(item, dict | list | collections.deque | types.CellType):
            yield item, depth
        if isinstance(item, types.FunctionType) and id(item.__globals__) not in seen:
            seen[id(item.__globals__)] = item.__globals__
            yield item.__globals__, depth + 1
        if depth < _DEPTH:
            transparent = isinstance(item, types.MethodType | functools.partial)
            queue.extend((child, depth + (not transparent)) for child in _children(item))


def _children(item: Any) -> Sequence[Any]:
    if isinstance(item, types.FunctionType):
        names = item.__code__.co_names
        return [*(item.__closure__ or ()), *(item.__globals__.get(name) for name in names)]
    if isinstance(item, types.MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, functools.partial):
        return [item.func, *item.args, *item.keywords.values()]
    if isinstance(item, dict | list | tuple | collections.deque | types.CellType):
        return list(_entries(item).values())[-_MOST_CONTAINERS // 10 :]
    return [getattr(item, "__dict__", None)]


def _entries(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, types.CellType):
        with contextlib.suppress(ValueError):
            return {0: holder.cell_contents}
        return {}
    return dict(holder) if isinstance(holder, dict) else dict(enumerate(list(holder)))


def _restore(holder: Any, before: dict[Any, Any], counters_too: bool) -> bool:
    """Return whether a tracer had replaced something."""
    changed = {k: v for k, v in _entries(holder).items() if v is not before.get(k, _MISSING)}
    leaked = {key for key, value in changed.items() if _holds_tracer(value)}
    if isinstance(holder, list | collections.deque):
        grew = len(holder) > len(before) or isinstance(holder, collections.deque)
        if leaked:
            holder.clear()
            holder.extend(before.values())
        return bool(leaked) and not grew
    for key, value in changed.items():
        if key not in leaked and not (counters_too and type(value) is int and key in before):
            continue
        if isinstance(holder, types.CellType):
            holder.cell_contents = before.get(key)
        elif key in before:
            holder[key] = before[key]
        else:
            del holder[key]
    return not leaked.isdisjoint(before)


def _holds_tracer(value: Any) -> bool:
    try:
        return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    except Exception:  # not a pytree that JAX can flatten, so no traced code made it
        return False
