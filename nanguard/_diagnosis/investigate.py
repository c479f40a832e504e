"""From a `Failure` to its `Report`. Every verdict is reached here or in `blame`."""

import dataclasses
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jaxlib

from nanguard import _signals
from nanguard._arrays import statistics
from nanguard._arrays.predicates import is_discrete
from nanguard._arrays.scalars import Spike
from nanguard._arrays.screening import undisturbed
from nanguard._compat import jits, platforms
from nanguard._diagnosis import (
    divergence,
    exhibits,
    homes,
    inner_call,
    spike_rows,
    suggested_settings,
    what_ifs,
)
from nanguard._diagnosis.blame import blame
from nanguard._diagnosis.explain import describe, facts
from nanguard._diagnosis.explain.facts import Sentence, fact
from nanguard._diagnosis.finding import INTERRUPTED_REASON, Finding
from nanguard._diagnosis.fixes import catalogue, search
from nanguard._diagnosis.origin.tagger import Question, Targets
from nanguard._diagnosis.trial import NotReproducible, Trial
from nanguard._errors import CannotReplay, LibraryReadsValues
from nanguard._execution.budget import Budget
from nanguard._execution.executor import Session
from nanguard._failure import Failure, Past, Replay
from nanguard._inline import pending
from nanguard._inline.check import join
from nanguard._options import Options
from nanguard._program import boundaries, probes
from nanguard._program.ir import Op, Var
from nanguard._render import text
from nanguard._trouble import Contained
from nanguard._version import __version__
from nanguard.report import Origin, Report, WhatIf

INEXACT = (
    "The inputs were rebuilt by running earlier steps again, which gave slightly different "
    "numbers, as kernels that are not deterministic do; keep_inputs=True keeps the exact ones."
)
_NOT_THE_CODES = ("bad_input", "divergence", "index_out_of_range", "outside_domain")
INTERRUPTED = "The search for one was interrupted."


class Diagnosis(NamedTuple):
    """The report, the operands of the operation that it blames, and what has cut it short."""

    report: Report
    operands: Sequence[Any] = ()
    was_interrupted: bool = False
    ran_out_of_time: bool = False


def undiagnosed(failure: Failure, past: Past, reason: str | None) -> Report:
    """The report of what was seen, with no replay."""
    report = Report(
        function=failure.function,
        step=failure.step,
        context=join(failure.boundary or "", failure.lane),
        arrays=failure.arrays,
        verdict="undiagnosed" if failure.assertion is None else "assertion",
        reason=failure.assertion or reason,
        history=past.history,
        environment={
            "jax": jax.__version__,
            "jaxlib": jaxlib.__version__,
            "nanguard": __version__,
            "backend": platforms.backend_of(platforms.of_step()),
            "process_index": jax.process_index(),
        },
    )
    if failure.spike is None:
        return report
    found = divergence.of_spike(failure.spike, past, has_rows=False)
    return dataclasses.replace(report, verdict="spike", cause="spike", reason=found.reason)


def diagnose(failure: Failure, past: Past, options: Options) -> Diagnosis:
    if failure.assertion is not None:
        return Diagnosis(undiagnosed(failure, past, None))
    investigation = _Investigation(failure, past, options, Question())
    is_bad = failure.spike is None and not failure.was_raised
    if is_bad and options.diagnose_timeout and not pending.diagnosing.get():
        _announce(undiagnosed(failure, past, None), options.diagnose_timeout)
    finding = _whatever_happens(
        lambda: divergence.reconsidered(investigation.find(), past, options)
    )
    report = dataclasses.replace(
        undiagnosed(investigation.failure, past, finding.reason),
        origin=describe.called_from(finding.origin, failure.caller),
        trail=finding.trail,
        cause=finding.cause,
        onset=finding.onset,
        growth=finding.growth.stages,
        rate=finding.rate,
        hint=facts.in_words(hint := investigation.hint(finding)) or None,
        _facts=facts.as_data(hint),
        what_ifs=tuple(investigation.tried),
    )
    if investigation.failure.assertion is None:
        report = dataclasses.replace(report, verdict=finding.verdict)
    if finding.origin and finding.birth:
        with Contained(), undisturbed():
            shown = exhibits.collect(finding.origin, finding.birth.result)
            report = dataclasses.replace(report, _exhibits=shown)
    operands = finding.birth.operands if finding.birth else []
    ran_out, was_interrupted = (
        investigation.session.budget.shortfall is not None,
        finding.was_interrupted,
    )
    try:
        with Contained(), undisturbed():
            found, status = investigation.fixes(finding)
            fixes, edits = tuple(x.fix for x in found), tuple(x[1:] for x in found)
            report = dataclasses.replace(report, fixes=fixes, fix_status=status, _edits=edits)
    except KeyboardInterrupt:
        report, was_interrupted = dataclasses.replace(report, fix_status=INTERRUPTED), True
    return Diagnosis(report, operands, was_interrupted, ran_out)


