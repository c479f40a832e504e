"""How arguments differ from the example: as a size to rank them by, and in words."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nanguard._search.domain import Leaf, Point, differs

_LEAVES_NAMED = 3
_VALUES_SHOWN = 16


def size(point: Point) -> float:
    """A row of zeros is a smaller change than one outlier, and either than two changed leaves."""

    def of(leaf: Leaf, x: np.ndarray) -> float:
        changed = differs(leaf, x)
        return float(2 + changed.mean() + np.abs(x - leaf.example)[changed].max() / leaf.scale)

    return sum(of(leaf, x) for leaf, x in point.items())


def in_words(point: Point, leaves: Sequence[Leaf]) -> str:
    if not point:
        return "nothing: the example fails as it is"
    others = {leaf: point.get(leaf, leaf.example) for leaf in leaves}
    parts = [_of_leaf(leaf, x, others) for leaf, x in list(point.items())[:_LEAVES_NAMED]]
    more = len(point) - _LEAVES_NAMED
    return "; ".join(
        parts + [f"{more} more {'leaf differs' if more == 1 else 'leaves differ'}"] * (more > 0)
    )


def _of_leaf(leaf: Leaf, x: np.ndarray, others: Point) -> str:
    changed, example = differs(leaf, x), leaf.example
    new, old = x[changed], example[changed]
    for index in _boxes(changed):
        name, values = leaf.path + _index(index), x[tuple(index)]
        if values.size > 1 and (values == values.flat[0]).all():
            return f"{name} is all {_number(leaf, values.flat[0])}"
        if values.size > 1 and (twin := _twin(leaf, index, others)):
            return f"{name} equals {twin}"
    *_, tight = _boxes(changed)
    name, values = leaf.path + _index(tight), x[tuple(tight)]
    zeros = np.argwhere(changed & (x == 0))
    if leaf.row_norm == 1 and len(zeros) == changed.any(-1).sum() == 1:
        return f"{leaf.path}{_index(zeros[0].tolist())} is 0, and its row still sums to 1"
    if len(new) <= 2:
        places = (leaf.path + _index(i.tolist()) for i in np.argwhere(changed))
        return " and ".join(
            f"{place} is {_number(leaf, a)}" + f" (was {_number(leaf, b, 4)})" * (len(new) == 1)
            for place, a, b in zip(places, new, old, strict=True)
        )
    if np.allclose(values, (ratio := new[0] / old[0]) * example[tuple(tight)], 0.01, 0):
        return f"{name} is {ratio:.3g} times the example's"
    if values.size <= _VALUES_SHOWN:
        texts = np.vectorize(lambda y: _number(leaf, y))(values)
        return f"{name} is " + str(texts.tolist()).replace("'", "")
    where = f"{len(new):,} of the {values.size:,} elements of {name}"
    if (new == new[0]).all():
        return f"{where} are {_number(leaf, new[0])}"
    return f"{where} differ, by up to {np.abs(new - old).max():.3g}"


def _boxes(changed: np.ndarray) -> Iterator[list[Any]]:
    """Indices that cover the change: the whole leaf, then ever narrower from the first axis on."""
    if not changed.ndim:
        yield []
        return
    spans: list[Any] = []
    for found, length in zip(np.nonzero(changed), changed.shape, strict=True):
        start, stop = int(found.min()), int(found.max()) + 1
        is_whole = stop - start == length
        spans.append(
            slice(None) if is_whole else start if stop - start == 1 else slice(start, stop)
        )
    for count in range(len(spans) + 1):
        yield spans[:count]


def _twin(leaf: Leaf, index: list[Any], others: Point) -> str | None:
    """Another leaf, or another row, that holds the same values."""
    x, values = others[leaf], others[leaf][tuple(index)]
    for other, y in others.items():
        if other is not leaf and y.shape == x.shape and np.array_equal(y[tuple(index)], values):
            return other.path + _index(index)
    for axis in (axis for axis, i in enumerate(index) if isinstance(i, int)):
        for i in range(x.shape[axis]):
            beside = [*index[:axis], i, *index[axis + 1 :]]
            if i != index[axis] and np.array_equal(x[tuple(beside)], values):
                return leaf.path + _index(beside)
    return None


def _index(index: Sequence[Any]) -> str:
    parts = [
        str(i) if isinstance(i, int) else ":" if i.stop is None else f"{i.start}:{i.stop}"
        for i in index
    ]
    while parts[-1:] == [":"]:
        parts.pop()
    return f"[{', '.join(parts)}]" if parts else ""


def _number(leaf: Leaf, x: Any, most_digits: int = 17) -> str:
    """With the fewest digits that give the value back in its dtype."""
    if leaf.stored.dtype == np.bool_:
        return str(bool(x))
    if leaf.is_whole and np.isrealobj(x):
        return str(int(x))
    if np.iscomplexobj(x):
        return f"{x:.4g}" if x else "0"
    stored = np.asarray(x).astype(leaf.stored.dtype)
    short = [float(f"{x:.{digits + 1}g}") for digits in range(most_digits)]
    exact = (y for y in short if np.asarray(y).astype(stored.dtype) == stored)
    return repr(next(exact, short[-1])).removesuffix(".0")
