"""What a search finds: one element of one operation's result, or of an argument."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nanguard._arrays.predicates import is_in_host_memory
from nanguard._arrays.statistics import unravel
from nanguard._compat import jaxprs
from nanguard._diagnosis.origin import rules
from nanguard._execution.executor import Path
from nanguard._program.ir import Op, Var


@dataclasses.dataclass
class Birth:
    """The element that is to blame. Inside `shard_map`, arrays are stacked by device."""

    path: Path
    written: bool
    operands: list[Any]
    results: list[Any]
    position: int  # which of the results holds it
    flat_index: int
    carriers: dict[Var, str]  # the values that hold its descendants, as "nan" or "inf"

    @property
    def result(self) -> Any:
        return self.results[self.position]

    @property
    def index(self) -> tuple[int, ...]:
        return unravel(self.flat_index, self.result.shape)

    @property
    def kind(self) -> str:
        return "nan" if np.isnan(element_of(self.result, self.index)) else "inf"

    def operand_values(self) -> list[Any]:
        """The operands at that element, where the operation is elementwise."""
        op = self.path[-1]
        if not (isinstance(op, Op) and op.record.is_elementwise):
            return []
        return [element_of(x, broadcast_index(self.index, x.shape)) for x in self.operands]


def broadcast_index(index: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    """Which element of an operand of this shape goes into a result's element."""
    return tuple(min(i, size - 1) for i, size in zip(index, shape, strict=False))


def element_of(array: Any, index: tuple[int, ...]) -> Any:
    """Read one element as a Python number, without gathering the array."""
    if not is_in_host_memory(array):
        with jaxprs.on_mesh_of(array):
            array, index = _pick(array, np.uint32(np.ravel_multi_index(index, array.shape))), ()
    value = np.asarray(array)[index]
    return float(value) if jnp.issubdtype(value.dtype, jnp.floating) else value.item()


@jax.jit
def _pick(array: Any, flat_index: Any) -> Any:
    if jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4:
        array = array.astype(jnp.float32)
    return jnp.where(rules.flat_indices(array.shape) == flat_index, array, 0).sum()
