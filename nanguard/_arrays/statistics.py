"""Summarises a leaf shard by shard, so that no array is ever gathered."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from nanguard._arrays import measuring
from nanguard._arrays.measuring import Moments
from nanguard._arrays.predicates import as_array, is_deleted, is_on_device, raw
from nanguard.report import ArraySummary, Shard

_DEVICES_NAMED = 4
_EXCERPT_SIZE = 64


def excerpt(array: Any) -> str:
    """The values as text, with the middle of a long array left out."""
    if is_deleted(array) or not getattr(array, "is_fully_addressable", True):
        return f"<{residency(array)}>"
    values = np.asarray(raw(array))
    if jnp.issubdtype(values.dtype, jnp.floating) and values.dtype.itemsize < 4:
        values = values.astype(np.float32)  # numpy cannot format bfloat16 or float8
    return np.array2string(values, threshold=_EXCERPT_SIZE, edgeitems=3, max_line_width=100)


def device_name(device: Any) -> str:
    return f"{device.platform}:{device.id}"


def summarize_leaf(path: str, leaf: Any) -> ArraySummary:
    """Every process must call this together for an array that spans several."""
    array = as_array(leaf)
    summary = ArraySummary(
        path=path,
        shape=tuple(array.shape),
        rank=len(array.shape),
        dtype=str(array.dtype),
        residency=residency(array),
    )
    has_values = isinstance(array, np.ndarray) or (is_on_device(array) and not array.is_deleted())
    if not (has_values and (array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number))):
        return summary
    with jax.ensure_compile_time_eval(), jax.debug_nans(False), jax.debug_infs(False):
        if isinstance(array, np.ndarray) or len(array.sharding.device_set) == 1:
            return with_moments(summary, measuring.of_block(array))
        with jax.set_mesh(None):  # each shard is measured on its own device
            return _with_shards(summary, array)


def with_moments(summary: ArraySummary, moments: Moments) -> ArraySummary:
    fields: dict[str, Any] = {
        name: getattr(moments, name) for name in ("nan", "posinf", "neginf", "finite")
    }
    if moments.first_bad >= 0:
        fields["first_bad"] = unravel(moments.first_bad, summary.shape)
    if moments.finite:
        mean = measuring.unscale(moments.mean, moments.exponent)
        fields.update(
            min=moments.min,
            max=moments.max,
            mean=min(max(mean, moments.min), moments.max),
            std=measuring.unscale(math.sqrt(moments.variance), moments.exponent),
        )
    return dataclasses.replace(summary, **fields)


def unravel(flat_index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(flat_index, shape))


def residency(array: Any) -> str:
    if isinstance(array, np.ndarray):
        return "host"
    if not is_on_device(array):
        return "abstract"
    if array.is_deleted():
        return "deleted"
    sharding = array.sharding
    names = [device_name(device) for device in sorted(sharding.device_set, key=lambda d: d.id)]
    if len(names) > _DEVICES_NAMED:
        parts = [f"{len(names)} devices {names[0]}..{names[-1]}"]
    else:
        parts = [",".join(names)]
    if len(names) > 1:
        spec = getattr(sharding, "spec", sharding)
        parts.append("replicated" if sharding.is_fully_replicated else f"sharded {spec}")
    if sharding.memory_kind not in (None, "device"):
        parts.append(sharding.memory_kind)
    return " ".join(parts)


def _with_shards(summary: ArraySummary, array: Any) -> ArraySummary:
    by_device = {s.device.id: measuring.of_block(s.data) for s in array.addressable_shards}
    if not array.is_fully_addressable:
        by_device = _share_between_processes(by_device)
    block_shape = array.sharding.shard_shape(array.shape)
    blocks: dict[tuple[int, ...], Moments] = {}  # by corner, so that replicas count once
    bad_shards = []
    for device, index in array.sharding.devices_indices_map(array.shape).items():
        corner = tuple(part.start or 0 for part in index)
        moments = by_device[device.id]
        if moments.first_bad >= 0:
            position = np.add(corner, unravel(moments.first_bad, block_shape)).astype(int)
            flat_index = int(np.ravel_multi_index(tuple(position), array.shape))
            blocks[corner] = moments._replace(first_bad=flat_index)
            slices = ", ".join(":" if s.stop is None else f"{s.start}:{s.stop}" for s in index)
            bad_shards.append(Shard(device=device_name(device), index=f"[{slices}]"))
        blocks.setdefault(corner, moments)
    summary = with_moments(summary, measuring.merge(blocks.values()))
    return dataclasses.replace(summary, bad_shards=tuple(bad_shards))


def _share_between_processes(by_device: dict[int, Moments]) -> dict[int, Moments]:
    rows = np.full((jax.local_device_count(), 1 + len(Moments._fields)), -1.0)
    for row, (device_id, moments) in zip(rows, by_device.items(), strict=False):
        row[:] = device_id, *moments
    words = multihost_utils.process_allgather(rows.view(np.uint32), tiled=True)  # keeps 64 bits
    types: list[Any] = [type(default) for default in Moments()]
    return {
        int(row[0]): Moments(*(cast(value) for cast, value in zip(types, row[1:], strict=True)))
        for row in np.ascontiguousarray(words).view(np.float64)
        if row[0] >= 0
    }


def largest_finite(x: np.ndarray) -> float:
    """The largest magnitude; 0 if no element is finite."""
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))