def _announce(seen: Report, seconds: float) -> None:
    """A job may be killed before the search ends, and its owner wonders why it has stalled."""
    limit = f", for up to {seconds:g} s" if math.isfinite(seconds) else ""
    message = f"nanguard: {text.bad_leaves(seen)}. Looking for its origin{limit}."
    with Contained(expected=Exception):  # stderr may be closed
        print(f"{message} Ctrl-C gives the report so far.", file=sys.stderr, flush=True)


def look_into(failure: Failure, options: Options, *, only_origin: bool = False) -> Finding:
    """A diagnosis of bad results that makes no report, so Ctrl-C simply stops the run.

    With `only_origin` there is no cause, and a library's constants count as written.
    """
    _let_signals_through(failure)
    question = Question(blames_libraries=not only_origin)
    investigation = _Investigation(failure, Past(), options, question)
    finding = _whatever_happens(lambda: investigation.of_outputs(failure.recover()))
    if finding.was_interrupted:
        raise KeyboardInterrupt
    return finding


def _whatever_happens(find: Callable[[], Finding]) -> Finding:
    """Run a diagnosis. However that ends, the user's failure is still reported."""
    with Contained() as search, undisturbed():
        try:
            return find()
        except NotReproducible as error:
            hint = (
                "A fault that comes and goes points to flaky hardware, or to a kernel that is not "
                "deterministic. If it returns on the same device, take that device out of service."
            )
            return Finding(verdict="not_reproducible", reason=str(error), hint=(hint,))
        except CannotReplay as error:
            return Finding(reason=str(error))
        except KeyboardInterrupt:
            return Finding(reason=INTERRUPTED_REASON, was_interrupted=True)
    return Finding(reason=f"nanguard's replay failed with {search.reason}")


def _let_signals_through(failure: Failure) -> None:
    with Contained():  # a handler cannot be given the inputs in the middle of a rewind
        failure.recover()
    _signals.let_through()


