"""Tells the backward pass from the forward pass.

JAX tags only transposed equations. A derivative's residual, such as `0.5 / sqrt(x)`, has no tag,
yet users think of it as backward. So an operation is backward work if it is used, and every path
from it leads into a transposed one. Dead code counts as a path: under `jax.grad` the loss is dead.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from nanguard._program.ir import Atom, Loop, Op, Program


def mark_backward(program: Program) -> None:
    _mark(program, [True] * len(program.outputs))
    ops = list(program.walk())
    forward = {(op.name, op.site.calls) for op in ops if not op.backward}
    for op in ops:  # what `jax.checkpoint` computes again feeds only the backward pass
        if op.site.recomputed and (op.name, op.site.calls) in forward:
            op.backward = False


def _mark(program: Program, forward_outputs: Sequence[bool]) -> list[bool]:
    """Mark the operations, and return which inputs feed forward work."""
    used: set[Atom] = set(program.outputs)
    forward = {atom for atom, flag in zip(program.outputs, forward_outputs, strict=True) if flag}
    forward.update(_differentiated_values(program.ops))
    for op in reversed(program.ops):
        live = any(var in used for var in op.outputs)
        flags = [var in forward or var not in used for var in op.outputs]
        op.backward = op.site.transposed or (live and forward.isdisjoint(op.outputs))
        for var, flag in zip(op.outputs, flags, strict=True):
            var.residual = not (flag or op.site.transposed)
        feeds = _mark_inside(op, flags) if op.programs else [not op.backward] * len(op.inputs)
        forward.update(atom for atom, flag in zip(op.inputs, feeds, strict=True) if flag)
        used.update(op.inputs)
    return [var in forward for var in program.inputs]


def _differentiated_values(ops: Sequence[Op]) -> Iterator[Atom]:
    """A loss that its own derivative reads, as `sqrt`'s does, is not dead; yet it is forward work.

    A backward pass starts at the loss's call site, and there the loss came before its residuals.
    """
    first_of_run: dict[Any, Op] = {}
    for previous, op in itertools.pairwise([None, *ops]):
        assert op is not None
        if not op.site.transposed:
            if previous is None or previous.site.calls != op.site.calls:
                first_of_run[op.site.calls] = op
        elif previous is not None and not previous.site.transposed:
            loss = first_of_run.get(op.site.calls)
            if loss is not None and not (loss.programs or loss.site.recomputed):
                yield from loss.outputs


def _mark_inside(op: Op, flags: list[bool]) -> list[bool]:
    if not isinstance(op, Loop):
        feeds = [
            any(column) for column in zip(*(_mark(p, flags) for p in op.programs), strict=True)
        ]
        return [not op.site.transposed] * (len(op.inputs) - len(feeds)) + feeds
    tested = _mark(op.test, [True])[op.test_consts :] if op.test else []
    while True:  # a carry is forward work if a later iteration uses it so
        feeds = _mark(op.body, flags)
        for i in (i for i, flag in enumerate(tested) if flag and not op.site.transposed):
            feeds[op.body_consts + i] = True
        carried = feeds[op.body_consts :][: op.carried]
        widened = [flag or (i < op.carried and carried[i]) for i, flag in enumerate(flags)]
        if widened == flags:
            return [not op.site.transposed] * op.test_consts + feeds
        flags = widened
