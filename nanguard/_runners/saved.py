"""Ways to keep one argument leaf until a replay may need it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nanguard._arrays.predicates import is_deleted
from nanguard._errors import CannotReplay


class Saved:
    """Holds the leaf itself, until `to_host` or `copy_on_device` makes that safe."""

    __slots__ = ("_blocks", "_copied", "_layout", "leaf")

    def __init__(self, leaf: Any) -> None:
        # A loader may refill its numpy buffer; a Ref is about to be written.
        if isinstance(leaf, np.ndarray):
            leaf = leaf.copy()
        elif type(leaf) is jax.Ref:
            leaf = leaf[...]
        self.leaf = leaf
        self._blocks: list[tuple[Any, np.ndarray]] | None = None
        self._copied = False

    def copy_on_device(self) -> None:
        if isinstance(self.leaf, jax.Array) and not self.leaf.is_deleted():
            self.leaf, self._copied = jnp.copy(self.leaf), True

    def to_host(self) -> int:
        """Move the contents off the device, and return their size in bytes."""
        leaf = self.leaf
        if not isinstance(leaf, jax.Array) or self._copied or leaf.is_deleted():
            return getattr(leaf, "nbytes", 0)
        if not isinstance(leaf.dtype, np.dtype) or leaf.weak_type:  # numpy has no such types
            self.copy_on_device()
            return 0
        if len(leaf.sharding.device_set) == 1:
            self._blocks = [(None, np.array(leaf))]
        else:
            shards = leaf.addressable_shards
            distinct = {repr(shard.index): shard for shard in shards}
            copies = {index: np.array(shard.data) for index, shard in distinct.items()}
            self._blocks = [(shard.device, copies[repr(shard.index)]) for shard in shards]
        self._layout = leaf.shape, leaf.sharding, leaf.committed
        self.leaf = None
        return leaf.nbytes

    @property
    def is_lost(self) -> bool:
        return is_deleted(self.leaf)

    def restore(self) -> Any:
        """The leaf again; a copy, if the step might donate it."""
        if self.is_lost:
            raise CannotReplay(GONE)
        if self._blocks is None:
            return jnp.copy(self.leaf) if self._copied else self.leaf
        shape, sharding, committed = self._layout
        if len(sharding.device_set) > 1:
            blocks = [jax.device_put(block.copy(), device) for device, block in self._blocks]
            return jax.make_array_from_single_device_arrays(shape, sharding, blocks)
        block = self._blocks[0][1].copy()  # on CPU, a device array may share its source's memory
        if committed:
            return jax.device_put(block, sharding)
        with jax.default_device(next(iter(sharding.device_set))):
            return jax.device_put(block)


GONE = "the inputs were donated, and are gone. Pass keep_inputs=True to keep a copy"
