"""Follows the gradient of the distance to a hazard, and lands exactly on it."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from nanguard._search.domain import Leaf, Point, differs, with_leaves
from nanguard._search.edits import in_turn
from nanguard._search.trials import Trials

Direction = dict[Leaf, np.ndarray]

_LEAST_PROGRESS = 0.995  # a step must shrink the distance to this share
_MOST_STEPS = 60


def descend(trials: Trials) -> None:
    """All hazards take turns, so that one that cannot be reached does not use up the calls."""
    for _ in in_turn(_towards(trials, hazard) for hazard in trials.open_hazards()):
        pass


def _towards(trials: Trials, hazard: int) -> Iterator[None]:
    """From the example; then from the nearest edit, which may have opened another branch."""
    site = trials.probe.sites.hazards[hazard].site
    starts: list[tuple[float, Point]] = [(trials.example.distances[hazard], {})]
    for distance, point in starts + [x for x in [trials.nearest[hazard]] if x[1]]:
        stride = 1.0  # the multiple of Newton's step that did best
        for _ in range(_MOST_STEPS):
            if trials.has_failed_at(site):
                return
            if not (np.isfinite(distance) and (slopes := _slopes(trials, point, hazard))):
                break
            newton, single = _newton(slopes), _newton(_steepest(slopes))
            # A linear distance ends after 1 such step, a square after 2 and a root after 1/2.
            usual = list(dict.fromkeys([stride, stride * 4, stride / 4, 1, 2, 0.5]))
            for factors, others in (
                (usual, (_moved(point, single, factor) for factor in (1, 2))),
                ([stride / 16, stride / 64], _rounded(point)),
            ):
                steps = [_moved(point, newton, factor) for factor in factors]
                found = _best(trials, hazard, [*steps, *others])
                if found[0] < distance * _LEAST_PROGRESS:
                    break
            else:
                break
            distance, point, place = found
            stride = factors[place] if place < len(factors) else stride
            yield


def _slopes(trials: Trials, point: Point, hazard: int) -> Direction:
    """Those of the log of the distance, without the elements that a bound holds back."""
    inputs, free = trials.inputs_at(point), [x for x in trials.leaves if not x.is_whole]
    if not free:
        return {}
    trials.calls += min(trials.calls_left(), 1)
    found = trials.probe.slope(
        {x.position: inputs[x.position] for x in free}, inputs, np.int32(hazard)
    )
    slopes = {}
    for leaf in free:
        x = point.get(leaf, leaf.example)
        slope = np.nan_to_num(
            np.asarray(found[leaf.position]).astype(np.promote_types(x.dtype, float)).conj(),
            posinf=0,
            neginf=0,
        )
        if np.isrealobj(x):
            slope = np.where(np.where(slope > 0, x <= leaf.low, x >= leaf.high), 0, slope)
        if np.any(slope):
            slopes[leaf] = np.asarray(slope / trials.probe.sites.hazards[hazard].loss_scale)
    return slopes


def _steepest(slopes: Direction) -> Direction:
    leaf = max(slopes, key=lambda x: np.abs(slopes[x]).max() * x.scale)
    only, position = np.zeros_like(slopes[leaf]), np.abs(slopes[leaf]).argmax()
    only.flat[position] = slopes[leaf].flat[position]
    return {leaf: only}


def _newton(slopes: Direction) -> Direction:
    """The least step, in units of each leaf's scale, that would cover a linear distance."""
    squares = sum(np.sum(np.abs(x * leaf.scale) ** 2) for leaf, x in slopes.items())
    return {leaf: -x * leaf.scale**2 / squares for leaf, x in slopes.items()}


def _moved(point: Point, direction: Direction, factor: float) -> Point | None:
    return with_leaves(
        point, {x: point.get(x, x.example) + factor * y for x, y in direction.items()}
    )


def _rounded(point: Point) -> Iterator[Point | None]:
    """Rounding makes equal what is nearly so, and lands on a pole that steps only circle."""

    def to_digits(leaf: Leaf, x: np.ndarray, digits: int) -> Any:
        decimals = digits - int(np.floor(np.log10(leaf.scale)))
        return np.where(differs(leaf, x), np.round(x, decimals), x)

    for digits in range(5) if point else ():
        yield with_leaves(point, {x: to_digits(x, y, digits) for x, y in point.items()})


def _best(trials: Trials, hazard: int, points: Iterable[Point | None]) -> tuple[float, Point, int]:
    """The healthy point that is nearest: its distance, itself and its place among them."""
    valid = {i: x for i, x in enumerate(points) if x}
    readings = zip(valid.items(), trials.run(valid.values()), strict=False)
    healthy = [
        (x.distances[hazard], point, i)
        for (i, point), x in readings
        if x.fails is not None and not x.fails
    ]
    return min(healthy, key=lambda x: x[0], default=(np.inf, {}, 0))
