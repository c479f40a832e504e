"""From a failed call to a verdict: replay op by op, then compiled, and say what they show."""

import dataclasses
from collections.abc import Callable

import numpy as np

from nanguard._arrays.screening import undisturbed
from nanguard._compat import self_check
from nanguard._diagnosis.explain import causes, describe, growth, hints, trail
from nanguard._diagnosis.explain.evidence import Evidence
from nanguard._diagnosis.explain.growth import Growth
from nanguard._diagnosis.origin import fusion, op_by_op
from nanguard._diagnosis.origin.passes import Birth
from nanguard._diagnosis.origin.recall import Recall
from nanguard._diagnosis.origin.search import ReturnsConstant, Search
from nanguard._diagnosis.origin.tagger import Question, Targets
from nanguard._diagnosis.trial import Trial
from nanguard._errors import CannotReplay
from nanguard._trouble import Contained
from nanguard.report import Frame, Origin, TrailStep

_MOST_STEERS = 3  # a NaN stops a solver, whose own NaN then stops the solver of the backward pass


@dataclasses.dataclass(frozen=True)
class Finding:
    """The part of a report that diagnosis fills in, and the birth with its arrays."""

    verdict: str = "undiagnosed"
    reason: str | None = None
    origin: Origin | None = None
    trail: tuple[TrailStep, ...] = ()
    hint: str | None = None
    birth: Birth | None = None
    cause: str = "unknown"
    growth: Growth = dataclasses.field(default_factory=Growth)
    onset: int | None = None
    is_given: bool = False  # the bad value was written, or came in; no arithmetic made it
    could_be_meant: bool = False  # such as padding, or the log of a weight that is 0
    was_interrupted: bool = False


_CONSTANT = Finding(
    reason="the bad value is a constant that the function returns as it is",
    cause="bad_constant",
    is_given=True,
    could_be_meant=True,
)


class NotReproducible(CannotReplay):
    """The same program on the same inputs was finite the second time."""


def explain(find: Callable[[], Finding]) -> Finding:
    """Run a diagnosis. However that ends, the user's failure is still reported."""
    with Contained() as search, undisturbed():
        try:
            return find()
        except NotReproducible as error:
            hint = (
                "A fault that comes and goes points to flaky hardware, or to a kernel that is not "
                "deterministic. If it returns on the same device, take that device out of service."
            )
            return Finding(verdict="not_reproducible", reason=str(error), hint=hint)
        except CannotReplay as error:
            return Finding(reason=str(error))
        except KeyboardInterrupt:
            return Finding(reason="diagnosis was interrupted", was_interrupted=True)
    return Finding(reason=f"nanguard's replay failed with {search.reason}")


def confirm_repeatable(trial: Trial) -> None:
    """Raise if the step is finite when it runs again."""
    replay = trial.replay
    if not replay.inputs_are_exact and trial.is_finite({}):
        raise CannotReplay(
            "the donated inputs could not be rebuilt exactly, and the step is finite on the "
            "rebuilt ones. Pass keep_inputs=True"
        )
    if replay.inputs_are_exact and replay.rerun is not None and trial.is_finite({}):
        raise NotReproducible(
            f"the same step on the same inputs was finite when run again on {replay.devices}"
        )


