"""How wrong a step's results are, which lines make them so, and what widening those would give."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from nanguard._arrays.predicates import is_inexact, is_key
from nanguard._audit import shadows
from nanguard._audit.distances import distance, shares_of, size
from nanguard._audit.meter import Meter
from nanguard._audit.mixed import Arithmetic, MixedRun, Mode, unrounded_constants
from nanguard._audit.places import OnOutput, Place, Places, SourceLine, source_line_of
from nanguard._diagnosis.origin import op_by_op
from nanguard._errors import CannotReplay, Inputs
from nanguard._execution import reference, retype
from nanguard._program.ir import Atom, Program
from nanguard._trouble import Contained

Errors = dict[int, float]  # relative, by the result's position

_SMALL = {32: 1e-2, 64: 1e-3}  # errors that need no action, by the reference's bits
_MOST_WORK = 40_000  # for all experiments together, in the meter's units
_MOST_LINES = 8
_WORTH_A_LINE = 0.01  # of the squared error, since a tenth of the error may stay
_MOST_CHECKED, _EXPLAINED = 5, 0.8  # source lines of a large step; or enough of them for that share
_WORTH_SPLITTING = 0.1  # a source line's share, for its layers and passes to be tried apart
_NOISE = 100  # a result that is so many times its reference, and so small beside the others


@dataclasses.dataclass
class Accuracy:
    """What is known so far. `reason` says why there is no more.

    Attributes:
        is_partial: Whether the reference has kept narrow constants or random draws.
    """

    reference: str | None = None
    reason: str | None = None
    errors: Mapping[str, float] = dataclasses.field(default_factory=dict)
    worst: str | None = None
    is_small: bool = True
    is_partial: bool = False
    shares: Mapping[Place, float] = dataclasses.field(default_factory=dict)
    widen: Sequence[SourceLine] = ()
    errors_if_widened: Mapping[str, float] = dataclasses.field(default_factory=dict)


def measure(
    meter: Meter,
    call: tuple[Callable[..., Any], Inputs],
    inputs: Sequence[Any],
    results: dict[int, Any],
) -> Accuracy:
    """`results` are those of the meter's run, by position. They are used up."""
    found = Accuracy()
    with Contained(expected=Exception) as attempt:
        width = _width_for(meter.places.trace.for_replay)
        with reference.allowing(width):
            _Study(meter, inputs, width, found).run(call, results)
    found.reason = attempt.reason
    return found


def _width_for(program: Program) -> retype.Width:
    made = [x.aval for op in program.walk() if not op.record.only_moves_data for x in op.outputs]
    for width in (retype.FLOAT32, retype.FLOAT64):
        if any(map(width.changes, made)):
            return width
    if any(map(is_inexact, made)):
        raise CannotReplay("JAX has no floats wider than float64")
    return retype.FLOAT64


