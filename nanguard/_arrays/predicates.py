"""What kind of thing a leaf is."""

import functools
import inspect
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_is_subtype = functools.cache(jnp.issubdtype)


def as_array(leaf: Any) -> Any:
    """Return something with a shape and a dtype, or None if the leaf is no number or array."""
    if isinstance(leaf, bool | int | float | complex | np.generic):
        leaf = np.asarray(leaf)
    return leaf if hasattr(leaf, "shape") and hasattr(leaf, "dtype") else None


def read_refs(leaves: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """Replace each Ref among some named leaves with its contents."""
    return [(path, leaf[...] if isinstance(leaf, jax.Ref) else leaf) for path, leaf in leaves]


def is_key(array: Any) -> bool:
    return issubclass(getattr(getattr(array, "dtype", None), "type", object), jax.dtypes.prng_key)


def raw(array: Any) -> Any:
    """A PRNG key's bits; any other array as it is."""
    return jax.random.key_data(array) if is_key(array) else array


def is_inexact(leaf: Any) -> bool:
    """Whether the leaf's type is float or complex."""
    dtype = getattr(leaf, "dtype", None)
    if isinstance(dtype, np.dtype):
        return _is_subtype(dtype, jnp.inexact)
    return isinstance(leaf, float | complex)


def is_traced_float(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer) and is_inexact(leaf)


def is_discrete(leaf: Any) -> bool:
    """Whether the leaf's type is integer or boolean."""
    dtype = getattr(leaf, "dtype", None)
    if isinstance(dtype, np.dtype):
        return dtype == np.bool_ or _is_subtype(dtype, jnp.integer)
    return isinstance(leaf, int)


def is_one_number(leaf: Any, replicas: int = 0) -> bool:
    """`pmap` takes and gives such a leaf once for each of its `replicas`."""
    if not (is_inexact(leaf) or is_discrete(leaf)):
        return False
    shape = np.shape(leaf)
    return math.prod(shape) == 1 or (replicas > 0 and shape == (replicas,))


def overflows_on_its_way_in(leaf: Any) -> bool:
    """Whether it is a numpy array with a finite number that JAX's narrower dtype cannot hold."""
    if not (isinstance(leaf, np.ndarray) and is_inexact(leaf)):
        return False
    with np.errstate(over="ignore"):
        narrow = leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype), copy=False)
    return narrow is not leaf and bool((np.isinf(narrow) & np.isfinite(leaf)).any())


def hides_arrays(leaf: Any) -> bool:
    """Whether it is no pytree to JAX, and yet holds float arrays or will make results later."""
    if inspect.isgenerator(leaf) or inspect.iscoroutine(leaf):
        return True
    attributes = getattr(leaf, "__dict__", {}).values() if as_array(leaf) is None else ()
    return any(isinstance(x, jax.Array) and is_inexact(x) for x in attributes)


def is_deleted(leaf: Any) -> bool:
    return is_on_device(leaf) and leaf.is_deleted()


def is_in_host_memory(array: Any) -> bool:
    """Whether numpy can read the whole array without a copy."""
    if not isinstance(array, jax.Array):
        return True
    devices: list[Any] = list(array.sharding.device_set)
    is_host = devices[0].platform == "cpu" or array.sharding.memory_kind == "pinned_host"
    return is_host and len(devices) == 1


def is_on_device(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def in_device_memory(value: Any) -> Any:
    """For use inside a program, on a value that it may have offloaded to the host."""
    is_offloaded = jax.typeof(value).memory_space != jax.memory.Space.Device
    return jax.device_put(value, jax.memory.Space.Device) if is_offloaded else value


def copy_of(leaf: Any) -> Any:
    """A copy that may be donated or written to, in the same place and layout."""
    if is_on_device(leaf) and not leaf.is_deleted():
        if is_key(leaf) or not leaf.is_fully_addressable:  # `device_put` aliases a sharded key
            return leaf.copy()
        return jax.device_put(leaf, may_alias=False)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def placed_like(original: Any, array: np.ndarray) -> Any:
    """On the original's devices, if that is committed to some."""
    is_placed = isinstance(original, jax.Array) and original.committed
    return jax.device_put(array, original.sharding) if is_placed else array
