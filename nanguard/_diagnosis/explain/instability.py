"""For an overflow in a loop or after one: measures how the loop's carry grew, and with what."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from nanguard._arrays.predicates import is_inexact
from nanguard._diagnosis.explain import describe
from nanguard._diagnosis.explain.evidence import Evidence
from nanguard._diagnosis.explain.facts import Fact, fact
from nanguard._diagnosis.explain.lineage import Element
from nanguard._diagnosis.origin import tags
from nanguard._diagnosis.origin.passes import Pass
from nanguard._diagnosis.origin.search import Search
from nanguard._execution.executor import Finished, Path
from nanguard._program.interpreter import ENDLESS, Tagged
from nanguard._program.ir import Atom, Loop, Op
from nanguard._render import text
from nanguard._trouble import Contained

_MOST_SAMPLES = 128
_FEW_SAMPLES = 16
_LEAST_RISE = 100.0  # times, over at least `_LEAST_ITERATIONS`
_LEAST_ITERATIONS = 3
_HIGHEST_POWER = 8  # if not even this power of the carry overflows, something else is at fault
_MOST_ARGUMENTS = 4


class Instability(NamedTuple):
    """`onset` is an iteration, and `rate` the factor by which the carry grew in each at the end."""

    onset: int
    rate: float
    facts: tuple[Fact, ...]


class _Sizes(NamedTuple):
    """The largest magnitude of one leaf of the carry, after so many iterations."""

    counts: np.ndarray
    sizes: np.ndarray

    def finite_part(self) -> "_Sizes":
        end = int(np.logical_and.accumulate(np.isfinite(self.sizes)).sum())
        return _Sizes(self.counts[:end], self.sizes[:end])

    def climb(self) -> "_Sizes":
        """From its knee on: where it is furthest below a gentle slope, whatever it does before."""
        counts, sizes = (x[self.sizes > 0] for x in self)
        if len(counts) < 2:
            return _Sizes(counts, sizes)
        logs = np.log(sizes)
        halfway = np.flatnonzero(logs[:-1] <= (logs[-1] + logs.min()) / 2)
        start = halfway[-1] if halfway.size else 0
        slope = min((logs[-1] - logs[start]) / (counts[-1] - counts[start]) / 4, 0.1)
        knee = int(np.argmin(logs - slope * counts))
        return _Sizes(counts[knee:], sizes[knee:])

    def last_third(self) -> "_Sizes":
        start = 2 * (len(self.counts) - 1) // 3
        return _Sizes(self.counts[start:], self.sizes[start:])

    def slope(self) -> float:
        return float(np.diff(np.log(self.sizes[[0, -1]]))[0] / (self.counts[-1] - self.counts[0]))

    def rate(self) -> float | None:
        """At the end of a climb. None if that is one jump, or slows down, as a power does."""
        if len(self.counts) <= _LEAST_ITERATIONS or self.sizes[-1] < _LEAST_RISE * self.sizes[0]:
            return None
        leaps, late = np.diff(np.log(self.sizes)), self.last_third().slope()
        is_geometric = late > 0.7 * self.slope() and leaps.max() <= 0.8 * leaps.sum()
        return math.exp(late) if is_geometric else None


def find(evidence: Evidence, loops: Sequence[tuple[Element, Loop]]) -> Instability | None:
    """`loops` are those that the large values came through, oldest first, with their values."""
    path = evidence.birth.path
    if evidence.is_traced:
        return None
    for element, loop in loops:
        place = (*element.context, loop)
        focus = path[: len(place) + 1] if path[: len(place)] == place else (*place, ENDLESS)
        if not loop.site.on_cotangents and evidence.trace.layers.scanned_by(loop) is None:
            with Contained():
                if found := _of_loop(evidence, loop, focus, element.atom):
                    return found
    return None


def _of_loop(evidence: Evidence, loop: Loop, focus: Path, given: Atom) -> Instability | None:
    leaves = [x.finite_part() for x in _measure(evidence.search, focus)]
    ends = {i: x.sizes[-1] for i, x in enumerate(leaves) if x.sizes.size}
    carry = zip(loop.body.inputs[loop.body_consts :], loop.outputs[: loop.carried], strict=False)
    floats = [pair for pair in carry if is_inexact(pair[0].aval)]
    own = [i for i, pair in enumerate(floats) if given in pair]  # none for a stacked result
    if (leaf := max(own or ends, key=lambda i: ends.get(i, 0), default=None)) not in ends:
        return None
    if ends[leaf] < float(jnp.finfo(evidence.dtype).max) ** (1 / _HIGHEST_POWER):
        return None
    climb = _closely(evidence.search, focus, leaf, leaves[leaf])
    if (rate := climb.rate()) is None:
        return None
    counts = [int(x) for x in (climb.counts[0], climb.last_third().counts[0], climb.counts[-1])]
    onset, _, end = (loop.position(min(count, (loop.length or ENDLESS) - 1)) for count in counts)
    before, after = map(float, climb.sizes[[0, -1]])
    sentence = f"""The loop at {describe.place(loop)} is unstable. A value that it carries grew from
        {text.number(before)} at iteration {onset} to {text.number(after)} at iteration {end}: over
        the last {counts[2] - counts[1]}, by an average factor of {_factor(rate)} in each."""
    said = fact("unstable", sentence, loop, counts=counts, sizes=(before, after), rate=rate)
    return Instability(onset, rate, (said, *_with_arguments_halved(evidence, focus, leaf, rate)))


def _closely(search: Search, focus: Path, leaf: int, found: _Sizes) -> _Sizes:
    """The climb. One that is short for its loop is measured again, with samples closer together."""
    for _ in range(3):
        climb = found.climb()
        if not 0 < len(climb.counts) < _FEW_SAMPLES or np.diff(climb.counts).max(initial=1) == 1:
            break
        found = _measure(search, focus, first=int(climb.counts[0]))[leaf].finite_part()
    return climb


def _with_arguments_halved(
    evidence: Evidence, focus: Path, leaf: int, rate: float
) -> Iterator[Fact]:
    """For the scalars that scale the growth, as a time step does."""
    search, outermost = evidence.search, focus[0]
    assert isinstance(outermost, Op)
    read = search.program.slice((), outermost.inputs).used
    scalars = [
        i
        for i, var in enumerate(search.program.inputs)
        if var in read and is_inexact(var.aval) and var.aval.size == 1
    ]
    for i in scalars[-_MOST_ARGUMENTS:]:  # settings mostly come after the state
        inputs = [x * 0.5 if j == i else x for j, x in enumerate(search.inputs)]
        halved, path = dataclasses.replace(search, inputs=inputs), evidence.trace.input_paths[i]
        with Contained():
            for found in _measure(halved, focus)[leaf : leaf + 1]:
                new, largest = (
                    _closely(halved, focus, leaf, found.finite_part()).rate(),
                    found.sizes.max(),
                )
                scales = f"{path} scales that growth: halved,"
                if new is None and largest < math.inf:
                    sentence = f"{scales} the value stays within {text.number(float(largest))}."
                    yield fact("halved", sentence, path=path, largest=float(largest))
                elif new is not None and abs(math.log(new) / math.log(rate) - 1) > 0.1:
                    yield fact(
                        "halved",
                        f"{scales} it makes the factor {_factor(new)}.",
                        path=path,
                        rate=new,
                    )


def _factor(rate: float) -> str:
    """Two digits of what it adds."""
    return f"{rate:.2g}" if rate > 10 else f"{1 + float(f'{rate - 1:.2g}'):g}"


def _measure(search: Search, focus: Path, first: int = 0) -> list[_Sizes]:
    """For each float leaf of the carry, from iteration `first` to the one that ends the focus."""
    walk = _Measuring(search, focus, first)
    walk.winner()
    counts, sizes = np.array(list(walk.sizes)), np.array(list(walk.sizes.values()))
    return [_Sizes(counts, leaf) for leaf in sizes.T]


class _Measuring(Pass):
    """Stops one loop now and then to look at its carry. It uses what the search has compiled."""

    def __init__(self, search: Search, focus: Path, first: int) -> None:
        super().__init__(search, focus)
        self.first = first
        self.sizes: dict[int, list[float]] = {}

    def is_decided(self, next_op: Op) -> bool:
        return False

    def loop(self, op: Loop, inputs: list[Tagged]) -> list[Tagged]:
        if (*self.path, op) != self.focus[:-1]:
            return super().loop(op, inputs)
        end = min(self.arm_or_iteration_in_focus(op), op.length or ENDLESS)
        progress, stride = self.run_until(op, inputs, self.start(op, inputs), self.first), 1
        while (done := int(progress.done)) not in self.sizes:
            self.sizes[done] = [_largest(x.value) for x in progress.carry if is_inexact(x.value)]
            if len(self.sizes) > _MOST_SAMPLES:
                self.sizes, stride = dict(list(self.sizes.items())[::2]), 2 * stride
            progress = self.run_until(op, inputs, progress, min(done + stride, end))
        raise Finished


def _largest(value: Any) -> float:
    return float(tags.library_for(value).abs(value).max(initial=0))
