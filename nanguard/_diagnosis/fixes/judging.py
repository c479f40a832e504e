"""Decides whether an edited step is right, by comparing its results with the unedited step's.

There are three comparisons: with the step in float64 at the failing point, or with its limit from
beside that point; with the elements of the failing call that were finite; and with the whole step
on nearby arguments where it is healthy.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from nanguard._arrays.predicates import is_inexact, placed_like
from nanguard._arrays.screening import Selection
from nanguard._arrays.statistics import largest_finite
from nanguard._errors import Inputs
from nanguard._execution import bounded, reference, retype
from nanguard._execution.budget import Budget
from nanguard._program.trace import Trace
from nanguard._trouble import Contained

Results = dict[str, np.ndarray]  # each checked leaf, or a sample of it, flat and in 64 bits

_MOST_ELEMENTS = 1 << 16
_TRUE, _SAME = 0.015, 1e-3  # tolerances, as shares of a leaf's largest element
_DISTANCES = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
_SIGNS = ("+", "+", "-", "any")  # of the steps in each direction. A root is defined on one side
# Nearby arguments that may be healthy: the factor, the size of the noise and its sign.
_NEIGHBOURS = (
    (1, 0.03, "+"),
    (1, 0.03, "-"),
    (0.3, 0.03, "+"),
    (0.1, 0.1, "any"),
    (0.01, 0.1, "+"),
    (1e-3, 0.1, "+"),
)


class Limit(NamedTuple):
    value: np.ndarray
    doubt: float


@dataclasses.dataclass
class Verdict:
    """What the comparisons showed of an edit that is finite.

    Attributes:
        changes: A healthy result that it changes, in words.
        contradicts: A result that has a true value or a limit, and is another.
        is_true: Whether every result has one, and agrees.
        is_confirmed: Whether anything could be compared.
        distance: How far its results are from those of the nearest healthy call.
    """

    changes: str | None = None
    contradicts: str | None = None
    is_true: bool = False
    is_confirmed: bool = False
    distance: float = 0.0


@dataclasses.dataclass(eq=False)
class Judge:
    """Holds the failing call. `trace` is the unedited step's, and `inputs` are in its order."""

    fn: Callable[..., Any]
    arguments: Inputs
    inputs: Sequence[Any]
    trace: Trace
    selection: Selection
    budget: Budget
    width: retype.Width

    def results(
        self, trace: Trace, run: bounded.Runner, inputs: Sequence[Any]
    ) -> tuple[Results, list[str]]:
        """Also gives the paths of the leaves that are bad."""
        self.budget.check()
        if (outputs := run(inputs)) is None:
            return {}, ["a loop that does not end"]
        leaves = self.selection.select(trace.visible(outputs))
        bad = (
            []
            if self.selection.passes(leaves)
            else [x[0] for x in leaves if not self.selection.passes([x])]
        )
        return {path: _sample(leaf) for path, leaf in leaves}, bad

    @functools.cached_property
    def _bare(self) -> Callable[[Sequence[Any]], tuple[Results, list[str]]]:
        return functools.partial(self.results, self.trace, bounded.runner(self.trace))

    @functools.cached_property
    def failed(self) -> tuple[Results, list[str]]:
        return self._bare(self.inputs)

    @functools.cached_property
    def _wide_runner(self) -> bounded.Runner:
        wider = reference.traced_wider(self.fn, self.arguments, self.trace, self.width)
        return bounded.runner(wider, self.width)

    def _wide(self, inputs: Sequence[Any]) -> Results | None:
        """None if it is not finite there, or cannot run."""
        self.budget.check()
        with Contained(expected=Exception), reference.allowing(self.width):
            results, bad = self.results(self.trace, self._wide_runner, inputs)
            return None if bad else results
        return None

    @functools.cached_property
    def truth(self) -> Results | None:
        return self._wide(self.inputs)

    def _moved(
        self, factor: float, size: float, sign: str, seed: int, *, masks: bool, wide: bool = False
    ) -> list[Any]:
        """The inputs, with noise on their floats: on those of only 0s and 1s too, if `masks`."""
        generator, moved = np.random.default_rng(seed), []
        for x in self.inputs:
            if is_inexact(x) and (masks or not _is_mask(x)):
                array = np.asarray(retype.FLOAT64.cast(np.asarray(x)))
                noise = generator.uniform(0.2, 1, array.shape)
                noise *= (
                    generator.choice((-1, 1), array.shape) if sign == "any" else int(f"{sign}1")
                )
                largest = largest_finite(array)
                scale = np.where(array == 0, min(largest, 1) or 1, np.abs(array))
                with np.errstate(all="ignore"):
                    x = placed_like(
                        x,
                        (factor * (array + size * scale * noise)).astype(
                            array.dtype if wide else x.dtype
                        ),
                    )
            elif masks and not wide and getattr(x, "dtype", None) == np.bool_:
                x = placed_like(x, np.ones(x.shape, bool))
            moved.append(x)
        return moved

    def _beside(self, distance: float, masks: bool) -> dict[int, Results]:
        with reference.allowing(self.width):
            points = (
                self._moved(1, distance, sign, i, masks=masks, wide=True)
                for i, sign in enumerate(_SIGNS)
            )
            return {i: found for i, found in enumerate(map(self._wide, points)) if found}

    @functools.cached_property
    def limits(self) -> tuple[dict[str, Limit], bool]:
        """The results that tend to one value from every side; and whether no mask had to move."""
        for masks in (False, True)[: 1 + any(map(_is_mask, self.inputs))]:
            rings: list[dict[int, Results]] = []
            for distance in _DISTANCES:
                if len(ring := self._beside(distance, masks)) < 2:
                    break
                rings.append(ring)
            if len(rings) > 2:
                found = {
                    path: _limit([[x[path] for x in ring.values()] for ring in rings])
                    for path in self.failed[0]
                }
                return {path: x for path, x in found.items() if x}, not masks
        return {path: Limit(x, 0) for path, x in (self.truth or {}).items()}, True

    @property
    def has_limit(self) -> bool:
        return self.limits[0].keys() == self.failed[0].keys()

    @functools.cached_property
    def neighbours(self) -> list[tuple[list[Any], Results]]:
        """Up to two healthy calls: one as near as may be, and one further off."""

        def healthy(masks: bool) -> Iterator[tuple[list[Any], Results]]:
            for seed, neighbour in enumerate(_NEIGHBOURS):
                results, bad = self._bare(inputs := self._moved(*neighbour, seed, masks=masks))
                if not bad:
                    yield inputs, results

        for masks in (False, True):
            found = healthy(masks)
            if first := list(itertools.islice(found, 3)):
                return first[::2] if len(first) == 3 else first
        return []

    @functools.cached_property
    def _neighbours_truths(self) -> list[Results | None]:
        return [self._wide(inputs) for inputs, _ in self.neighbours]

    def _noise(self, path: str) -> float:
        """The share of a result that is rounding even when all is well, as a gradient of 0 is."""
        pairs = zip(self.neighbours, self._neighbours_truths, strict=True)
        shares = [
            _gap(found[path], true[path]) / (largest_finite(true[path]) + 1e-30)
            for (_, found), true in pairs
            if true
        ]
        return 4 * min(shares, default=0.0)

    def _is_near(
        self, path: str, found: np.ndarray, wanted: np.ndarray, tolerance: float, doubt: float = 0
    ) -> bool:
        return bool(self._are_near(path, found, wanted, tolerance, doubt).all())

    def _are_near(
        self, path: str, found: np.ndarray, wanted: np.ndarray, tolerance: float, doubt: float = 0
    ) -> np.ndarray:
        slack = max(tolerance, 8 * self._eps[path]) * largest_finite(wanted) + doubt + 1e-6
        with np.errstate(all="ignore"):
            near = (np.abs(found - wanted) <= slack) | (found == wanted)
            if not near[np.isfinite(wanted)].all():
                near |= np.abs(found - wanted) <= self._noise(path) * largest_finite(wanted)
        return near

    @functools.cached_property
    def _eps(self) -> dict[str, float]:
        leaves = self.trace.visible([x.aval for x in self.trace.for_replay.outputs])
        return {path: float(jnp.finfo(x.dtype).eps) for path, x in leaves if is_inexact(x)}

    def verdict(
        self, found: Results, run: Callable[[Sequence[Any]], tuple[Results, list[str]]]
    ) -> Verdict:
        """For an edit whose results on the failing call are `found`, and are finite."""
        verdict = Verdict()
        if truth := self.truth:
            verdict.is_true = all(self._is_near(p, x, truth[p], _TRUE) for p, x in found.items())
        if not verdict.is_true:
            self._hold_against_limits(found, verdict)
        if not verdict.is_true:
            verdict.changes = next(self._changed_elements(found), None)
        for position, (inputs, before) in enumerate(self.neighbours):
            verdict.changes = verdict.changes or next(
                self._changed_beside(run(inputs), before, position), None
            )
        verdict.is_confirmed = verdict.is_true or bool(self.neighbours)
        for _, before in self.neighbours[:1]:
            verdict.distance = sum(
                _gap(x, before[p]) / (largest_finite(before[p]) + 1e-30) for p, x in found.items()
            )
        return verdict

    def _hold_against_limits(self, found: Results, verdict: Verdict) -> None:
        limits, are_binding = self.limits
        missed = [
            p for p, x in limits.items() if not self._is_near(p, found[p], x.value, _TRUE, x.doubt)
        ]
        verdict.is_true = not missed and limits.keys() == found.keys()
        if missed and are_binding:
            name = "the true value" if self.truth else "its limit"
            verdict.contradicts = _difference(
                missed[0], found[missed[0]], limits[missed[0]].value, name
            )

    def _changed_elements(self, found: Results) -> Iterator[str]:
        """One that was finite may still have been wrong, as `x / inf` is."""
        for path, before in self.failed[0].items():
            is_kept = self._are_near(path, found[path], before, _SAME) | ~np.isfinite(before)
            if self.truth:
                is_kept |= self._are_near(path, found[path], self.truth[path], _TRUE)
            if not is_kept.all():
                yield _difference(path, found[path][~is_kept], before[~is_kept], "what it was")

    def _changed_beside(
        self, after: tuple[Results, list[str]], before: Results, position: int
    ) -> Iterator[str]:
        yield from (f"{path} is not finite on healthy arguments nearby" for path in after[1])
        for path, x in after[0].items():
            if not self._is_near(path, x, before[path], _SAME):
                true = self._neighbours_truths[position]
                if true is None or _gap(x, true[path]) > 2 * _gap(before[path], true[path]):
                    change = _difference(path, x, before[path], "what it was")
                    yield f"on healthy arguments nearby, {change}"


