"""Puts a skip into the compiled step, so that a bad state never leaves it.

Choosing between the old state and the new needs room for both. But most of an optimiser is its
*tail*: elementwise operations from the old state and the gradients to the new state. A donating
step computes the tail twice: for the screen, without storing it, and then in place if that passed.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nanguard._compat import jaxprs, platforms
from nanguard._program.interpreter import evaluate
from nanguard._program.ir import Program
from nanguard._program.trace import Trace
from nanguard._roles import Roles


@dataclasses.dataclass(frozen=True)
class Skip:
    """Where one program's state comes in and goes out.

    Attributes:
        old: What each output of the state becomes in a skip, by its position among the outputs.
        held_back: For each output that is then the very input, that input's position.
    """

    old: Mapping[int, Any]
    held_back: Mapping[int, int]


def find(trace: Trace, roles: Roles, inputs: Sequence[Any], outputs: Sequence[Any]) -> Skip:
    """Refs count as values."""
    ins, pairs = dict(zip(trace.input_paths, inputs, strict=True)), roles.state
    old = roles.restored(ins, dict(trace.visible(outputs)), lambda: trace)
    unmoved = roles.held_back(lambda: trace)
    sources = {path: i for i, path in enumerate(trace.input_paths)}
    places = [(i, path) for i, path in enumerate(trace.output_paths) if path and path in old]
    return Skip(
        old={i: _placed_like(outputs[i], old[path]) for i, path in places},
        held_back={i: sources[pairs[path]] for i, path in places if pairs[path] in unmoved},
    )


def run_unless(failed: jax.Array, tail: Program, operands: list[Any], old: list[Any]) -> list[Any]:
    """The tail's outputs; or if the step failed, the `old` values."""

    def selecting(failed: jax.Array, old: list[Any], operands: list[Any]) -> list[Any]:
        # Or XLA would see that it has computed the tail already, and store that.
        flag, again = lax.optimization_barrier((failed, operands))
        return _selecting(flag, old, evaluate(tail, again))

    def branching(failed: jax.Array, old: list[Any], operands: list[Any]) -> list[Any]:
        return lax.cond(failed, lambda: old, lambda: evaluate(tail, operands))

    # On an accelerator the host would wait for a branch. On CPU a select is not done in place.
    types = [x.aval for x in tail.outputs]
    return platforms.at_lowering(  # type: ignore[no-any-return]
        failed, old, operands, like=types, cpu=branching, default=selecting
    )


def overwrite_if(failed: jax.Array, old: list[Any], new: list[Any]) -> list[Any]:
    """For a step that does not donate, and so has room for both."""
    types = list(map(jax.typeof, new))
    if any(x.memory_space != jax.memory.Space.Device for x in types):
        return _selecting(failed, old, new)
    return platforms.at_lowering(failed, old, new, like=types, cpu=_looping, default=_selecting)  # type: ignore[no-any-return]


def _looping(failed: jax.Array, old: list[Any], new: list[Any]) -> list[Any]:
    """Runs once or never, and unlike a branch copies nothing if never."""
    done = jnp.asarray(False), old
    return lax.while_loop(lambda carry: carry[0], lambda _: done, (failed, new))[1]


def _selecting(failed: jax.Array, old: list[Any], new: list[Any]) -> list[Any]:
    return [choose(failed, *pair) for pair in zip(old, new, strict=True)]


def choose(failed: jax.Array, old: Any, new: Any) -> Any:
    space = jax.typeof(new).memory_space
    if space == jax.memory.Space.Device:
        return lax.select(failed, old, new)
    return jax.device_put(
        lax.select(failed, *jax.device_put((old, new), jax.memory.Space.Device)), space
    )


def _placed_like(new: Any, old: Any) -> Any:
    """A first state may lie elsewhere than the step leaves it, and may not be weakly typed."""
    want, has = jax.typeof(new), jax.typeof(old)
    if want.memory_space != has.memory_space:
        old = jax.device_put(old, want.memory_space)
    if want.sharding != has.sharding and want.sharding.mesh.explicit_axes:
        old = jax.reshard(old, want.sharding)
    return jaxprs.weakly_typed(old) if want.weak_type and not has.weak_type else old
