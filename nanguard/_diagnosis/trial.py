"""Runs the failed call again with one thing changed, and with no effects."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from nanguard._arrays import screening
from nanguard._arrays.scalars import Spike
from nanguard._arrays.screening import Selection
from nanguard._compat import jits
from nanguard._errors import CannotReplay
from nanguard._execution.executor import Executor, Session
from nanguard._failure import Replay
from nanguard._program.interpreter import Interpreter, Tagged


class NotReproducible(CannotReplay):
    """The same program on the same inputs was finite the second time."""


@dataclasses.dataclass(frozen=True)
class Trial:
    """Any experiment on the whole step. `inputs` replace some of the call's, by path."""

    replay: Replay
    selection: Selection
    session: Session

    def is_finite(self, inputs: Mapping[str, Any]) -> bool:
        self.session.budget.check()
        if self.replay.rerun is not None:  # the very executable that failed
            return screening.is_finite(self.replay.rerun(inputs))
        return self.selection.passes(self._outputs(inputs))

    def spiking_scalar(self, spike: Spike, inputs: Mapping[str, Any]) -> float:
        self.session.budget.check()
        if self.replay.rerun is not None:
            return spike.scalars.values(self.replay.rerun(inputs))[spike.position]
        return float(np.mean(dict(self._outputs(inputs))[spike.path]))

    def confirm_repeatable(self) -> None:
        """Raise if the step is finite when it runs again."""
        replay = self.replay
        if not replay.inputs_are_exact and self.is_finite({}):
            raise CannotReplay(
                "the donated inputs could not be rebuilt exactly, and the step is finite on the "
                "rebuilt ones. Pass keep_inputs=True"
            )
        if replay.inputs_are_exact and replay.rerun is not None and self.is_finite({}):
            raise NotReproducible(
                f"the same step on the same inputs was finite when run again on {replay.devices}"
            )

    def is_finite_in(self, arithmetic: Interpreter) -> bool:
        """The step is compiled again, as this interpreter computes it."""
        trace = self.replay.trace()
        self.session.budget.check(ahead=trace.for_replay.size * arithmetic.seconds_to_compile)

        def screen(inputs: list[Any]) -> Any:
            outputs = arithmetic.run(trace.for_replay, [Tagged(x) for x in inputs])
            return self.selection.screen(trace.visible([x.value for x in outputs]))

        return screening.passes([jits.plain_jit(screen)(self.replay.values)])

    def _outputs(self, inputs: Mapping[str, Any]) -> list[tuple[str, Any]]:
        trace = self.replay.trace()
        values = [inputs.get(path, leaf) for path, leaf in self.replay.inputs]
        return trace.visible(Executor(self.session).execute(trace.for_replay, values))