class _Study:
    def __init__(
        self, meter: Meter, inputs: Sequence[Any], width: retype.Width, found: Accuracy
    ) -> None:
        self.meter, self.places, self.inputs, self.found = meter, meter.places, inputs, found
        self.trace, self.arithmetic = meter.places.trace, Arithmetic(width)
        self.true: dict[int, Any] = {}
        self.sizes: dict[int, float] = {}
        self.counted: list[int] = []
        self.lines: dict[SourceLine, list[Place]] = collections.defaultdict(list)
        for place in meter.readings:
            self.lines[place.source_line].append(place)

    def run(self, call: tuple[Callable[..., Any], Inputs], results: dict[int, Any]) -> None:
        width, found = self.arithmetic.width, self.found
        wider = reference.traced_wider(*call, self.trace, width)
        widths = (
            op.params["bit_width"] for op in wider.for_replay.walk() if op.name == "random_bits"
        )
        found.is_partial = width.bits == 32 and (
            wider is self.trace or min(widths, default=32) < 32
        )
        errors = self._compare(Places(wider), results)
        found.reference, found.errors = f"float{width.bits}", self._by_path(errors)
        if not self.counted:
            return
        worst = max(self.counted, key=errors.__getitem__)
        found.worst = self.trace.output_paths[worst]
        found.is_small = errors[worst] < _SMALL[width.bits]
        can_estimate = shadows.can_run(self.places)
        is_cheap = can_estimate and self.meter.work * len(self.lines) <= _MOST_WORK
        if not errors[worst] or (found.is_small and not is_cheap):
            return
        self.arithmetic.constants = unrounded_constants(self.trace.for_replay, wider.for_replay)
        by_experiment = is_cheap or not can_estimate
        found.shares = self._tried_shares() if by_experiment else self._estimated_shares(errors)
        if not found.is_small:
            self._choose_lines(self._overall(errors), by_experiment)

    def _compare(self, wider: Places, results: dict[int, Any]) -> Errors:
        """Keeps the reference's results in place of the step's, and in no more memory."""
        errors, wild_gaps = Errors(), dict[int, float]()

        def compare(position: int, true: Any) -> None:
            if position not in results or is_key(true):
                return
            result, self.sizes[position] = results.pop(position), size(true)
            errors[position] = _ratio(gap := distance(result, true), self.sizes[position])
            if errors[position] > _NOISE:
                wild_gaps[position] = gap
            if is_inexact(true) and not op_by_op.is_finite(true) and not self.sizes[position]:
                errors[position] = math.nan
            self.true[position] = true.astype(np.float32) if true.dtype == np.float64 else true

        arithmetic = Arithmetic(self.arithmetic.width, is_all_wide=True)
        MixedRun(self.meter.session, wider, arithmetic).stream(self.inputs, compare)
        # A gradient that is 0 in real arithmetic, as a key bias's is, is all rounding in any dtype.
        floor = max(self.sizes.values(), default=0) / _NOISE
        self.counted = [
            i
            for i, error in sorted(errors.items())
            if not math.isnan(error) and wild_gaps.get(i, math.inf) >= floor
        ]
        return errors

    def _by_path(self, errors: Errors) -> dict[str, float]:
        return {str(self.trace.output_paths[i]): error for i, error in sorted(errors.items())}

    def _overall(self, errors: Errors) -> float:
        return math.hypot(*(errors[i] for i in self.counted))

    def _run(self, mode_of: Callable[[Place], Mode] | None, on_output: OnOutput) -> None:
        run = MixedRun(self.meter.session, self.places, self.arithmetic, mode_of)
        run.stream(self.inputs, lambda i, x: i in self.true and on_output(i, x))

    def _tried_shares(self) -> dict[Place, float]:
        """Runs the step wide, with the rounding of one line at a time."""
        wide: dict[int, Any] = {}
        self._run(None, wide.__setitem__)
        effect_of = functools.partial(self._effect_of, unrounded=wide)
        shares, groups = dict[Place, float](), list(self.lines.values())
        for places, share in zip(groups, shares_of(list(map(effect_of, groups))), strict=True):
            if len(places) == 1 or not share:
                shares |= dict.fromkeys(places, share)
            elif share >= _WORTH_SPLITTING:
                parts = shares_of([effect_of([place]) for place in places])
                shares |= {place: share * part for place, part in zip(places, parts, strict=True)}
        return shares if any(shares.values()) else {}

    def _estimated_shares(self, errors: Errors) -> dict[Place, float]:
        parts: dict[int, shadows.Shares] = {}
        run = shadows.ShadowRun(self.meter.session, self.places, self.arithmetic)
        run.stream(self.inputs, parts.__setitem__)
        shares = shadows.blend([errors[i] for i in self.counted], [parts[i] for i in self.counted])
        if not shares:
            return {}
        estimates = {place: shares.get(place, 0.0) for place in self.meter.readings}
        return self._corrected(estimates, self._overall(errors))

    def _totals(self, shares: Mapping[Place, float]) -> dict[SourceLine, float]:
        return {line: sum(shares.get(x, 0) for x in xs) for line, xs in self.lines.items()}

    def _corrected(self, estimates: dict[Place, float], error: float) -> dict[Place, float]:
        """Experiments on the likeliest source lines. The others share what those leave open."""
        totals = self._totals(estimates)
        ranked, measured = sorted(totals, key=lambda x: -totals[x]), dict[SourceLine, float]()
        for line in ranked[:_MOST_CHECKED] if math.isfinite(error) else ():
            if totals[line] and sum(measured.values()) < _EXPLAINED:
                effect = self._effect_of(self.lines[line], self.true)
                measured[line] = min(effect / error, 1) ** 2
        rest = sum(totals[line] for line in totals if line not in measured)
        left = max(1 - sum(measured.values()), 0) if rest else 0
        whole = (sum(measured.values()) + left) or 1
        factors = {
            x: measured[x] / totals[x] if x in measured else left / (rest or 1) for x in totals
        }
        return {place: x * factors[place.source_line] / whole for place, x in estimates.items()}

    def _effect_of(self, places: Collection[Place], unrounded: Mapping[int, Any]) -> float:
        """The error of a wide run in which only these places round."""
        errors = Errors()
        self._run(
            lambda place: Mode.ERRS if place in places else Mode.WIDE,
            lambda i, x: errors.update({i: _ratio(distance(x, unrounded[i]), self.sizes[i])}),
        )
        return self._overall(errors)

    def _errors_with(self, widened: Collection[SourceLine]) -> Errors:
        errors, outputs = Errors(), self.trace.for_replay.outputs

        def compare(position: int, x: Any) -> None:
            x = x.astype(outputs[position].aval.dtype)  # as the step's caller expects it
            errors[position] = _ratio(distance(x, self.true[position]), self.sizes[position])

        with np.errstate(all="ignore"):
            self._run(lambda x: Mode.WIDE if x.source_line in widened else Mode.NARROW, compare)
        return errors

    def _choose_lines(self, error: float, by_experiment: bool) -> None:
        totals = self._totals(self.found.shares)
        ranked = sorted(totals, key=lambda line: -totals[line])
        if by_experiment:
            chosen = self._needed(ranked, min(error, 1) / 10)
        else:
            chosen = _most_promising(totals, _readers(self.trace.for_replay))
        chosen = chosen[:_MOST_LINES]
        if chosen and self._overall(errors := self._errors_with(chosen)) < error * 2 / 3:
            self.found.widen, self.found.errors_if_widened = chosen, self._by_path(errors)

    def _needed(self, ranked: list[SourceLine], goal: float) -> list[SourceLine]:
        """Starts with every line wide, and takes out those that the goal can do without."""
        goal = max(goal, 1.2 * self._overall(self._errors_with(chosen := ranked)))
        for line in reversed(ranked):
            rest = [x for x in chosen if x != line]
            chosen = rest if self._overall(self._errors_with(rest)) < goal else chosen
        return chosen


