"""Runs a step on inputs that its owner never gave it, where a `while` may not end."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from nanguard._compat import jits
from nanguard._execution import retype
from nanguard._program.interpreter import Progress, Tagged
from nanguard._program.ir import Loop, Program
from nanguard._program.trace import Trace

MOST_ITERATIONS = 1 << 17
AS_TRACED = retype.Width(0)

Runner = Callable[[Sequence[Any]], list[Any] | None]


class Bounded(retype.Widened):
    """Leaves every loop once the `while`s have made `MOST_ITERATIONS`, which `state` counts."""

    state: Any = np.int32(0)

    @property
    def was_cut(self) -> Any:
        return self.state >= MOST_ITERATIONS

    def halts(self, op: Loop) -> Any:
        return self.was_cut if op.length is None else False

    def iterate(self, op: Loop, inputs: list[Tagged], progress: Progress) -> Progress:
        self.state = self.state + np.int32(op.length is None)
        return super().iterate(op, inputs, progress)

    def merge_states(self, stacked: Any) -> None:
        self.state = jnp.max(stacked)


def has_while(program: Program) -> bool:
    return any(isinstance(op, Loop) and op.length is None for op in program.walk())


def runner(trace: Trace, width: retype.Width = AS_TRACED) -> Runner:
    """The step as a function of its inputs. It gives None if a loop had to be cut short."""
    if width == AS_TRACED and not has_while(trace.for_replay):
        return trace.run

    @jits.plain_jit
    def compiled(inputs: list[Any]) -> tuple[list[Any], Any]:
        interpreter = Bounded(width)
        outputs = interpreter.run(trace.for_replay, [Tagged(width.cast(x)) for x in inputs])
        return [x.value for x in outputs], interpreter.was_cut

    def run(inputs: Sequence[Any]) -> list[Any] | None:
        outputs, was_cut = compiled(list(inputs))
        return None if was_cut else outputs

    return run
