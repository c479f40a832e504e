"""What the compiler makes of an operation's neighbourhood.

XLA keeps excess precision, fuses multiply-adds and rewrites `log(exp(x))`. So an operation can be
bad on its own and healthy in the compiled step, or the other way round.
"""

from typing import Any

from nanguard._arrays.predicates import is_inexact
from nanguard._compat import jits
from nanguard._diagnosis.origin import op_by_op
from nanguard._diagnosis.origin.birth import Birth
from nanguard._diagnosis.origin.recall import Recall
from nanguard._diagnosis.origin.search import Search
from nanguard._execution import kernels
from nanguard._execution.executor import Path
from nanguard._program.interpreter import Interpreter, evaluate
from nanguard._program.ir import Atom, Mapped, Op, Program, Var

_OPS_BEFORE = 16
_OPS_AFTER = 8
_SMALL = 4096  # elements


def may_vanish(recall: Recall, birth: Birth) -> bool:
    """Whether the bad value is gone when the operations around it are compiled together."""
    *context, source = birth.path
    if not isinstance(source, Op) or any(isinstance(step, Mapped) for step in context):
        return False  # a `shard_map` is always replayed compiled
    program = recall.program(tuple(context))
    if source.outputs[0] not in program.makers:  # it stands in a loop's test
        return False
    after = _after(program, source, birth)
    near = {*_before(program, source), *after}
    if len(near) == 1:
        return False
    ops = [op for op in program.ops if op in near]
    read = (atom for op in ops for atom in op.inputs if isinstance(atom, Var))
    inputs = list(dict.fromkeys(var for var in read if program.makers.get(var) not in near))
    result = after[-1].outputs[birth.position if after[-1] is source else 0]
    part = Program(inputs, ops, [result])
    values = recall.values(tuple(context), inputs)
    return op_by_op.is_finite(jits.plain_jit(lambda xs: evaluate(part, xs))(values)[0])


def failing_operands(search: Search) -> dict[tuple[Path, Var], Any]:
    """The finite operands on which small operations fail when they are compiled, as `pinned`.

    This compiles only what feeds those operations, and with no tags.
    """
    edges = [
        op
        for op in search.program.ops
        if op.record.has_edge and all(x.aval.size <= _SMALL for x in (*op.inputs, *op.outputs))
    ]
    atoms = (atom for op in edges for atom in (*op.inputs, *op.outputs))
    wanted = list(dict.fromkeys(atom for atom in atoms if isinstance(atom, Var)))
    part = search.program.slice((), wanted)
    search.session.budget.check(ahead=part.size * Interpreter.seconds_to_compile)
    found = jits.plain_jit(lambda xs: evaluate(part, xs))(list(search.inputs))
    values = dict(zip(wanted, map(kernels.on_host, found), strict=True))
    bad = {var for var, x in values.items() if is_inexact(x) and not op_by_op.is_finite(x)}
    failing = (op for op in edges if bad.isdisjoint(op.inputs) and not bad.isdisjoint(op.outputs))
    return {((), x): values[x] for op in failing for x in op.inputs if isinstance(x, Var)}


def _before(program: Program, source: Op) -> list[Op]:
    found = [source]
    for op in found:  # it grows meanwhile
        for maker in (program.makers.get(atom) for atom in op.inputs):
            if maker and _fuses(maker) and maker not in found and len(found) <= _OPS_BEFORE:
                found.append(maker)
    return found


def _after(program: Program, source: Op, birth: Birth) -> list[Op]:
    """The source, and the run of operations that alone carry its bad values on."""
    found = [source]
    result: Atom = source.outputs[birth.position]
    while len(found) <= _OPS_AFTER and result not in program.outputs:
        readers = [op for op in program.ops if result in op.inputs]
        if len(readers) != 1 or not _fuses(readers[0]):
            break
        result = readers[0].outputs[0]
        if result not in birth.carriers or not is_inexact(result.aval):
            break
        found.append(readers[0])
    return found


def _fuses(op: Op) -> bool:
    is_cheap = op.record.is_elementwise or op.record.only_moves_data
    return is_cheap and not op.programs and len(op.outputs) == 1