def blame(trial: Trial, targets: Targets, question: Question) -> Finding:
    """Find what made the targets bad."""
    if not targets:
        return _CONSTANT
    self_check.run()
    replay, trace = trial.replay, trial.replay.trace()
    legal_inf = [trial.selection.allows_inf(path) for path in trace.input_paths]
    program = trace.for_replay.slice(targets)
    search = Search(program, replay.values, legal_inf, targets, trial.session, question)
    try:
        if suspect := search.run():
            recall = Recall(search, suspect)
            if not (trace.compiled and _may_vanish(recall, suspect)):
                return _finding(Evidence(replay.fn, trace, replay.roles, search, suspect, recall))
        op_by_op_fails = search.reached_target
        confirm_repeatable(trial)
        search = dataclasses.replace(search, compiled=True)
        if (birth := search.run()) is None:
            # A probe on a product keeps it out of a fused multiply-add, so try without those.
            search = search.asking(unprobed=("mul", "square", "integer_pow", "neg"))
            birth = _unless_inherited(search.run())
    except ReturnsConstant:
        return _CONSTANT
    except NotReproducible:
        raise
    except CannotReplay as error:
        raise CannotReplay(f"{error}{describe.focus(search.focus)}") from None
    except KeyboardInterrupt:
        narrowed = describe.focus(search.focus)
        return Finding(reason=f"diagnosis was interrupted{narrowed}", was_interrupted=True)
    if birth:
        evidence = Evidence(replay.fn, trace, replay.roles, search, birth, Recall(search, birth))
        return _finding(evidence, compiled_only=not op_by_op_fails)
    if op_by_op_fails:
        raise CannotReplay("the replays of this step, op by op and compiled, disagree")
    if not trace.compiled:
        raise CannotReplay(
            "a replay is finite: the function may use numpy, host randomness or outside state"
        )
    reason = "the step fails each time, but is finite op by op and when compiled with probes"
    return Finding(verdict="compiled_only", reason=reason, cause="rounding", hint=hints.ROUNDING)


def _may_vanish(recall: Recall, birth: Birth) -> bool:
    with Contained():
        return fusion.may_vanish(recall, birth)
    return False


def _unless_inherited(birth: Birth | None) -> Birth | None:
    """With a bad operand, the real birth was at an operation that had no probe."""
    if birth is None:
        return None
    values = describe.operand_values(birth)
    is_birth = np.isfinite(values).all() if values else all(map(op_by_op.is_finite, birth.operands))
    return birth if is_birth else None


def _finding(evidence: Evidence, *, compiled_only: bool = False) -> Finding:
    """The origin stands, whatever becomes of the search for its cause."""
    found = _origin_of(evidence)
    if compiled_only:
        found = dataclasses.replace(found, verdict="compiled_only")
    if not evidence.search.question.blames_libraries:  # only `is_given` is wanted
        return found
    try:
        with Contained():
            found = dataclasses.replace(found, trail=trail.shown(evidence.birth, evidence.passage))
            for _ in range(0 if compiled_only else _MOST_STEERS):
                if not (earlier := evidence.steered_by):
                    break
                steps = _leading_to(evidence, found)
                recall = Recall(evidence.search, earlier)
                evidence = dataclasses.replace(evidence, birth=earlier, recall=recall)
                found = dataclasses.replace(_origin_of(evidence), trail=steps, is_given=False)
            cause = "rounding" if compiled_only else causes.decide(evidence)
            found = dataclasses.replace(found, cause=cause)
            if cause == "integer_overflow" and evidence.wrap:
                wrap = evidence.wrap.step.as_birth()
                wrapped = dataclasses.replace(describe.origin(wrap, None), kind=evidence.kind)
                steps = _leading_to(evidence, found)
                found = dataclasses.replace(found, origin=wrapped, trail=steps, birth=wrap)
            found = dataclasses.replace(found, hint=hints.explain(cause, evidence))
            found = dataclasses.replace(found, could_be_meant=hints.could_be_meant(cause, evidence))
            if cause == "overflow":
                grown = growth.follow(evidence)
                hint = f"{found.hint} {grown.sentence}".strip()
                found = dataclasses.replace(found, growth=grown, hint=hint)
    except KeyboardInterrupt:
        return dataclasses.replace(found, was_interrupted=True)
    return found


def _origin_of(evidence: Evidence) -> Finding:
    birth, path = evidence.birth, evidence.input_path
    return Finding(
        verdict="input" if path else "computed",
        origin=describe.origin(birth, path),
        birth=birth,
        is_given=evidence.is_only_passed_on if path else birth.written,
    )


def _leading_to(evidence: Evidence, found: Finding) -> tuple[TrailStep, ...]:
    """When the origin moves further back, the operation that failed opens the trail."""
    op, frame = evidence.op, evidence.op.site.user_frame or Frame()
    first = TrailStep(primitive=op.name, kind=evidence.kind, file=frame.file, line=frame.line)
    return first, *found.trail
