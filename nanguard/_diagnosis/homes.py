"""The calls that returned a NaN without raising, so that a later failure can be led back to them.

An entry lasts as long as its array does, since it keeps the call's inputs alive.
"""

import dataclasses
import hashlib
import weakref
from typing import Any, NamedTuple

import numpy as np

from nanguard._arrays.predicates import is_deleted, is_on_device
from nanguard._failure import Failure, Replay
from nanguard.report import Report


class _Entry(NamedTuple):
    array: "weakref.ref[Any]"
    digest: bytes
    failure: Failure


_entries: dict[int, _Entry] = {}
last_warning: Report | None = None  # of the latest NaN that a library made and nothing stopped


def remember(failure: Failure, outputs: dict[str, Any]) -> None:
    """`outputs` are the failed call's, by path."""
    old = failure.recover()
    inputs, trace = old.inputs, old.trace()
    replay = Replay(fn=old.fn, load=lambda: (inputs, None), trace=lambda: trace)  # with no outputs
    for summary in failure.arrays:
        array = outputs.get(summary.path)
        if _can_be_read(array) and not any(array is x for _, x in inputs):
            own = dataclasses.replace(
                failure, arrays=(summary,), recover=lambda: replay, recount=None
            )
            _entries[id(array)] = _Entry(weakref.ref(array), _digest(array), own)
            weakref.finalize(array, _entries.pop, id(array), None)


def of(argument: Any) -> Failure | None:
    """The call that returned this array, with only that among its `arrays`.

    Equal bits show a copy. One NaN is like another, though: an array with nothing else in it counts
    only if the original has been donated, which is when a replay has a copy of it.
    """
    if entry := _entries.get(id(argument)):
        return entry.failure
    digest = _digest(argument) if _entries and _can_be_read(argument) else None
    for entry in reversed(list(_entries.values())):
        if entry.digest == digest and (entry.failure.arrays[0].finite or is_deleted(entry.array())):
            return entry.failure
    return None


def forget() -> None:
    global last_warning
    last_warning = None
    _entries.clear()


def _can_be_read(array: Any) -> bool:
    if is_on_device(array):
        return array.is_fully_addressable and not is_deleted(array)  # type: ignore[no-any-return]
    return isinstance(array, np.ndarray)


def _digest(array: Any) -> bytes:
    host = np.asarray(array)
    return hashlib.sha256(f"{host.dtype}{host.shape}".encode() + host.tobytes()).digest()
