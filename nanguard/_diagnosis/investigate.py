"""From a call that failed the screen to its report."""

import contextlib
from collections.abc import Sequence
from typing import Any

from nanguard import _compat
from nanguard._arrays import statistics
from nanguard._diagnosis import exhibits, hints, what_ifs
from nanguard._diagnosis.blame import Finding, blame, explain, undisturbed
from nanguard._diagnosis.budget import Budget
from nanguard._diagnosis.tagger import Targets
from nanguard._errors import CannotReplay
from nanguard._inline import staging
from nanguard._options import Options
from nanguard._program import boundaries, probes
from nanguard._program.ir import Var
from nanguard._reporting import new_report
from nanguard._runners.call import Call
from nanguard.report import ArraySummary, Report, WhatIf

_INEXACT = (
    " The donated inputs were rebuilt by running earlier steps again, which gave slightly "
    "different numbers; keep_inputs=True keeps the exact ones."
)


class Investigation:
    """`arrays` and `context` start as what the outputs show; a failed boundary replaces them."""

    def __init__(
        self, fn: Any, call: Call, options: Options, arrays: tuple[ArraySummary, ...]
    ) -> None:
        self.fn, self.call, self.options, self.arrays = fn, call, options, arrays
        self.context = call.boundary_failure() or ""
        self.finding = Finding()
        self.tried: list[WhatIf] = []

    def run(self, step: int | None) -> Report:
        with Budget(self.options.diagnose_timeout).announced(str(self.options.name)):
            self.finding = explain(self._find)
        finding = self.finding
        return new_report(
            function=self.options.name,
            step=step,
            context=staging.join_context(self.context, self.call.note),
            arrays=self.arrays,
            origin=finding.origin,
            trail=finding.trail,
            verdict=finding.verdict,
            reason=finding.reason,
            hint=self._hint().strip() or None,
            what_ifs=tuple(self.tried),
            _exhibits=self._exhibits(),
        )

    def inf_was_given(self) -> Finding | None:
        """The finding, if the arrays hold only an Inf that no arithmetic made."""
        budget = Budget(self.options.diagnose_timeout)
        finding = explain(lambda: self._blame(self._output_targets(), budget))
        return finding if finding.inf_was_given else None

    def _find(self) -> Finding:
        self.call.inputs()  # rewinding also saves the user's state, so the timeout starts after it
        budget = Budget(self.options.diagnose_timeout)
        if self.call.boundary_failure() is not None:
            return self._find_at_boundary(budget)
        if not self.arrays:
            self.call.confirm_repeatable()
            raise CannotReplay("the outputs were donated before the screen was read")
        finding = self._blame(self._output_targets(), budget)
        self.tried = what_ifs.run(self.fn, self.call, finding, budget)
        return finding

    def _blame(self, targets: Targets, budget: Budget) -> Finding:
        inputs = [leaf for _, leaf in self.call.inputs()]
        confirm = self.call.confirm_repeatable
        return blame(self.call.trace(), inputs, targets, self.options.selection, budget, confirm)

    def _output_targets(self) -> Targets:
        trace, bad = self.call.trace(), {array.path for array in self.arrays}
        if bad.isdisjoint(trace.output_paths):
            raise CannotReplay("the bad value is not one that JAX computed")
        return {
            atom: self.options.selection.allows_inf(path)
            for path, atom in zip(trace.output_paths, trace.for_replay.outputs, strict=True)
            if path in bad and isinstance(atom, Var)
        }

    def _find_at_boundary(self, budget: Budget) -> Finding:
        trace, selection = self.call.trace(), self.options.selection
        found = boundaries.find(trace.for_replay, self.options.at, trace.input_paths, selection)
        budget.check()
        first = int(self._probe(found, None)[0])
        if first == probes.NONE_FAILED:
            self.call.confirm_repeatable()
            raise CannotReplay("the boundary does not fail in a replay")
        boundary = found[first]
        values = self._probe(found, boundary)[1]
        if boundary.check is None:
            self.context = boundary.context
            self.arrays = (statistics.summarize_leaf(boundary.path, values[0]),)
            return self._blame(
                dict.fromkeys(_variables(boundary.atoms), selection.allow_inf is True), budget
            )
        check = boundary.check.params["check"]
        evidence = check.evidence(boundary.check.params["lanes"], values)
        self.context = staging.join_context(check.context, evidence.note)
        self.arrays = evidence.arrays
        if check.describe is not None:
            return Finding(verdict="assertion", reason=check.describe(evidence))
        if not self.arrays:
            raise CannotReplay("an inner watch's boundary failed. Give at= to the outermost watch")
        bad = {array.path for array in self.arrays}
        named = zip(check.paths, boundary.atoms[1:], strict=True)
        targets = {
            x: check.selection.allows_inf(p) for p, x in named if p in bad and isinstance(x, Var)
        }
        return self._blame(targets, budget)

    def _probe(self, found: list[boundaries.Boundary], capture: Any) -> tuple[Any, list[Any]]:
        trace = self.call.trace()

        def run(inputs: list[Any]) -> tuple[Any, list[Any]]:
            paths, selection = trace.input_paths, self.options.selection
            return probes.run(trace.for_replay, found, inputs, paths, selection, capture)[1:]

        inputs = [leaf for _, leaf in self.call.inputs()]
        return _compat.plain_jit(run)(inputs) if trace.compiled else run(inputs)

    def _exhibits(self) -> dict[str, Any]:
        origin, birth = self.finding.origin, self.finding.birth
        with contextlib.suppress(Exception), undisturbed():  # the report is whole without them
            if origin and birth:
                return exhibits.collect(origin, birth.result)
        return {}

    def _hint(self) -> str:
        hint = self.finding.hint or ""
        paths = [array.path for array in self.arrays]
        only_inf = self.arrays and not any(array.nan for array in self.arrays)
        if self.finding.inf_was_given and only_inf and not self.context:
            hint += hints.for_legal_inf(paths)
        if self.finding.origin is not None and not self.call.inputs_are_exact:
            hint += _INEXACT
        if self.options.from_switch:
            leaves = f' or NANGUARD_IGNORE="{",".join(paths)}"' if 0 < len(paths) <= 3 else ""
            hint += f' To silence this report, set NANGUARD_EXCLUDE="{self.options.name}"{leaves}.'
        return hint


def _variables(atoms: Sequence[Any]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]
