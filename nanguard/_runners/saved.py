"""A copy of one argument leaf, which nothing that the caller does later can change."""

import collections
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from nanguard._arrays.predicates import copy_of, is_deleted, is_key, is_on_device, raw
from nanguard._compat import jaxprs
from nanguard._errors import CannotReplay
from nanguard._trouble import Contained

GONE = "the inputs were donated, and are gone. Pass keep_inputs=True to keep a copy"
OVERWRITTEN = "what a Ref held before the call is gone. watch(..., keep_inputs=True) keeps a copy"


class _Layout(NamedTuple):
    """All that there is to an array apart from its elements.

    Attributes:
        format: Its sharding, memory kind and order in memory.
        blocks: For each device of this process, which of the distinct shards it holds.
    """

    aval: Any
    format: Any
    committed: bool
    blocks: dict[jax.Device, int]


class Saved:
    """One leaf's copy. An array's goes to the host without waiting, unless it is `on_device`."""

    __slots__ = ("_blocks", "_layout", "_original", "_value")

    def __init__(self, leaf: Any, *, on_device: bool = False) -> None:
        self._blocks: Sequence[jax.Array | np.ndarray] = ()
        self._layout: _Layout | None = None
        self._original = weakref.ref(leaf) if is_on_device(leaf) else None
        self._value: Any = None
        if type(leaf) is jax.Ref:
            self._value = leaf[...]
        elif self._original is None or on_device or leaf.is_deleted():
            self._value = copy_of(leaf)
        else:
            self._send_to_host(leaf)

    def is_of(self, leaf: Any) -> bool:
        return self._original is not None and self._original() is leaf

    def was_overwritten(self, leaf: Any) -> bool:
        """Whether this is a numpy array's copy, and the array has changed since."""
        return isinstance(leaf, np.ndarray) and leaf.tobytes() != self._value.tobytes()

    def restore(self, *, may_share: bool) -> Any:
        """The leaf again. `may_share` says that nothing is going to donate it."""
        if is_deleted(self._value):
            raise CannotReplay(GONE)
        if self._layout is None:
            return self._value if may_share else copy_of(self._value)
        original = self._original() if self._original else None
        if may_share and original is not None and not (original.is_deleted() or _on_cpu(original)):
            return original  # a second copy of frozen weights might not fit
        return self._send_back(self._layout)

    def _send_to_host(self, leaf: jax.Array) -> None:
        data = raw(leaf)
        if len(data.sharding.device_set) == 1:
            shards, blocks = [data], dict.fromkeys(data.sharding.device_set, 0)
        else:  # replicas share one copy
            distinct = {repr(shard.index): shard.data for shard in data.addressable_shards}
            shards, indices = list(distinct.values()), list(distinct)
            blocks = {x.device: indices.index(repr(x.index)) for x in data.addressable_shards}
        self._layout = _Layout(jax.typeof(leaf), data.format, data.committed, blocks)
        self._blocks = list(map(_host_copy, shards))

    def _send_back(self, layout: _Layout) -> jax.Array:
        sharding = layout.format.sharding
        # Each gets its own copy: on CPU, an array may share the memory that it was made from.
        blocks = {device: np.array(self._blocks[i]) for device, i in layout.blocks.items()}
        if len(sharding.device_set) > 1:
            parts = [
                jax.device_put(block, _memory_of(device, sharding.memory_kind))
                for device, block in blocks.items()
            ]
            shape = layout.aval.shape + parts[0].shape[layout.aval.ndim :]  # a key has more axes
            array: Any = jax.make_array_from_single_device_arrays(shape, sharding, parts)
        else:
            ((device, block),) = blocks.items()
            with jax.default_device(device), jax.set_mesh(None):
                array = jax.device_put(block, sharding if layout.committed else None)
        if layout.aval.weak_type:
            array = jaxprs.weakly_typed(array)
        if array.format != layout.format and layout.committed:
            array = jax.device_put(array, layout.format)
        if is_key(layout.aval):
            return jax.random.wrap_key_data(array, dtype=layout.aval.dtype)
        return array


def _host_copy(shard: Any) -> jax.Array | np.ndarray:
    if _on_cpu(shard) and shard.is_ready():  # it may be a loader's buffer, about to be refilled
        with jax.transfer_guard_device_to_host("allow"):
            return np.array(shard)
    (device,) = shard.sharding.device_set
    with Contained(expected=jax.errors.JaxRuntimeError):  # others may have used up the pool
        pinned = jax.device_put(shard, _memory_of(device, "pinned_host"), may_alias=False)
        if _pinned_pool.keeps(pinned):
            return pinned
        shard = pinned  # to read the original would leave a second copy in its cache
    with jax.transfer_guard_device_to_host("allow"):
        return np.array(shard)


class _PinnedPool:
    """A copy to pinned memory does not wait. But XLA caps that memory, and offloading needs it."""

    def __init__(self) -> None:
        self._freed = collections.deque[int]()  # a finalizer may run anywhere, so takes no lock
        self._used, self._lock = 0, threading.Lock()

    def keeps(self, array: jax.Array) -> bool:
        """Whether it fits in nanguard's share, which it then takes up for as long as it lives."""
        with self._lock:
            while self._freed:
                self._used -= self._freed.popleft()
            if self._used + (size := array.nbytes) > _pinned_share():
                return False
            self._used += size
        weakref.finalize(array, self._freed.append, size).atexit = False
        return True


def _pinned_share() -> float:
    """In bytes: a quarter of the pool."""
    return float(os.environ.get("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB") or 64) * 2**30 / 4


_pinned_pool = _PinnedPool()


def _on_cpu(array: Any) -> bool:
    return next(iter(array.sharding.device_set)).platform == "cpu"


def _memory_of(device: jax.Device, kind: str | None) -> jax.sharding.Sharding:
    return jax.sharding.make_single_device_sharding(device, memory_kind=kind)
