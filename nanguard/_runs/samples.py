"""A few numbers that stand for a state, so that it can be known again after it has been donated."""

import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nanguard._arrays import screening
from nanguard._arrays.predicates import is_deleted, is_on_device
from nanguard._compat import jits

_ELEMENTS = 64  # of each leaf


class Sample:
    """Evenly spaced elements of some leaves. Until it is taken, it keeps the leaves alive.

    Args:
        leaves: Arrays of these `shapes`, and then any scalars.
    """

    __slots__ = ("_leaves", "_parts", "_rows", "shapes")

    def __init__(self, leaves: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> None:
        self._leaves, self.shapes = leaves, shapes
        self._parts: list[Any] = []
        self._rows: np.ndarray | None = None

    @property
    def is_taken(self) -> bool:
        return bool(self._parts)

    def taken(self) -> "Sample | None":
        """It does not wait for the device. None if the leaves have been donated meanwhile."""
        leaves, self._leaves = self._leaves, ()
        if not leaves or any(map(is_deleted, leaves)):
            return self if self._parts else None
        if _are_on_one_device(leaves):
            self._parts = [_on_device(leaves)]
            return self
        with screening.for_own_program():
            shards = list(map(_first_shard, leaves))
            groups = [shards] if _are_on_one_device(shards) else [[shard] for shard in shards]
            self._parts = [_on_device(x) if _are_on_one_device(x) else _on_host(x) for x in groups]
        return self

    def rows(self) -> np.ndarray:
        """One for each array."""
        return self._read()[: len(self.shapes)]

    def scalars(self) -> bytes:
        return self._read()[len(self.shapes) :].tobytes()

    def equals(self, other: "Sample | None") -> bool:
        return other is not None and self._read().tobytes() == other._read().tobytes()

    def _read(self) -> np.ndarray:
        if self._rows is None:
            self._rows = np.concatenate(list(map(screening.read, self._parts)), dtype=np.float64)
        return self._rows


def _are_on_one_device(leaves: Sequence[Any]) -> bool:
    if not all(map(is_on_device, leaves)) or not jax.sharding.get_abstract_mesh().empty:
        return False
    first, *others = {leaf.sharding for leaf in leaves}
    return not others and first.num_devices == 1 and first.memory_kind != "pinned_host"


def _first_shard(leaf: Any) -> Any:
    """This process's own, so that no device has to send anything."""
    leaf = leaf[...] if type(leaf) is jax.Ref else leaf
    return leaf.addressable_data(0) if is_on_device(leaf) else leaf


def _row(leaf: Any, xp: Any) -> Any:
    stride = max(leaf.size // _ELEMENTS - 1, 1) | 1  # odd, or it might stay in one column
    picked = leaf.ravel()[: stride * _ELEMENTS : stride].real.astype(np.float32)
    return xp.pad(picked, (0, _ELEMENTS - picked.size))


@jits.plain_jit
def _on_device(leaves: Sequence[Any]) -> jax.Array:
    return jnp.stack([_row(leaf, jnp) for leaf in leaves])


def _on_host(leaves: Sequence[Any]) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.stack([_row(np.asarray(jax.device_get(leaf)), np) for leaf in leaves])


class Checksum:
    """Of every bit of some leaves. It reads them whole, so it is taken only after a skip."""

    def __init__(self, leaves: Sequence[Any]) -> None:
        leaves = [leaf[...] if type(leaf) is jax.Ref else leaf for leaf in leaves]
        placed = [("", leaf) for leaf in leaves if screening.place_of(leaf) is not None]
        others = (np.asarray(leaf) for leaf in leaves if screening.place_of(leaf) is None)
        self._screens = screening.Selection().screen_in_place(placed)
        self._on_host = [zlib.crc32(leaf.tobytes()) for leaf in others]

    def equals(self, other: "Checksum") -> bool:
        is_same = screening.heads(self._screens) == screening.heads(other._screens)
        return is_same and self._on_host == other._on_host
