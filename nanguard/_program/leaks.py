"""What a plain function reaches besides its arguments, and the tracers that it leaves there."""

import collections
import contextlib
import functools
import io
import pickle
import random
import threading
import types
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from nanguard._arrays import naming
from nanguard._arrays.predicates import is_inexact

Holder = dict | list | collections.deque | types.CellType

_DEPTH = 4
_MOST_CONTAINERS = 10_000
_MISSING = object()


class Leaks:
    """Finds the tracers that a function stores in objects that it or its arguments can reach.

    Make one before the function is traced. Nothing but those tracers is ever touched, because the
    function's other effects are the user's, and other threads may be writing too.
    """

    def __init__(self, roots: Sequence[object]) -> None:
        self._roots = roots
        self._before = {id(holder): (holder, _entries(holder)) for holder in _holders(roots)}

    def find(self, result: object) -> list[tuple[Holder, Any, Any]]:
        """Each holder, key and new value that has a tracer in it; in the result's objects too."""
        holders = _holders([result, *self._roots])
        return [(holder, *entry) for holder in holders for entry in self._leaked(holder).items()]

    def take_out(self) -> bool:
        """Remove the tracers. Return whether one had replaced a value, which is put back."""
        replaced = False
        for holder, before in self._before.values():
            is_log = isinstance(holder, collections.deque) or (
                isinstance(holder, list) and len(holder) > len(before)
            )
            for key in reversed(self._leaked(holder)):
                if key in before and not is_log:
                    store(holder, key, before[key])
                    replaced = True
                elif isinstance(holder, types.CellType):
                    del holder.cell_contents
                else:
                    del holder[key]
        return replaced

    def _leaked(self, holder: Holder) -> dict[Any, Any]:
        before = self._before.get(id(holder), (None, {}))[1]
        new = ((k, v) for k, v in _entries(holder).items() if v is not before.get(k, _MISSING))
        return {key: value for key, value in new if _holds_tracer(value)}


def reads_an_iterator(roots: Sequence[object]) -> bool:
    """Whether a function may call `next` on one. Run again, it would use up an item."""
    items = list(_reachable(roots))
    codes = (x.__code__ for x in items if isinstance(x, types.FunctionType))
    has_iterator = any(isinstance(x, Iterator) and not isinstance(x, io.IOBase) for x in items)
    return has_iterator and any("next" in code.co_names for code in codes)


def random_states(roots: Sequence[object]) -> bytes:
    """Of the host's generators that a function can reach. They change if it draws from one."""
    # With other threads, a loader may be drawing from the global ones.
    is_alone = threading.active_count() == 1
    states: list[object] = [np.random.get_state(), random.getstate()] if is_alone else []
    for item in _reachable(roots):
        if isinstance(item, np.random.Generator):
            states.append(item.bit_generator.state)
        elif isinstance(item, np.random.RandomState):
            states.append(item.get_state(legacy=False))
        elif type(item) is random.Random:
            states.append(item.getstate())
    return pickle.dumps(states)


def captures_a_ref(fn: object, arguments: Sequence[object]) -> bool:
    """Whether a float Ref is in its reach, and is not among the arguments' leaves."""
    given = set(map(id, arguments))
    refs = (x for x in _reachable([fn, *arguments]) if isinstance(x, jax.Ref))
    return any(is_inexact(ref) and id(ref) not in given for ref in refs)


def store(holder: Holder, key: Any, value: object) -> None:
    if isinstance(holder, types.CellType):
        holder.cell_contents = value
    else:
        holder[key] = value


def _holders(roots: Sequence[object]) -> list[Holder]:
    return [item for item in _reachable(roots) if isinstance(item, Holder)]


def _reachable(roots: Sequence[object]) -> Iterator[object]:
    queue = collections.deque((root, 0) for root in roots)
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MOST_CONTAINERS:
        item, depth = queue.popleft()
        if id(item) in seen or isinstance(item, jax.Array | type | types.ModuleType | str | float):
            continue
        seen[id(item)] = item
        yield item
        if isinstance(item, types.FunctionType) and id(item.__globals__) not in seen:
            seen[id(item.__globals__)] = item.__globals__
            yield item.__globals__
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
    if isinstance(item, Holder | tuple):
        return list(_entries(item).values())[-_MOST_CONTAINERS // 10 :]
    return [getattr(item, "__dict__", None)]


def _entries(holder: Holder | tuple[Any, ...]) -> dict[Any, Any]:
    if isinstance(holder, types.CellType):
        with contextlib.suppress(ValueError):
            return {0: holder.cell_contents}
        return {}
    return dict(holder) if isinstance(holder, dict) else dict(enumerate(list(holder)))


def _holds_tracer(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in naming.flatten(value)[0])
