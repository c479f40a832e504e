"""What a step's program shows about its leaves, whatever they are called."""

from nanguard._arrays.predicates import is_inexact
from nanguard._program.ir import Atom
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
