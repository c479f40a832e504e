"""From bad results to a finding: the origin, an earlier one if there is, the cause and the hint."""

import dataclasses
from collections.abc import Iterator

from nanguard._compat import self_check
from nanguard._diagnosis.explain import (
    causes,
    describe,
    growth,
    hints,
    instability,
    refiners,
    trail,
)
from nanguard._diagnosis.explain.evidence import Evidence
from nanguard._diagnosis.finding import INTERRUPTED_REASON, Finding
from nanguard._diagnosis.fixes import catalogue
from nanguard._diagnosis.fixes.fault import Fault
from nanguard._diagnosis.origin.locate import Locator
from nanguard._diagnosis.origin.search import ReturnsConstant, Search
from nanguard._diagnosis.origin.tagger import Question, Targets
from nanguard._diagnosis.trial import NotReproducible, Trial
from nanguard._errors import CannotReplay
from nanguard._trouble import Contained
from nanguard.report import Frame, TrailStep

_CONSTANT = Finding(
    reason="the bad value is a constant that the function returns as it is",
    cause="bad_constant",
    is_given=True,
    is_copied=True,
    could_be_meant=True,
)
_ONLY_UNPROBED = Finding(
    verdict="compiled_only",
    reason="the step fails each time, but is finite op by op and when compiled with probes",
    cause="rounding",
    hint=hints.ROUNDING,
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
    locator = Locator(trial, search)
    try:
        birth, recall, is_compiled_only = locator.run()
    except ReturnsConstant:
        return _CONSTANT
    except NotReproducible:
        raise
    except CannotReplay as error:
        raise CannotReplay(f"{error}{describe.focus(locator.search.focus)}") from None
    except KeyboardInterrupt:
        narrowed = describe.focus(locator.search.focus)
        return Finding(reason=INTERRUPTED_REASON + narrowed, was_interrupted=True)
    if birth is None:
        return _ONLY_UNPROBED
    evidence = Evidence(replay, birth, recall)
    found = _origin_of(evidence)
    try:
        with Contained():  # each stage stands, whatever becomes of the next
            for better in _explained(evidence, found, is_compiled_only):
                found = better
    except KeyboardInterrupt:
        return dataclasses.replace(found, was_interrupted=True)
    return found


def _explained(evidence: Evidence, found: Finding, is_compiled_only: bool) -> Iterator[Finding]:
    """The finding, each time that more is known."""
    if is_compiled_only:
        yield (found := dataclasses.replace(found, verdict="compiled_only"))
    if not evidence.search.question.blames_libraries:  # only `is_given` is wanted
        return
    yield (
        found := dataclasses.replace(found, trail=trail.shown(evidence.birth, evidence.passage()))
    )
    for earlier in () if is_compiled_only else refiners.earlier(evidence):
        steps = _failed_step(evidence), *found.trail
        evidence = earlier
        yield (found := dataclasses.replace(_origin_of(evidence), trail=steps, is_given=False))
    assert found.origin is not None
    origin = dataclasses.replace(found.origin, layer=evidence.trace.layers.of(evidence.birth.path))
    cause = causes.decide(evidence, is_compiled_only=is_compiled_only)
    yield (found := dataclasses.replace(found, origin=origin, cause=cause))
    for sentence in hints.explain(cause, evidence):
        yield (found := dataclasses.replace(found, hint=(*found.hint, sentence)))
    yield (
        found := dataclasses.replace(found, could_be_meant=hints.could_be_meant(cause, evidence))
    )
    if cause == "overflow":
        grown = growth.follow(evidence)
        yield (found := dataclasses.replace(found, growth=grown, hint=found.hint + grown.facts))
        if loop := instability.find(evidence, grown.loops):
            onset, rate, hint = loop
            yield dataclasses.replace(found, cause="divergence", onset=onset, rate=rate, hint=hint)
            return
    fault = Fault(
        evidence, causes.decide(evidence, is_compiled_only=False) if is_compiled_only else cause
    )
    yield dataclasses.replace(found, fault=fault, hint=(*found.hint, *catalogue.advice(fault)))


def _origin_of(evidence: Evidence) -> Finding:
    birth, path = evidence.birth, evidence.input_path
    return Finding(
        verdict="input" if path else "computed",
        origin=dataclasses.replace(describe.origin(birth, path), kind=evidence.kind),
        birth=birth,
        is_given=evidence.is_only_passed_on if path else birth.written,
        is_copied=evidence.is_only_passed_on,
    )


def _failed_step(evidence: Evidence) -> TrailStep:
    """When the origin moves further back, the operation that failed opens the trail."""
    op, frame = evidence.op, evidence.op.site.user_frame or Frame()
    return TrailStep(primitive=op.name, kind=evidence.kind, file=frame.file, line=frame.line)