def _limit(rings: list[list[np.ndarray]]) -> Limit | None:
    """Each ring has the results at one distance. A limit shows as a spread that keeps shrinking."""
    spreads = [
        max(_gap(x, y) for x in inner for y in (*inner, *outer))
        for outer, inner in itertools.pairwise(rings)
    ]
    last = 0
    while last + 1 < len(spreads) and spreads[last + 1] < spreads[last] / 2:
        last += 1
    value = rings[last + 1][0]
    is_plateau = (
        last + 1 < len(spreads)
        and spreads[last + 1] < 3 * spreads[last]
        and spreads[last] > spreads[0] / 30
    )
    if spreads[last] <= 1e-6 * largest_finite(value) or (
        spreads[last] < spreads[0] / 5 and not is_plateau
    ):
        return Limit(value, 2 * spreads[last])
    return None


def _is_mask(x: Any) -> bool:
    if not is_inexact(x):
        return False
    array = np.asarray(x)
    return bool(((array == 0) | (array == 1)).all() and array.any() and not array.all())


def _sample(leaf: Any) -> np.ndarray:
    flat = np.asarray(leaf).ravel()
    if flat.size > _MOST_ELEMENTS:
        flat = flat[np.random.default_rng(0).integers(flat.size, size=_MOST_ELEMENTS)]
    return np.asarray(retype.FLOAT64.cast(flat))


def _gap(x: np.ndarray, y: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return largest_finite(x - y)


def _difference(path: str, found: np.ndarray, wanted: np.ndarray, name: str) -> str:
    with np.errstate(all="ignore"):
        worst = np.nan_to_num(np.abs(found - wanted)).argmax()
    return f"{path} has {found[worst]:.4g} where {name} is {wanted[worst]:.4g}"
