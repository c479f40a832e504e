"""An array as raw bytes and a JSON record. Unlike `.npz`, that keeps every dtype bit for bit."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh

from nanguard._arrays.predicates import is_key, raw
from nanguard._compat import jaxprs
from nanguard._trouble import Contained

Record = dict[str, Any]

_PYTHON_NUMBERS = (bool, int, float, complex)


def size_in_bytes(leaf: Any) -> int:
    return getattr(raw(leaf), "nbytes", 0)


def encode(leaf: Any) -> tuple[Record, Any]:
    """Every process must call this together for an array that spans several."""
    data = raw(leaf)
    record: Record = {"kind": "python" if type(leaf) in _PYTHON_NUMBERS else "numpy"}
    if isinstance(leaf, jax.Array):
        record = {"kind": "jax", "weak_type": jax.typeof(leaf).weak_type}
        record["key"] = str(jax.random.key_impl(leaf)) if is_key(leaf) else None
        record["sharding"] = _encode_sharding(data.sharding)
        if not data.is_fully_addressable:
            data = multihost_utils.process_allgather(data, tiled=True)
    values = np.asarray(data)
    values = values.astype(values.dtype.newbyteorder("="), order="C", copy=False)
    record |= {"shape": list(values.shape), "dtype": values.dtype.name}
    return record, values.reshape(-1).view(np.uint8).data


def on_host(record: Mapping[str, Any], data: bytes) -> np.ndarray:
    dtype = jnp.dtype(str(record["dtype"]))
    if not (dtype == np.bool_ or jnp.issubdtype(dtype, jnp.number)):
        raise ValueError(f"{dtype} is not a type of number")
    return np.frombuffer(data, dtype).reshape(record["shape"])


def decode(record: Mapping[str, Any], data: bytes) -> Any:
    """The leaf as it was: sharded again too, if this process has enough devices."""
    values = on_host(record, data).copy()
    if record["kind"] != "jax":
        return values.item() if record["kind"] == "python" else values
    with jax.enable_x64(True):  # or 64-bit values would be cut short
        array = jax.device_put(values, _decode_sharding(record["sharding"]))
        if record["weak_type"]:
            with Contained("cannot give back a weak type"):
                array = jaxprs.weakly_typed(array)
    return jax.random.wrap_key_data(array, impl=record["key"]) if record["key"] else array


def devices_used(record: Mapping[str, Any]) -> int:
    return math.prod(record["sharding"]["sizes"]) if record.get("sharding") else 1


def _encode_sharding(sharding: Any) -> Record | None:
    if not isinstance(sharding, jax.NamedSharding) or sharding.mesh.size == 1:
        return None
    mesh = sharding.mesh
    return {
        "names": [str(name) for name in mesh.axis_names],
        "sizes": list(mesh.axis_sizes),
        "explicit": [kind == AxisType.Explicit for kind in mesh.axis_types],
        "spec": jax.tree.map(str, list(sharding.spec)),
    }


def _decode_sharding(record: Mapping[str, Any] | None) -> Any:
    if record is None or (count := math.prod(record["sizes"])) > jax.local_device_count():
        return None
    devices = np.reshape(jax.local_devices()[:count], record["sizes"])
    kinds = tuple(AxisType.Explicit if flag else AxisType.Auto for flag in record["explicit"])
    spec = [tuple(axes) if isinstance(axes, list) else axes for axes in record["spec"]]
    return jax.NamedSharding(Mesh(devices, tuple(record["names"]), kinds), jax.P(*spec))
