"""Puts a skip into the compiled step, so that a bad state never leaves it.

Choosing between the old state and the new needs room for both. But most of an optimiser is its
*tail*: elementwise operations from the old state and the gradients to the new state. A donating
step computes the tail twice: for the screen, without storing it, and then in place if that passed.
"""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nanguard._compat import jaxprs
from nanguard._program.interpreter import evaluate
from nanguard._program.ir import Atom, Op, Program, Var
from nanguard._program.trace import Trace
from nanguard._roles import Roles

_ELEMENTWISE = frozenset(
    """abs add add_any clamp convert_element_type copy div eq exp ge gt integer_pow le lt max min
    mul ne neg pow rsqrt select_n sign sqrt square stop_gradient sub""".split()  # noqa: SIM905
)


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


def tail_of(program: Program, wanted: Iterable[int]) -> tuple[Program, list[int]]:
    """The tail of those outputs, and the ones that have any. It starts from values inside."""
    roots, ends = _candidates(program)
    positions = [i for i in wanted if program.outputs[i] in ends]
    outputs = [program.outputs[i] for i in positions]
    needed: dict[Atom, None] = dict.fromkeys(outputs)
    ops: collections.deque[Op] = collections.deque()
    for op in reversed(program.ops):
        if op.outputs and op.outputs[0] in roots and op.outputs[0] in needed:
            ops.appendleft(op)
            needed |= dict.fromkeys(op.inputs)
    inputs = [atom for atom in needed if isinstance(atom, Var) and atom not in roots]
    return Program(inputs, list(ops), outputs), positions


def _candidates(program: Program) -> tuple[dict[Atom, frozenset[Atom]], set[Atom]]:
    """The values that a tail may hold, each with the large arrays that it comes from; and its ends.

    An operation is taken in only if that makes no more large arrays wait for the screen.
    """
    arguments = set(program.inputs)
    read_elsewhere = {x for op in program.ops if not _is_elementwise(op) for x in op.inputs}
    roots: dict[Atom, frozenset[Atom]] = {}
    # Run twice, XLA might pair other products and sums in these.
    rounds_differently: set[Atom] = set()
    for op in filter(_is_elementwise, program.ops):
        variables, (result,) = [x for x in op.inputs if isinstance(x, Var)], op.outputs
        if not result.aval.shape and any(x not in roots for x in variables):
            continue  # of scalars it takes only constants, which XLA folds into their users
        found = frozenset().union(*(roots.get(x, {x}) for x in variables if x.aval.shape))
        is_of_state = not arguments.isdisjoint(found)
        if is_of_state or len(found) <= 1:
            roots[result] = found
            if (is_of_state and result in read_elsewhere) or not rounds_differently.isdisjoint(
                variables
            ):
                rounds_differently.add(result)
        elif op.name in ("mul", "div"):
            rounds_differently.add(result)
    for op in reversed(program.ops):
        if op.outputs and op.outputs[0] in rounds_differently:
            rounds_differently.update(
                x for x in op.inputs if not arguments.isdisjoint(roots.get(x, ()))
            )
    return roots, {x for x in roots if x.aval.shape} - rounds_differently


def _is_elementwise(op: Op) -> bool:
    is_fill = op.name == "broadcast_in_dim" and not op.inputs[0].aval.shape
    if op.substitute is not None or not (is_fill or op.name in _ELEMENTWISE):
        return False
    # XLA rounds narrow floats only where it stores them, so a second run could give other bits.
    types = [atom.aval.dtype for atom in (*op.inputs, *op.outputs)]
    return all(t == jnp.bool_ or t.itemsize >= 4 for t in types)


def run_unless(
    failed: jax.Array, tail: Program, operands: Sequence[Any], old: Sequence[Any]
) -> list[Any]:
    """The tail's outputs; or if the step failed, the `old` values."""

    def selecting() -> list[Any]:
        # Or XLA would see that it has computed the tail already, and store that.
        flag, again = lax.optimization_barrier((failed, operands))
        return [choose(flag, *pair) for pair in zip(old, evaluate(tail, again), strict=True)]

    def branching() -> list[Any]:
        return lax.cond(failed, lambda: list(old), lambda: evaluate(tail, operands))

    # On an accelerator the host would wait for a branch. On CPU a select is not done in place.
    return lax.platform_dependent(cpu=branching, default=selecting)


def overwrite_if(failed: jax.Array, old: Sequence[Any], new: Sequence[Any]) -> list[Any]:
    """For a step that does not donate, and so has room for both."""

    def looping() -> list[Any]:  # runs once or never, and unlike a branch copies nothing if never
        done = jnp.asarray(False), list(old)
        return lax.while_loop(lambda carry: carry[0], lambda _: done, (failed, list(new)))[1]

    def selecting() -> list[Any]:
        return [choose(failed, *pair) for pair in zip(old, new, strict=True)]

    if any(jax.typeof(x).memory_space != jax.memory.Space.Device for x in new):
        return selecting()
    return lax.platform_dependent(cpu=looping, default=selecting)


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
