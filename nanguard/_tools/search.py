"""`find_failures`: from healthy arguments to ones that fail."""

import contextlib
import dataclasses
import itertools
import numbers
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nanguard._arrays.screening import undisturbed
from nanguard._diagnosis.finding import INTERRUPTED_REASON
from nanguard._errors import CannotReplay, UsageError
from nanguard._runners import fitting
from nanguard._search import changes, descent, edits
from nanguard._search.domain import Point
from nanguard._search.example import Example
from nanguard._search.probe import Probe
from nanguard._search.shrinking import Shrinker
from nanguard._search.trials import OutOfCalls, Trials
from nanguard._trouble import Contained, hides_frames, own_logger
from nanguard._watch import api, one_call
from nanguard._watch.wrapper import bare
from nanguard.report import Report

Bounds = Mapping[str, tuple[float, float]]

_SHARE_OF_EDITS = 0.4  # of the calls, before any gradient is taken
_MOST_CONFIRMED = 8  # failures of one kind that the real function is tried on
_QUIET_SECONDS = 2.0


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Witness:
    """Arguments on which the function has given NaN or Inf.

    Attributes:
        change: How they differ from the example, in words.
    """

    __module__ = "nanguard"

    args: tuple[Any, ...] = dataclasses.field(repr=False)
    kwargs: dict[str, Any] = dataclasses.field(repr=False)
    report: Report = dataclasses.field(repr=False)
    change: str

    def __str__(self) -> str:
        return f"Changed from the example: {self.change}\n{self.report}"


@hides_frames
def find_failures(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    within: Bounds | None = None,
    fixed: str | Sequence[str] = (),
    max_calls: int = 2000,
    seed: int = 0,
) -> list[Witness]:
    """Search for arguments that look like these, and on which `fn` gives NaN or Inf.

    Gives one witness for each origin, the smallest change first. An empty list is no proof.

    Args:
        args: A healthy example, with `kwargs`. It is never changed or donated.
        within: `{glob: (low, high)}`, in place of the bounds that the example suggests.
        fixed: Globs of the leaves to leave alone.
        max_calls: The most trials. Shrinking takes up to 400 more for each witness.

    Example:
        >>> for witness in nanguard.find_failures(jax.grad(loss), (params, batch), fixed="params"):
        ...     print(witness.change, witness.report.origin.source)
    """
    search = Search(fn, args, kwargs, within, fixed, max_calls, seed)
    found: list[Witness] = []
    try:
        for witness in search.witnesses():
            found.append(witness)
    except KeyboardInterrupt:
        if not found:  # an empty list would read as a pass
            raise
        own_logger().warning("nanguard was interrupted. %s may fail in more ways.", search.name)
    return found


