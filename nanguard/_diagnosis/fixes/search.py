"""Tries the catalogue's edits on a failing call, and keeps those that are right.

An edit that only moves the failure on is diagnosed in its turn, and the next edit is added to it.
Exact edits go first, and among those the fewest.
"""

import ast
import dataclasses
import functools
import heapq
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nanguard._arrays import naming
from nanguard._diagnosis.blame import blame
from nanguard._diagnosis.fixes import files, judging
from nanguard._diagnosis.fixes.catalogue import RULES
from nanguard._diagnosis.fixes.editing import Candidate
from nanguard._diagnosis.fixes.fault import Fault
from nanguard._diagnosis.fixes.files import SourceFile
from nanguard._diagnosis.fixes.rule import Context, Rule
from nanguard._diagnosis.fixes.running import Run
from nanguard._diagnosis.origin.tagger import Question
from nanguard._diagnosis.trial import Trial
from nanguard._errors import CannotReplay, Inputs, MissingExtraError, import_extra
from nanguard._execution import bounded, retype
from nanguard._failure import Replay
from nanguard._program import capture
from nanguard._program.interpreter import Interpreter
from nanguard._program.ir import Const, Var
from nanguard._program.trace import Trace
from nanguard._render import text
from nanguard._trouble import Contained
from nanguard.report import Fix

_MOST_EDITS = 4  # in one fix
_MOST_TRIALS = 40
_REASONS_SHOWN = 4


class Found(NamedTuple):
    """A fix, with its file's bytes before and after."""

    fix: Fix
    before: bytes
    after: bytes


class Outcome(NamedTuple):
    found: tuple[Found, ...] = ()
    status: str | None = None


class _Step(NamedTuple):
    """The edits so far: the `run` of their text, and the rules, each with its detail."""

    run: Run
    rules: tuple[tuple[Rule, str], ...] = ()
    caveats: tuple[str, ...] = ()

    @property
    def is_exact(self) -> bool:
        return all(rule.is_exact for rule, _ in self.rules)

    @property
    def file(self) -> SourceFile | None:
        return next(
            (x for name, x in self.run.files.items() if x is not self.run.originals[name]), None
        )


class _Accepted(NamedTuple):
    """`is_finite_if_wider` says that only rounding made the unedited step fail."""

    step: _Step
    verdict: judging.Verdict
    is_finite_if_wider: bool

    @property
    def is_exact(self) -> bool:
        """A chosen value counts if it is a limit. One that only happens to be true does not."""
        may_differ = self.is_finite_if_wider or any(
            rule.overrules and not rule.is_exact for rule, _ in self.step.rules
        )
        is_same = self.step.is_exact or (self.verdict.is_true and not may_differ)
        return is_same and not self.step.caveats

    @property
    def explanation(self) -> str:
        rules = dict(self.step.rules)
        sentences = [x for rule, detail in rules.items() for x in (rule.explanation, detail) if x]
        if not self.step.is_exact:
            sentences.append(
                "In this call that is what the step gives, or tends to, in float64."
                if self.verdict.is_true
                else "If such arguments should not occur, mend them instead."
            )
        return " ".join([*sentences, *self.step.caveats])

    @property
    def rank(self) -> tuple[Any, ...]:
        return not self.verdict.is_true, not self.is_exact


def find(trial: Trial, fault: Fault) -> Outcome:
    search = None
    with Contained() as attempt:
        import_extra("asttokens", "fixes")
        search = _Search(trial, fault)
        search.run()
    found = tuple(search.fixes()) if search else ()
    if found:
        return Outcome(found, attempt.reason and f"There may be a better one: {attempt.reason}.")
    tried = list(search.turned_down.items()) if search else []
    reasons = [f"{name}: {reason}" for name, reason in tried[:_REASONS_SHOWN]]
    reasons += [f"and {len(tried) - _REASONS_SHOWN} more"] * (len(tried) > _REASONS_SHOWN)
    said = f"Turned down {'; '.join(reasons)}." if tried else "No rule matches the code there."
    if attempt.reason:
        stopped = f"{attempt.reason[0].upper()}{attempt.reason[1:].removesuffix('.')}."
        said = f"{said} {stopped}" if tried else stopped
    return Outcome(status=said)


