"""Moves failing arguments back towards the example, as long as they fail in the same way."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nanguard._search.domain import Leaf, Point, differs, with_leaves

_MOST_CALLS = 400
_MOST_PARTS = 16  # of one axis. What is spread wider is not worth taking apart
_HALVINGS = 6


class Shrinker:
    """Runs its passes in order. Each only keeps what `still_fails`."""

    def __init__(self, point: Point, still_fails: Callable[[Point], bool]) -> None:
        self.point, self._still_fails, self._calls = point, still_fails, 0

    def run(self) -> Point:
        self._restore_leaves()
        for shrink in (self._restore_parts, self._zero, self._draw_in, self._round):
            for leaf in list(self.point):
                if leaf in self.point:
                    shrink(leaf)
        return self.point

    def _keeps(self, changes: Point) -> bool:
        self._calls += 1
        if self._calls > _MOST_CALLS or not (point := with_leaves(self.point, changes)):
            return False
        # Bringing a row back into the domain may change more of it than before.
        if _count(point) > _count(self.point) or not self._still_fails(point):
            return False
        self.point = point
        return True

    def _restore_leaves(self) -> None:
        leaves = list(self.point)
        for part in _parts(np.arange(len(leaves))):
            if restored := {leaves[i]: leaves[i].example for i in part if leaves[i] in self.point}:
                self._keeps(restored)

    def _restore_parts(self, leaf: Leaf) -> None:
        """Whole rows first, and then the columns of those that are left."""
        for axis in range(leaf.stored.ndim):
            others = tuple(x for x in range(leaf.stored.ndim) if x != axis)
            is_left = np.asarray(self._changed(leaf).any(others))
            for part in _parts(np.flatnonzero(is_left)):
                if is_left.sum() > _MOST_PARTS * len(part):
                    break
                if 0 < is_left[part].sum() < is_left.sum():
                    x = self._values(leaf).copy()
                    x.swapaxes(0, axis)[part] = leaf.example.swapaxes(0, axis)[part]
                    is_left[part] &= not self._keeps({leaf: x})

    def _zero(self, leaf: Leaf) -> None:
        """0 is the likeliest value in real data."""
        if self._values(leaf)[self._changed(leaf)].any():
            self._keeps({leaf: np.where(self._changed(leaf), 0, self._values(leaf))})

    def _draw_in(self, leaf: Leaf) -> None:
        """A constant stays a constant, and 0 stays 0."""
        far, changed = self._values(leaf), self._changed(leaf)
        if not far[changed].any():
            return
        near = leaf.example
        if (far[changed] == far[changed][0]).all():
            near = np.where(changed, near[changed].mean(), near)
        healthy, failing = 0.0, 1.0
        for _ in range(_HALVINGS):
            share = (healthy + failing) / 2
            if self._keeps({leaf: np.where(changed, near + share * (far - near), far)}):
                failing = share
            else:
                healthy = share

    def _round(self, leaf: Leaf) -> None:
        """Outwards too, since a value that is drawn in lies just past the edge."""
        x, changed = self._values(leaf), self._changed(leaf)
        if np.iscomplexobj(x) or len(np.unique(x[changed])) > 4:
            return
        x = x.astype(float)
        for digits in range(4):
            unit = 10 ** (np.floor(np.log10(np.abs(x) + (x == 0))) - digits)
            outwards: Any = np.where(x > leaf.example, np.ceil(x / unit), np.floor(x / unit))
            for whole in (np.rint(x / unit), outwards):
                if self._keeps({leaf: np.where(changed, whole * unit, x)}):
                    return

    def _values(self, leaf: Leaf) -> np.ndarray:
        return self.point.get(leaf, leaf.example)

    def _changed(self, leaf: Leaf) -> np.ndarray:
        return differs(leaf, self._values(leaf))


def _parts(items: np.ndarray) -> Iterator[np.ndarray]:
    """Halves, then quarters, and so on down to single items."""
    count = 1
    while count < len(items):
        yield from np.array_split(items, count := min(2 * count, len(items)))


def _count(point: Point) -> int:
    return sum(int(differs(leaf, x).sum()) for leaf, x in point.items())
