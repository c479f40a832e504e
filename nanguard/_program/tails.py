"""Finds a step's *tail*: the elementwise operations from the old state and gradients to the new."""

import collections
from collections.abc import Iterable

import jax.numpy as jnp

from nanguard._program.ir import Atom, Op, Program, Var

_MOST_IN_A_KERNEL = 8
_ELEMENTWISE = frozenset(
    """abs add add_any clamp convert_element_type copy div eq exp ge gt integer_pow le lt max min
    mul ne neg pow rsqrt select_n sign sqrt square stop_gradient sub""".split()  # noqa: SIM905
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


def updates(tail: Program, positions: list[int]) -> list[list[int]]:
    """The `positions` of its outputs, in the groups that XLA computes in one kernel each.

    Those are the ones of one type that share an array, such as a weight and its moments.
    """
    leaders: dict[Atom, Atom] = {}

    def leader(atom: Atom) -> Atom:
        while (above := leaders.get(atom, atom)) is not atom:
            atom = above
        return atom

    for op in tail.ops:
        (result,) = op.outputs
        for x in op.inputs:
            if isinstance(x, Var) and x.aval.shape and x.aval.shape == result.aval.shape:
                leaders[leader(x)] = leader(result)
    groups: dict[object, list[int]] = {}
    for i, x in zip(positions, tail.outputs, strict=True):
        groups.setdefault((leader(x), x.aval), []).append(i)
    return [
        group[start : start + _MOST_IN_A_KERNEL]
        for group in groups.values()
        for start in range(0, len(group), _MOST_IN_A_KERNEL)
    ]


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