def _most_promising(
    shares: Mapping[SourceLine, float], readers: Mapping[SourceLine, set[SourceLine]]
) -> list[SourceLine]:
    """A line's result stays wide only if its readers are widened too, so they go together."""

    def removed(lines: Collection[SourceLine]) -> float:
        return sum(
            shares[x] * (1 if readers[x] & shares.keys() <= {*lines} else 0.3) for x in lines
        )

    def gain_per_line(lines: list[SourceLine]) -> float:
        return (removed(lines) - removed(chosen)) / (len(lines) - len(chosen))

    chosen: list[SourceLine] = []
    large = [line for line in shares if shares[line] > _WORTH_A_LINE]
    groups = [[x] for x in large] + [[x, *(y for y in shares if y in readers[x])] for x in large]
    while True:
        options = (list(dict.fromkeys([*chosen, *group])) for group in groups)
        longer = [x for x in options if len(chosen) < len(x) <= _MOST_LINES]
        if not longer or gain_per_line(best := max(longer, key=gain_per_line)) < _WORTH_A_LINE:
            return chosen
        chosen = best


def _readers(program: Program) -> dict[SourceLine, set[SourceLine]]:
    """For each line that computes a value, the lines that compute on it."""
    makers, readers = dict[Atom, set[SourceLine]](), collections.defaultdict(set)
    for op in program.walk():
        sources = [x for inner in op.programs for x in inner.outputs] or op.inputs
        lines = {line for x in sources for line in makers.get(x, ())}
        if not (op.programs or op.record.only_moves_data):
            for line in lines:
                readers[line].add(source_line_of(op))
            lines = {source_line_of(op)}
        makers |= dict.fromkeys(op.outputs, lines)
    return readers


def _ratio(gap: float, size: float) -> float:
    return gap / size if size else math.inf if gap else 0.0
