"""From a failed call to a verdict: replay op by op, then compiled, and say what they show."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nanguard._arrays.screening import Selection, undisturbed
from nanguard._diagnosis import hints, kernels, origin
from nanguard._diagnosis.budget import Budget, OutOfTime
from nanguard._diagnosis.passes import Birth
from nanguard._diagnosis.search import ReturnsConstant, Search
from nanguard._diagnosis.tagger import Targets
from nanguard._errors import CannotReplay
from nanguard._failure import Replay
from nanguard._program.interpreter import evaluate
from nanguard._program.ir import Op, Program, Var
from nanguard._program.trace import Trace
from nanguard._trouble import Contained
from nanguard.report import Origin, TrailStep


@dataclasses.dataclass(frozen=True)
class Finding:
    """The part of a report that diagnosis fills in, and the birth with its arrays."""

    verdict: str = "undiagnosed"
    reason: str | None = None
    origin: Origin | None = None
    trail: tuple[TrailStep, ...] = ()
    hint: str | None = None
    birth: Birth | None = None
    inf_was_given: bool = False  # it was written, or came in; no arithmetic made it
    was_interrupted: bool = False


_CONSTANT = Finding(
    reason="the bad value is a constant that the function returns as it is", inf_was_given=True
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


def is_finite_with(replay: Replay, selection: Selection, replacements: Mapping[str, Any]) -> bool:
    """Run the call again with some inputs replaced, by path, and no effects."""
    if replay.rerun is not None:
        return replay.rerun(replacements)
    trace = replay.trace()
    inputs = [replacements.get(path, leaf) for path, leaf in replay.inputs]
    return selection.passes(
        zip(trace.output_paths, evaluate(trace.for_replay, inputs), strict=True)
    )


def confirm_repeatable(replay: Replay, selection: Selection) -> None:
    """Raise if the step is finite when it runs again."""
    if not replay.inputs_are_exact and is_finite_with(replay, selection, {}):
        raise CannotReplay(
            "the donated inputs could not be rebuilt exactly, and the step is finite on the "
            "rebuilt ones. Pass keep_inputs=True"
        )
    if replay.inputs_are_exact and replay.rerun is not None and replay.rerun({}):
        raise NotReproducible(
            f"the same step on the same inputs was finite when run again on {replay.devices}"
        )


def blame(replay: Replay, targets: Targets, selection: Selection, budget: Budget) -> Finding:
    """Find what made the targets bad."""
    if not targets:
        return _CONSTANT
    trace = replay.trace()
    legal_inf = [selection.allows_inf(path) for path in trace.input_paths]
    search = Search(trace.for_replay, replay.values, legal_inf, targets, budget)
    try:
        if birth := search.run(compiled=False):
            return _finding(trace, search, birth)
        op_by_op_fails = search.reached_target
        confirm_repeatable(replay, selection)
        birth = search.run(compiled=True) or _with_fused_products(search)
    except ReturnsConstant:
        return _CONSTANT
    except OutOfTime as error:
        raise CannotReplay(f"{error}{origin.describe_focus(search.focus)}") from None
    except KeyboardInterrupt:
        narrowed = origin.describe_focus(search.focus)
        return Finding(reason=f"diagnosis was interrupted{narrowed}", was_interrupted=True)
    if birth:
        return dataclasses.replace(_finding(trace, search, birth), verdict="compiled_only")
    if op_by_op_fails:
        raise CannotReplay("the replays of this step disagree with each other")
    if not trace.compiled:
        raise CannotReplay(
            "a replay is finite: the function may use numpy, host randomness or outside state"
        )
    reason = "the step fails each time, but is finite op by op and when compiled with probes"
    return Finding(verdict="compiled_only", reason=reason)


def _with_fused_products(search: Search) -> Birth | None:
    """A probe on a product keeps it out of a fused multiply-add, so try without those."""
    birth = search.run(compiled=True, unprobed=("mul", "square", "integer_pow", "neg"))
    if birth is None:
        return None
    values = origin.operand_values(birth)
    # With a bad operand, the real birth was at a product.
    is_birth = np.isfinite(values).all() if values else all(map(kernels.is_finite, birth.operands))
    return birth if is_birth else None


def _finding(trace: Trace, search: Search, birth: Birth) -> Finding:
    source = birth.path[-1]
    trail = origin.trail(search.program, birth, search.targets)
    if isinstance(source, Var):
        found = origin.describe(birth, trace.input_paths[search.program.inputs.index(source)])
        passed_on = origin.is_only_passed_on(search.program, birth, search.targets)
        return Finding("input", None, found, trail, hints.for_input(found), birth, passed_on)
    assert isinstance(source, Op)
    found = origin.describe(birth, None)
    hint = hints.for_constant(found) if birth.written else None
    if not birth.written:
        with Contained():
            differentiated = _differentiated(trace.for_replay, source)
            values = origin.operand_values(birth)
            hint = hints.for_operation(found, values, birth.result.dtype, differentiated)
    return Finding("computed", None, found, trail, hint, birth, birth.written)


def _differentiated(program: Program, source: Op) -> frozenset[str]:
    """The primitives whose derivative a backward operation belongs to."""
    if not source.backward:
        return frozenset()
    forward = [op for op in program.walk() if not op.backward]
    exact = [op for op in forward if op.site.calls == source.site.calls]
    same_call = exact or [op for op in forward if op.site.user_calls == source.site.user_calls]
    return frozenset(op.name for op in same_call)
