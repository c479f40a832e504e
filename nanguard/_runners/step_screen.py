"""The screen that is compiled into a step, which differs between a CPU and an accelerator."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr

from nanguard._arrays import reductions, scalars, screening
from nanguard._arrays.reductions import Condition, Updates
from nanguard._compat import platforms
from nanguard._program import build, tails


@dataclasses.dataclass(frozen=True)
class StepScreen:
    """What to screen, by position among the step's outputs.

    Attributes:
        checks: For each output that counts at all.
        carried: The scalars that ride with the screen, and `carried_at` their positions.
        unstored: The updates that a skip will compute again, once it knows that they pass.
    """

    jaxpr: ClosedJaxpr
    checks: Mapping[int, Condition]
    carried: scalars.Scalars
    carried_at: Sequence[int]
    unstored: Updates

    def of(self, outputs: Sequence[Any], limits: jax.Array | None) -> jax.Array:
        arrays = {i: outputs[i] for i in (*self.checks, *self.carried_at)}
        screen_type = jax.typeof(jnp.zeros(screening.TRIPPED.size + self.carried.words, jnp.uint32))
        return platforms.at_lowering(  # type: ignore[no-any-return]
            arrays, limits, like=screen_type, cpu=self._on_cpu, default=self._on_accelerator
        )

    def _on_cpu(self, arrays: Mapping[int, Any], limits: Any) -> jax.Array:
        """Each result has its own kernel there, so a digest would compute its update again."""
        return self._with_scalars(
            self._head(arrays, list(self.checks), digested=()), arrays, limits
        )

    def _on_accelerator(self, arrays: Mapping[int, Any], limits: Any) -> jax.Array:
        """The scalars are screened apart and joined last, which has XLA schedule them first.

        A loss that is left to the end keeps the logits alive through the whole backward pass.
        """
        apart = [i for i in self.carried_at if i in self.checks]
        rest = [i for i in self.checks if i not in apart]
        head = self._head(arrays, rest, digested=() if self.unstored else self._updates(rest))
        again = lax.optimization_barrier(
            {i: arrays[i] for i in apart}
        )  # XLA favours much-used values
        own = self._with_scalars(self._head(again, apart, digested=()), arrays, limits)
        head, own = lax.optimization_barrier((head, own))
        return jnp.concatenate([head[:1] | own[:1], head[1:] + own[1:2], own[2:]])

    def _updates(self, positions: list[int]) -> Updates:
        program = build.for_execution(self.jaxpr)
        results = [i for i in positions if i < len(program.outputs)]  # the rest are Refs
        return tails.updates(*tails.tail_of(program, results))

    def _head(self, arrays: Mapping[int, Any], positions: list[int], digested: Updates) -> Any:
        parts = {i: (arrays[i], self.checks[i]) for i in positions}
        return reductions.screen_of_step(parts, digested=digested, unstored=self.unstored)

    def _with_scalars(self, head: jax.Array, arrays: Mapping[int, Any], limits: Any) -> Any:
        values = [arrays[i] for i in self.carried_at]
        return scalars.attach(head, self.carried, values, limits)
