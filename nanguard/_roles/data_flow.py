"""What a step's program shows about its leaves, whatever they are called."""

from collections.abc import Collection, Iterable

import numpy as np

from nanguard._arrays.predicates import is_inexact
from nanguard._program.ir import Atom, Loop, Program
from nanguard._program.trace import Trace

_COPYING = ("convert_element_type", "copy", "stop_gradient")


def schedules(trace: Trace) -> frozenset[str]:
    """The outputs that say nothing of the weights: no float input feeds them, or they copy one.

    There are none if the function has no float inputs, and so keeps its weights elsewhere.
    """
    program = trace.for_replay
    copies: set[Atom] = {var for var in program.inputs if is_inexact(var.aval)}
    computed: set[Atom] = set()
    for op in program.ops:
        if op.name in _COPYING and op.inputs[0] in copies:
            copies.update(op.outputs)
        elif any(atom in copies or atom in computed for atom in op.inputs):
            computed.update(op.outputs)
    outputs = trace.visible(program.outputs)
    return frozenset(path for path, atom in outputs if copies and atom not in computed)


def inputs_of(primitives: Collection[str], trace: Trace) -> frozenset[str]:
    """The uint32 inputs whose bits reach one of these random primitives."""
    bits = _bits_into(primitives, trace.for_replay, ())
    inputs = zip(trace.input_paths, trace.for_replay.inputs, strict=True)
    return frozenset(path for path, var in inputs if var in bits)


def _bits_into(primitives: Collection[str], program: Program, outputs: Iterable[Atom]) -> set[Atom]:
    """The values that reach them, given the `outputs` that are known to."""
    bits = set(outputs)
    for op in reversed(program.ops):
        for inner in [op.body] if isinstance(op, Loop) else op.programs:
            pairs = zip(inner.outputs, op.outputs, strict=True)
            found = _bits_into(primitives, inner, (own for own, outer in pairs if outer in bits))
            operands = zip(reversed(inner.inputs), reversed(op.inputs), strict=False)
            bits.update(outer for own, outer in operands if own in found)
        if op.name in primitives or not (op.programs or bits.isdisjoint(op.outputs)):
            bits.update(x for x in op.inputs if getattr(x.aval, "dtype", None) == np.uint32)
    return bits
