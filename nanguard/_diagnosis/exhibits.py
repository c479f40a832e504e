"""What the HTML page shows beyond a report's fields, taken while the evidence is at hand."""

import linecache
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from nanguard.report import Origin

_CONTEXT_LINES = 5
_ROWS, _COLUMNS = 32, 64
_CELLS = np.array(list("?.in"))  # on another process, finite, Inf, NaN


def collect(origin: Origin, result: Any) -> dict[str, Any]:
    found: dict[str, Any] = {"map": _bad_element_map(result)}
    if origin.file and origin.line:
        first = max(origin.line - _CONTEXT_LINES, 1)
        lines = linecache.getlines(origin.file)[first - 1 : origin.line + _CONTEXT_LINES]
        found["source"] = [[number, line.rstrip()] for number, line in enumerate(lines, first)]
    return found


def _bad_element_map(array: Any) -> list[str]:
    """The first axis runs down and the last across; a cell shows the worst that it covers."""
    shape = _as_matrix(array.shape, 1)
    cells = np.zeros((min(shape[0], _ROWS), min(shape[1], _COLUMNS)), np.uint8)
    for corner, block in _blocks(array):
        worst = np.isnan(block).astype(np.uint8) * 2 + np.isinf(block) + 1
        worst = worst.max(axis=tuple(range(1, worst.ndim - 1))).reshape(_as_matrix(worst.shape, 1))
        places = []
        for axis, start in enumerate(_as_matrix(corner, 0)):
            cell = (start + np.arange(worst.shape[axis])) * cells.shape[axis] // shape[axis]
            place, edges = np.unique(cell, return_index=True)
            worst = np.maximum.reduceat(worst, edges, axis=axis)
            places.append(place)
        np.maximum.at(cells, np.ix_(*places), np.minimum(worst, 3))
    return ["".join(row) for row in _CELLS[cells]]


def _as_matrix(sizes: tuple[int, ...], filler: int) -> tuple[int, int]:
    return sizes[0] if len(sizes) > 1 else filler, sizes[-1] if sizes else filler


def _blocks(array: Any) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    if not isinstance(array, jax.Array):
        yield (0,) * np.ndim(array), np.asarray(array)
        return
    for shard in {repr(shard.index): shard for shard in array.addressable_shards}.values():
        yield tuple(part.start or 0 for part in shard.index), np.asarray(shard.data)