class Search:
    """For the options, see `find_failures`."""

    def __init__(
        self, fn: Any, args: Any, kwargs: Any, within: Any, fixed: Any, max_calls: int, seed: int
    ) -> None:
        _check(fn, args, kwargs, max_calls, seed)
        self.fn, self.max_calls, self.random = fn, max_calls, np.random.default_rng(seed)
        self.name = (options := api.options_of(fn)).name
        try:
            with undisturbed():
                self.example = Example(bare(fn), (tuple(args), dict(kwargs or {})), within, fixed)
        except CannotReplay as error:
            raise UsageError(f"Cannot search {self.name}: {error}.") from error
        trace = self.example.trace
        selection = fitting.selection_for(options, trace)
        if not selection.select(trace.visible([x.aval for x in trace.for_replay.outputs])):
            raise UsageError(f"{self.name} returns no floats to check. Have it return its results.")
        self.probe = Probe(trace, selection)

    def witnesses(self) -> Iterator[Witness]:
        """After an interrupt, it still gives those that were found, and then raises it."""
        with undisturbed(), _progress(self.name) as show:
            trials = Trials(self.probe, self.example.inputs, self.example.leaves, show)
            was_interrupted = False
            try:
                self._explore(trials)
            except KeyboardInterrupt:
                was_interrupted = True
            found = [[_shrunk(trials, x[0], kind), *x] for kind, x in trials.failures.items()]
        origins = set()
        for points in sorted(found, key=lambda x: changes.size(x[0])):
            # The probe is compiled apart, and may round the other way at the very edge.
            witness = next(filter(None, map(self._witness, points[:_MOST_CONFIRMED])), None)
            if witness is None and not self.example.trace.compiled:
                own_logger().warning(
                    "nanguard has arguments on which %s gives NaN or Inf only if it is compiled. "
                    "To get them, pass it through jax.jit.",
                    self.name,
                )
            if witness and (origin := _origin(witness.report)) not in origins:
                origins.add(origin)
                yield witness
        if was_interrupted:
            raise KeyboardInterrupt

    def _explore(self, trials: Trials) -> None:
        points = edits.points(trials.leaves, self.random)

        def run_edits() -> None:
            while batch := list(
                itertools.islice(points, min(trials.batch_size, trials.calls_left()))
            ):
                trials.run(batch)

        def run_descents() -> None:
            loss = f"follows no gradient of {self.name}, and only tries edits"
            with Contained(loss, expected=Exception), contextlib.suppress(OutOfCalls):
                descent.descend(trials)

        if trials.example.fails:
            trials.most_calls = 1
            trials.run([{}])
            return
        for share, phase in ((_SHARE_OF_EDITS, run_edits), (1, run_descents), (1, run_edits)):
            trials.most_calls = int(share * self.max_calls)
            with contextlib.suppress(OutOfCalls):
                phase()
        if trials.endless:
            own_logger().warning(
                "nanguard cut %d trials of %s short, and did not judge them: a `while` was still "
                "going after %d iterations.",
                trials.endless,
                self.name,
                trials.most_iterations,
            )

    def _witness(self, point: Point) -> Witness | None:
        """None if the real function is finite there, or a check of its own refuses the call."""
        (args, kwargs), report = self.example.arguments_at(point), None
        with Contained(expected=Exception):
            report = api.diagnose(self.fn, *args, **kwargs)
        if report is None or (report.verdict == "assertion" and point):
            return None
        if (report.reason or "").startswith(INTERRUPTED_REASON):
            raise KeyboardInterrupt
        if report.fix_status and not api.options_of(self.fn).find_fixes:
            how_to_ask = "To get a diff, call `nanguard.find_fixes` on these arguments."
            report = dataclasses.replace(report, fix_status=how_to_ask)
        with undisturbed():
            change = changes.in_words(point, self.example.leaves)
        args, kwargs = one_call.copied((args, kwargs))  # the witness may be donated
        return Witness(args=args, kwargs=kwargs, report=report, change=change)


def _shrunk(trials: Trials, point: Point, kind: object) -> Point:
    return Shrinker(point, lambda x: trials.kind_of(trials.read([x])[0]) == kind).run()


def _origin(report: Report) -> object:
    x = report.origin
    return x and (x.input, x.file, x.line, x.inside, x.primitive, x.phase)


def _check(fn: object, args: object, kwargs: object, max_calls: object, seed: object) -> None:
    one_call.require_runnable("find_failures", fn)
    if not isinstance(args, tuple | list):
        raise UsageError(
            f"args must be a tuple of the function's arguments, and is {type(args).__name__}. "
            "For one argument, write (x,)."
        )
    if not isinstance(kwargs, Mapping | None):
        raise UsageError(
            f"kwargs must be a dict, and is {type(kwargs).__name__}. Put all the positional "
            "arguments in one tuple, as in find_failures(fn, (x, y))."
        )
    for name, value, least in (("max_calls", max_calls, 1), ("seed", seed, 0)):
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
            raise UsageError(f"{name} must be a whole number, {least} or more. Got {value!r}.")


@contextlib.contextmanager
def _progress(name: str) -> Iterator[Callable[[Trials], None]]:
    """One line on a terminal, which rewrites itself and is gone at the end."""
    due, is_shown = time.monotonic() + _QUIET_SECONDS, False

    def show(trials: Trials) -> None:
        nonlocal due, is_shown
        if time.monotonic() >= due and sys.stderr and sys.stderr.isatty():
            due, is_shown = time.monotonic() + 0.2, True
            counts = f"{trials.calls} calls, {len(trials.failures)} kinds of failure"
            print(
                f"\r\033[Knanguard: searching {name}: {counts}", end="", file=sys.stderr, flush=True
            )

    try:
        yield show
    finally:
        if is_shown:
            print("\r\033[K", end="", file=sys.stderr, flush=True)