class _Investigation:
    """One search for an origin.

    Attributes:
        failure: What was seen. If a boundary failed, the replay sees its values, and fills them in.
        tried: The what-ifs that ran.
    """

    def __init__(self, failure: Failure, past: Past, options: Options, question: Question) -> None:
        self.failure, self.past, self.options, self.question = failure, past, options, question
        self.session = Session(Budget(options.diagnose_timeout))
        self.tried: list[WhatIf] = []
        self.replay: Replay | None = None

    def find(self) -> Finding:
        _let_signals_through(self.failure)
        if self.failure.spike is not None:
            return self._of_spike(self.failure.spike)
        self.failure = self.failure.recounted()
        self.replay = replay = self.failure.recover()
        # Rewinding also saves the user's state, so the time starts after it.
        self.session = Session(Budget(self.options.diagnose_timeout))
        if self.failure.was_raised:
            return self._of_error(replay)
        if self.failure.boundary is not None:
            return self._of_boundary(replay)
        if not self.failure.arrays:
            self._trial(replay).confirm_repeatable()
            raise CannotReplay("the bad outputs were gone when the screen was read")
        try:
            finding = self.of_outputs(replay)
        except LibraryReadsValues as error:
            if not self.options.stops:
                raise
            return self._of_inner_call(replay, str(error))
        if finding.cause == "bad_input":
            return self._led_home(finding, replay)
        # After a late skip the run's own state is on the device too, and a third may not fit.
        if finding.was_interrupted or (self.options.on_error == "skip" and self.options.lag):
            return finding
        try:
            self.tried = what_ifs.run(self._trial(replay), finding)
        except KeyboardInterrupt:
            return dataclasses.replace(finding, was_interrupted=True)
        return finding

    def of_outputs(self, replay: Replay) -> Finding:
        return self._of_results(replay, {array.path for array in self.failure.arrays})

    def _led_home(self, finding: Finding, replay: Replay) -> Finding:
        """If a library's call returned the bad argument, the origin is in that call."""
        origin = finding.origin or Origin()
        if (path := origin.input) is None or origin.kind != "nan":
            return finding
        if home := homes.of(dict(replay.inputs)[path]):
            with Contained():
                (array,), earlier = home.arrays, home.recover()
                trace = earlier.trace()
                target = trace.for_replay.outputs[trace.output_paths.index(array.path)]
                found = self._blame(earlier, {target: True} if isinstance(target, Var) else {})
                if found.cause == "bad_input":
                    found = self._led_home(found, earlier)
                if found.origin is not None and found.origin.input is None:
                    said = f"{path} came from an earlier call of {home.function}, as {array.path}."
                    hint = fact("home", said, path=path, function=home.function), *found.hint
                    made, trail = (
                        describe.called_from(found.origin, home.caller),
                        found.trail + finding.trail,
                    )
                    return dataclasses.replace(found, origin=made, hint=hint, trail=trail)
        if (warned := homes.last_warning) and warned.origin:
            said = f"""It may descend from the NaN that {warned.function} returned earlier, whose
                origin is {text.whereabouts(warned.origin)}."""
            hint = *finding.hint[:1], fact("warned", said, function=warned.function)
            return dataclasses.replace(finding, hint=hint)
        return finding

    def _of_spike(self, spike: Spike) -> Finding:
        was_interrupted = False
        try:
            with Contained():  # the spike stands, whatever becomes of the search for its rows
                rows = spike_rows.find(self._trial(self.failure.recover()), spike)
                self.tried = [rows] if rows else []
        except KeyboardInterrupt:
            was_interrupted = True
        found = divergence.of_spike(spike, self.past, has_rows=bool(self.tried))
        return dataclasses.replace(found, was_interrupted=was_interrupted)

    def _of_error(self, replay: Replay) -> Finding:
        """For a step that `equinox.error_if` stopped."""
        program = replay.trace().for_replay
        alarms = [op.outputs[0] for op in program.walk() if op.is_alarm]
        found = self._blame(replay, dict.fromkeys(alarms, False))
        alarm = found.birth.path[-1] if found.birth else None
        if not (isinstance(alarm, Op) and alarm.is_alarm):
            return found
        # A solver takes NaN for a step that was too long, and gives up when it has counted enough.
        needed = {var for op in program.slice(alarm.outputs).walk() for var in op.outputs}
        counts = [
            var
            for op in program.walk()
            if op.name == "while" and op.site.own_calls == alarm.site.own_calls
            if not needed.isdisjoint(op.outputs)
            for var in op.outputs
            if is_discrete(var.aval)
        ]
        found = self._blame(replay, dict.fromkeys(counts, False))
        if found.origin is None or found.is_given or found.origin.kind != "nan":
            return Finding(reason="no NaN or Inf decided the test")
        met = fact("origin", "The solver met this NaN in its loop, and went on until it gave up.")
        return dataclasses.replace(found, hint=(met, *found.hint), trail=())

    def _of_inner_call(self, replay: Replay, why_not_traced: str) -> Finding:
        """It runs the user's function again, so it is only for a run that ends here anyway."""
        with Contained(expected=Exception) as search:
            bad = {array.path for array in self.failure.arrays}
            found = self._of_results(*inner_call.find(replay, bad, self.session.budget))
            if found.is_given:  # it may be a mask, which a later call made NaN of
                raise CannotReplay("a second run led only to a constant")
            return found
        raise CannotReplay(f"{why_not_traced}, and {search.reason}")

    def _of_results(self, replay: Replay, bad: set[str]) -> Finding:
        trace = replay.trace()
        if bad.isdisjoint(trace.output_paths):
            raise CannotReplay("the bad value is not one that JAX computed")
        targets = {
            atom: self.options.selection.allows_inf(path)
            for path, atom in zip(trace.output_paths, trace.for_replay.outputs, strict=True)
            if path in bad and isinstance(atom, Var)
        }
        return self._blame(replay, targets)

    def _of_boundary(self, replay: Replay) -> Finding:
        trace, selection = replay.trace(), self.options.selection
        found = boundaries.find(trace.for_replay, self.options.at, trace.input_paths, selection)

        def probe(capture: boundaries.Boundary | None) -> tuple[Any, list[Any]]:
            def run(inputs: list[Any]) -> tuple[Any, list[Any]]:
                paths = trace.input_paths
                return probes.run(trace.for_replay, found, inputs, paths, selection, capture)[1:]

            self.session.budget.check()
            return (jits.plain_jit(run) if trace.compiled else run)(replay.values)

        if (first := int(probe(None)[0])) == probes.NONE_FAILED:
            self._trial(replay).confirm_repeatable()
            raise CannotReplay("the boundary does not fail in a replay")
        boundary = found[first]
        values = probe(boundary)[1]
        if boundary.check is None:
            summary = statistics.summarize_leaf(boundary.path, values[0])
            self._saw(boundary=boundary.context, arrays=(summary,))
            variables = [atom for atom in boundary.atoms if isinstance(atom, Var)]
            return self._blame(replay, dict.fromkeys(variables, selection.allow_inf is True))
        check = boundary.check.params["check"]
        seen = check.receive(boundary.check.params["lanes"], values)
        lane = "" if seen.lane == self.failure.lane else seen.lane
        self._saw(boundary=join(seen.context, lane), arrays=seen.arrays, assertion=seen.assertion)
        if seen.assertion is not None:
            return Finding()
        if not seen.arrays:
            raise CannotReplay(
                "a check or boundary inside an inner watch failed. Watch only the outer function"
            )
        bad = {array.path for array in seen.arrays}
        named = zip(check.paths, boundary.atoms[1:], strict=True)
        targets = {
            x: check.selection.allows_inf(p) for p, x in named if p in bad and type(x) is Var
        }
        return self._blame(replay, targets)

    def _saw(self, **facts: Any) -> None:
        self.failure = dataclasses.replace(self.failure, **facts)

    def _blame(self, replay: Replay, targets: Targets) -> Finding:
        return blame(self._trial(replay), targets, self.question)

    def _trial(self, replay: Replay) -> Trial:
        return Trial(replay, self.options.selection, self.session)

    def fixes(self, finding: Finding) -> search.Outcome:
        fault = None if finding.cause == "divergence" else finding.fault
        fault = fault if fault and catalogue.may_be_mended(fault) else None
        if not self.options.find_fixes:
            setting = self.options.how_to_set("find_fixes", True)
            how_to_ask = f"To try edits and get a diff, set {setting}."
            return search.Outcome(status=how_to_ask if fault else None)
        if finding.was_interrupted:
            return search.Outcome(status=INTERRUPTED)
        if finding.origin is None:
            return search.Outcome(status="There is no origin to start from.")
        outcome = search.Outcome(status=f"No rule fits this fault ({finding.cause}).")
        if fault is not None:
            outcome = search.find(self._trial(fault.evidence.replay), fault)
        if outcome.found or finding.cause not in _NOT_THE_CODES:
            return outcome
        return search.Outcome(status=f"{outcome.status} Look at the data and the settings.")

    def hint(self, finding: Finding) -> tuple[Sentence, ...]:
        parts = what_ifs.with_what_helped(finding.hint, self.tried)
        if self.failure.boundary is None and self.failure.arrays and self.replay:
            parts += suggested_settings.offered(
                finding, self.failure, self.past, self.replay, self.options
            )
        if (shortfall := self.session.budget.shortfall) and not finding.reason:
            parts.append(f"This report was cut short, and may lack the cause: {shortfall}.")
        if self.replay is not None and not self.replay.inputs_are_exact:
            parts.append(INEXACT)
        return tuple(filter(None, parts))
