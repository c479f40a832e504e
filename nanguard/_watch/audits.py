"""For `audit_every`: audits a call just before it runs, and tells what was found."""

from typing import Any

import jax.numpy as jnp

from nanguard._arrays.screening import undisturbed
from nanguard._audit import lines
from nanguard._audit.accuracy import Accuracy
from nanguard._audit.meter import Meter
from nanguard._audit.places import Places
from nanguard._audit.ports import Port
from nanguard._audit.result import Audit
from nanguard._execution.budget import Budget
from nanguard._execution.executor import Session
from nanguard._options import Options
from nanguard._render import audits, text
from nanguard._runners import fitting
from nanguard._runners.call import Preview
from nanguard._trouble import Contained


class Auditor:
    """Keeps what it has compiled for the latest program, since the next audit is likely its too."""

    def __init__(self, options: Options) -> None:
        self._options, self._warned = options, set[object]()
        self._places: Places | None = None
        self._loops: Any = {}

    def audit(self, preview: Preview) -> Audit | None:
        options = self._options
        with Contained(expected=Exception) as attempt, undisturbed():
            trace, arguments = preview()
            if options.from_switch and not trace.runs_user_code_or_grad:
                return None
            if self._places is None or self._places.trace is not trace:
                self._places, self._loops = Places(trace), {}
            selection, bad = fitting.selection_for(options, trace), list[Any]()
            meter = Meter(Session(Budget(options.diagnose_timeout), self._loops), self._places)

            def screen(position: int, result: Any) -> None:
                if path := trace.output_paths[position]:
                    bad.extend(selection.confirm([(path, result)]))

            meter.stream(list(map(jnp.asarray, trace.input_values(arguments))), screen)
            port = Port.of(trace.for_replay, None)
            return lines.audit_of(options.name, not bad, meter, port, Accuracy())
        if self._is_new(attempt.reason):
            message = f"{options.name} was not audited, because {attempt.reason}."
            options.emit("nanguard.warning", message, kind="not_audited")
        return None

    def tell(self, audit: Audit, step: int | None) -> None:
        options, data = self._options, audit.to_dict()
        options.emit(
            "nanguard.audit",
            f"Audit of {audit.function}: {audits.conclusion(audit)}",
            step=step,
            outputs_finite=audit.outputs_finite,
            lines=data["lines"][: audits.LINES_SHOWN],
            layers=_largest_activations(audit),
        )
        for line, fields in zip(audit.lines, data["lines"], strict=True):
            if line._overflows and audit.outputs_finite and self._is_new((line.file, line.line)):
                place = text.place(line.file, line.line) + f" in {line.layer}" * bool(line.layer)
                message = f"{options.name} overflows {line.dtype} at {place}. Its results are "
                message += "finite, and may be wrong. `nanguard.audit` says by how much."
                options.emit("nanguard.warning", message, kind="absorbed", step=step, line=fields)

    def _is_new(self, subject: object) -> bool:
        is_new = subject not in self._warned
        self._warned.add(subject)
        return is_new


def _largest_activations(audit: Audit) -> dict[str, float]:
    """In a training step, the forward lines that are not differentiated are the optimiser's."""
    forward = [line for line in audit.lines if line.phase == "forward"]
    model = [line for line in forward if line._is_differentiated] or forward
    return {audits.layer_of(x): x.absmax for x in sorted(model, key=lambda x: x.absmax)}
