"""Device memory on the CPU backend, which keeps no peak of its own."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from jax._src.interpreters import pxla


def is_pinned(x: object) -> bool:
    return isinstance(x, jax.Array) and x.sharding.memory_kind == "pinned_host"


def live_bytes() -> collections.Counter[jax.Device]:
    arrays = (x for x in jax.live_arrays() if not is_pinned(x))
    shards = (part for x in arrays for part in ([x] if len(x.devices()) == 1 else x._arrays))
    totals: collections.Counter[jax.Device] = collections.Counter()
    for shard in {shard.unsafe_buffer_pointer(): shard for shard in shards}.values():
        totals[next(iter(shard.devices()))] += shard.nbytes
    return totals


def without_fast_dispatch() -> contextlib.AbstractContextManager[Any]:
    """`peaks` sees only the calls of what was first called in here."""
    # Not a `Mock`, which would keep every array that it is called with.
    return mock.patch("jax._src.pjit._get_fastpath_data", lambda *args, **kwargs: None)


@contextlib.contextmanager
def peaks() -> Iterator[list[int]]:
    """For each program that runs: what XLA plans plus what is alive, on the fullest device."""
    found: list[int] = []
    execute = pxla.ExecuteReplicated.__call__

    def recording(self: Any, *args: Any) -> Any:
        plan = self.xla_executable.get_compiled_memory_stats()
        new = plan.output_size_in_bytes + plan.temp_size_in_bytes - plan.alias_size_in_bytes
        alive = live_bytes()
        found.append(max(alive[device] for device in self._local_devices) + new)
        return execute(self, *args)

    with mock.patch.object(pxla.ExecuteReplicated, "__call__", recording):
        yield found
