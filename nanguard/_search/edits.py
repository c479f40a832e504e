"""The changes that real data makes: a row of padding, an empty mask, a duplicate, an outlier."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from nanguard._arrays import naming
from nanguard._search.domain import Leaf, Point, with_leaves

Region = tuple[Any, ...]  # an index
Change = Callable[[Leaf, np.ndarray, Region], Any]  # gives the region's new values

_T = TypeVar("_T")
_NEARLY = 1.0001  # a near duplicate, whose distance rounding may make negative
_ROUNDS = 32  # each takes other rows and elements


def _constant(value: Callable[[Leaf], float]) -> Change:
    return lambda leaf, x, region: value(leaf)


def _scaled(factor: float) -> Change:
    return lambda leaf, x, region: x[region] * factor


def _neighbour(factor: float) -> Change:
    def change(leaf: Leaf, x: np.ndarray, region: Region) -> Any:
        axes = [axis for axis, index in enumerate(region) if index != slice(None)]
        return factor * (np.roll(x, 1, axes[-1])[region] if axes else x.flat[0])

    return change


def _all_but_one(leaf: Leaf, x: np.ndarray, region: Region) -> Any:
    """A batch of one, or a distribution that is certain."""
    rows = np.atleast_1d(np.zeros_like(x[region]))
    rows[..., 0] = min(leaf.scale, leaf.high)
    return rows.reshape(np.shape(x[region]))


def _identity(leaf: Leaf, x: np.ndarray, region: Region) -> Any:
    return np.eye(*x[region].shape[-2:]) if np.ndim(x[region]) > 1 else 1


_CHANGES = (
    _constant(lambda leaf: 0),
    _neighbour(1),
    _constant(lambda leaf: 1),
    _constant(lambda leaf: leaf.high),
    _constant(lambda leaf: leaf.low),
    _all_but_one,
    _scaled(10),
    _scaled(100),
    _scaled(-1),
    _constant(lambda leaf: -1),
    _scaled(0.1),
    _scaled(1e-4),
    _neighbour(-1),
    _neighbour(_NEARLY),
    _identity,
)


class _Edit(NamedTuple):
    leaf: Leaf
    region: Region
    change: Change


def points(leaves: Sequence[Leaf], random: np.random.Generator) -> Iterator[Point]:
    """Each edit by itself, the plainest first, and between those several at once. None repeats."""
    by_argument = itertools.groupby(leaves, lambda leaf: naming.prefixes(leaf.path)[0])
    groups = [list(group) for _, group in by_argument]
    alone = in_turn(in_turn(_edits_of(x, leaves, random) for x in group) for group in groups)
    seen, repeats = {hash(())}, 0
    for edits in in_turn([([x] for x in alone), _together(groups, random)]):
        point = _applied(edits) or {}
        if (key := hash(tuple((x.path, y.tobytes()) for x, y in point.items()))) not in seen:
            seen.add(key)
            yield point
        elif (repeats := repeats + 1) > 1000 + 2 * len(seen):  # the domain is small, and used up
            return


def _edits_of(leaf: Leaf, leaves: Sequence[Leaf], random: np.random.Generator) -> Iterator[_Edit]:
    twins = [x for x in leaves if x is not leaf and x.stored.shape == leaf.stored.shape][:3]
    copies = [_copy_of(twin, factor) for twin in twins for factor in (1, -1, _NEARLY)]
    orders = [random.permutation(length) for length in leaf.stored.shape]
    for turn in range(min(leaf.stored.size, _ROUNDS)):
        index = [int(order[turn % len(order)]) for order in orders]
        element = np.unravel_index(turn * 7919 % leaf.stored.size, leaf.stored.shape)
        regions = _regions(index)[turn > 0 :] + [tuple(map(int, element))] * (len(index) > 1)
        for change, region in itertools.product((*_CHANGES, *copies), regions):
            yield _Edit(leaf, region, change)


def _regions(index: Sequence[int]) -> list[Region]:
    """All of it, then the row, column and so on that go through an element."""
    everything = (slice(None),) * len(index)
    slices = [(*everything[:axis], i, *everything[axis + 1 :]) for axis, i in enumerate(index)]
    return [everything, *slices] + [(*index[:-1], slice(None))] * (len(index) > 2)


def _copy_of(twin: Leaf, factor: float) -> Change:
    return lambda leaf, x, region: factor * twin.example[region].real


def _together(groups: list[list[Leaf]], random: np.random.Generator) -> Iterator[list[_Edit]]:
    """Edits in one place of several leaves, as of a prediction and its target."""
    leaves = [leaf for group in groups for leaf in group]

    def pick(choices: Sequence[_T]) -> _T:
        return choices[int(random.integers(len(choices)))]

    def noise(leaf: Leaf, x: np.ndarray, region: Region) -> Any:
        size = leaf.scale * 10 ** random.uniform(-1, 2)
        return x[region] + size * random.normal(size=np.shape(x[region]))

    for some, change in itertools.product([leaves, *groups], _CHANGES):
        yield [_Edit(leaf, (slice(None),) * leaf.stored.ndim, change) for leaf in some]
    while True:
        place, edits = random.random(), []
        is_whole, shared = random.random() < 0.3, pick(_CHANGES) if random.random() < 0.3 else None
        for _ in range(random.integers(2, 5)):
            leaf = pick(pick(groups))
            place = place if random.random() < 0.7 else random.random()
            regions = _regions(index := [int(place * length) for length in leaf.stored.shape])
            region = regions[0] if is_whole else pick([*regions, *regions[1:2], tuple(index)])
            edits.append(_Edit(leaf, region, shared or pick((*_CHANGES, noise, noise))))
        yield edits


def _applied(edits: Iterable[_Edit]) -> Point | None:
    arrays: dict[Leaf, np.ndarray] = {}
    for leaf, region, change in edits:
        x = arrays[leaf] = arrays.get(leaf, leaf.example).copy()
        x[region] = change(leaf, x, region)
    return with_leaves({}, arrays)


def in_turn(iterables: Iterable[Iterable[_T]]) -> Iterator[_T]:
    """One from each, and round again."""
    going = [iter(x) for x in iterables]
    while going:
        for iterator in list(going):
            try:
                yield next(iterator)
            except StopIteration:
                going.remove(iterator)