class _Search:
    def __init__(self, trial: Trial, fault: Fault) -> None:
        if jax.process_count() > 1:
            raise CannotReplay(
                "fixes are not tried in a run of several processes. Use `nanguard fix`"
            )
        self.trial, self.budget, self.fn = trial, trial.session.budget, trial.replay.fn
        self.arguments = _with_traced_numbers(trial.replay)
        self.inputs = capture.traced_inputs(self.fn, self.arguments)
        self.bare = capture.capture(self.fn, self.arguments)
        values = self.bare.input_values([leaf for _, leaf in self.inputs])
        width = retype.Width(64, integers=fault.cause == "integer_overflow")
        self.judge = judging.Judge(
            self.fn, self.arguments, values, self.bare, trial.selection, self.budget, width
        )
        self.accepted: list[_Accepted] = []
        self.turned_down: dict[str, str] = {}
        self._tried: set[str] = set()
        self._queue: list[tuple[bool, int, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._add_rules(_Step(self._control(fault)), fault)

    def _control(self, fault: Fault) -> Run:
        """Trace the files as they are. If that gives another program, they are not what has run."""
        if not (own := [op.site.own_calls[0][0] for op in fault.onward if op.site.own_calls]):
            raise CannotReplay("the origin is in an installed package, which gets no edit")
        names = {
            code.co_filename for op in self.bare.for_replay.walk() for code, _ in op.site.own_calls
        }
        read = {name: file for name in sorted(names) if (file := SourceFile.read(name))}
        if (name := own[0].co_filename) not in read:
            raise CannotReplay(f"the source of {name} cannot be read")
        run = Run(read, read)
        with Contained(expected=CannotReplay) as attempt:
            is_same = list(_outline(run.trace(self.fn, self.arguments))) == list(
                _outline(self.bare)
            )
            if is_same and any(
                x.node in run.seen or isinstance(x.node, ast.AugAssign)
                for x in Context(fault, run).places(fault.onward)
            ):
                return run
        if attempt.reason:
            raise CannotReplay(f"{read[name].label} cannot be run as it is now: {attempt.reason}")
        raise CannotReplay(
            f"{read[name].label} has changed since it was imported, or the step traces "
            "differently each time"
        )

    def run(self) -> None:
        if not self.judge.failed[1]:
            raise CannotReplay("the step's results are finite, so no edit can be tested on them")
        while self._queue:
            is_inexact, depth, _, work = heapq.heappop(self._queue)
            best = min(self.accepted, key=lambda x: x.rank, default=None)
            is_other_choice = best and is_inexact and not depth and not best.is_exact
            if (
                best is None
                or is_other_choice
                or (not best.verdict.is_true and self.judge.has_limit)
                or (best.step.caveats and not is_inexact and not depth)
            ):
                work()

    def fixes(self) -> Iterator[Found]:
        ranked = sorted(
            self.accepted, key=lambda x: (x.rank, 0 if x.is_exact else x.verdict.distance)
        )
        for accepted in (x for x in ranked if x.rank == ranked[0].rank):
            rules, after = dict(accepted.step.rules), accepted.step.file
            assert after is not None
            before = accepted.step.run.originals[after.name]
            fix = Fix(
                rule=", ".join(rule.name for rule in rules),
                file=after.name,
                diff=before.diff_to(after),
                is_exact=accepted.is_exact,
                explanation=accepted.explanation,
            )
            yield Found(fix, before.data, after.data)

    def _later(self, is_exact: bool, step: _Step, work: Callable[[], None]) -> None:
        heapq.heappush(self._queue, (not is_exact, len(step.rules), next(self._order), work))

    def _add_rules(self, step: _Step, fault: Fault) -> None:
        for rule in RULES:
            if fault.onward and rule.fits(fault):
                self._later(
                    step.is_exact and rule.is_exact,
                    step,
                    functools.partial(self._try_rule, step, fault, rule),
                )

    def _try_rule(self, step: _Step, fault: Fault, rule: Rule) -> None:
        try:
            for candidate in rule.candidates(Context(fault, step.run)):
                if self._try_candidate(step, fault, rule, candidate):
                    return
        except MissingExtraError as error:
            self.turned_down[rule.name] = str(error).removesuffix(".")

    def _try_candidate(self, step: _Step, fault: Fault, rule: Rule, candidate: Candidate) -> bool:
        file, name = candidate.file, ", then ".join(x.name for x in (*dict(step.rules), rule))
        if file is None or file.text in self._tried or (step.file or file).name != file.name:
            return False
        self._tried.add(file.text)

        def with_text(file: SourceFile) -> _Step:
            run = Run(step.run.originals, {**step.run.originals, file.name: file})
            caveats = dict.fromkeys(filter(None, (*step.caveats, candidate.caveat)))
            return _Step(run, (*step.rules, (rule, candidate.detail)), tuple(caveats))

        result = self._trial(with_text(file), fault)
        if not isinstance(result, _StillFails):
            tidier = (self._trial(with_text(x), None) for x in candidate.tidier)
            result = next((x for x in tidier if isinstance(x, _Accepted)), result)
        if isinstance(result, _Accepted):
            self.accepted.append(result)
        elif name not in self.turned_down or not isinstance(result, _StillFails):
            self.turned_down[name] = result
        return isinstance(result, _Accepted)

    def _trial(self, step: _Step, fault: Fault | None) -> _Accepted | str:
        """Gives the reason if the edit is turned down."""
        if len(self._tried) > _MOST_TRIALS:
            raise CannotReplay(f"the search stopped after {_MOST_TRIALS} edits")
        self.budget.check(ahead=self.bare.for_replay.size * Interpreter.seconds_to_compile)
        with Contained(expected=Exception) as attempt:
            trace = step.run.trace(self.fn, self.arguments)
            run = functools.partial(self.judge.results, trace, bounded.runner(trace))
            found, bad = run(self.judge.inputs)
        if attempt.reason:
            self.budget.check()
            return f"the edit does not run ({attempt.reason[:200]})"
        if bad:
            if fault is not None and len(step.rules) < _MOST_EDITS:
                self._later(
                    step.is_exact, step, functools.partial(self._go_on, step, fault, trace, bad)
                )
            return _StillFails(f"{bad[0]} is still not finite")
        if retyped := self._retyped(trace):
            return retyped
        verdict, rules = self.judge.verdict(found, run), dict(step.rules)
        if verdict.changes:
            return verdict.changes
        if verdict.contradicts and not any(rule.overrules for rule in rules):
            return verdict.contradicts
        if not verdict.is_true and any(rule.needs_limit for rule in rules):
            return "the step has no limit there that it matches"
        if (
            step.is_exact
            and self.judge.truth
            and not (verdict.is_true or any(x.overrules for x in rules))
        ):
            return "its results are not those of float64"
        if not verdict.is_confirmed and any(rule.needs_proof for rule in rules):
            return "there is no finite result to compare it with"
        return _Accepted(step, verdict, bool(self.judge.truth))

    def _retyped(self, trace: Trace) -> str | None:
        """A result may become wider, unless it is state, which the next call takes."""
        before, after = (
            dict(x.visible([y.aval for y in x.for_replay.outputs])) for x in (self.bare, trace)
        )
        if before.keys() != after.keys():
            return "it changes what the step returns"
        for path, old in before.items():
            new, is_state = after[path], path in self.trial.replay.roles.state
            is_wider = retype.is_narrow(old) and new.dtype == jnp.float32 and not is_state
            if new.shape != old.shape or (new.dtype != old.dtype and not is_wider):
                return f"{path} becomes {text.type_name(new)}"
        return None

    def _go_on(self, step: _Step, earlier: Fault, trace: Trace, bad: list[str]) -> None:
        selection = self.trial.selection
        inputs = list(zip(trace.input_paths, self.judge.inputs, strict=True))
        replay = Replay(fn=self.fn, load=lambda: (inputs, self.arguments), trace=lambda: trace)
        outputs = zip(trace.output_paths, trace.for_replay.outputs, strict=True)
        targets = {
            x: selection.allows_inf(p) for p, x in outputs if p in bad and isinstance(x, Var)
        }
        fault = None
        with Contained():
            finding = blame(dataclasses.replace(self.trial, replay=replay), targets, Question())
            if finding.was_interrupted:
                raise KeyboardInterrupt
            fault = finding.fault
        # A form replaces the operation that failed, so the same symptom is then that of a twin.
        may_be_twin = (
            step.rules[-1][0].edits is None
            and step.rules[-1][0].looks_at(earlier) == earlier.origin
        )
        if fault is not None and (may_be_twin or _symptom(fault) != _symptom(earlier)):
            self._add_rules(step, fault)


class _StillFails(str):
    """The reason for an edit that ran, and was not finite."""


def _symptom(fault: Fault) -> tuple[Any, ...]:
    """Equal if an edit has left the failure as it was. Lines move, so it goes by the rest."""
    evidence = fault.evidence
    source = evidence.input_path or evidence.op.name
    return source, evidence.birth.index, repr(evidence.values), fault.cause == "masked_gradient"


def _outline(trace: Trace) -> Iterator[Any]:
    for op in trace.for_replay.walk():
        numbers = [repr(x.value) for x in op.inputs if isinstance(x, Const) and not x.aval.shape]
        ends = [files.position_of(*call)[1::2] for call in op.site.own_calls[:1]]
        yield op.name, [str(x.aval) for x in op.outputs], numbers, ends


def _with_traced_numbers(replay: Replay) -> Inputs:
    """The call's arguments, with an array for each Python float that its jit traced."""
    if replay.arguments is None:
        raise CannotReplay(
            "the switch sees only the framework's arguments. Put `watch` on the step"
        )
    traced = {path for path, _ in replay.inputs}
    leaves = naming.argument_leaves(replay.fn, *replay.arguments)
    numbers = {path: jnp.asarray(x) for path, x in leaves if type(x) is float and path in traced}
    return naming.with_argument_leaves(replay.fn, *replay.arguments, numbers)
