"""Describes a birth in the report's terms: its origin."""

import dataclasses
import itertools
import math

from nanguard._arrays import statistics
from nanguard._diagnosis.origin.birth import Birth, element_of
from nanguard._execution.executor import Path
from nanguard._program import source_lines
from nanguard._program.ir import Const, Loop, Op
from nanguard._render import strict_json, text
from nanguard.report import Frame, LibraryFrame, Origin


def origin(birth: Birth, input_path: str | None) -> Origin:
    kind, value = birth.kind, str(element_of(birth.result, birth.index))
    result = statistics.summarize_leaf(input_path or "result", birth.result)
    op = birth.path[-1]
    if not isinstance(op, Op):
        return Origin(kind=kind, input=input_path, index=birth.index, result=result, value=value)
    frame = op.site.user_frame
    operands = [(f"operand[{i}]", operand) for i, operand in enumerate(birth.operands)]
    iterations, grid_index = _loop_positions(birth.path)
    return Origin(
        kind=kind,
        primitive=op.name,
        phase="backward" if op.backward else "forward",
        file=frame.file if frame else None,
        line=frame.line if frame else None,
        source=source_lines.source_line(frame) if frame else None,
        stack=op.site.stack,
        scope=op.site.scope,
        iterations=iterations,
        index=birth.index,
        grid_index=grid_index,
        operands=tuple(statistics.summarize_leaf(*operand) for operand in operands),
        result=result,
        values=tuple(strict_json.strict(birth.operand_values())),
        value=value,
        inside=op.site.inside,
    )


def called_from(origin: Origin | None, caller: Frame | None) -> Origin | None:
    """A library's own jit has no line of the user's in it, so the origin moves to the call."""
    if not (origin and caller and origin.file and source_lines.is_installed_file(origin.file)):
        return origin
    own = next(x for x in reversed(origin.stack) if (x.file, x.line) == (origin.file, origin.line))
    return dataclasses.replace(
        origin,
        file=caller.file,
        line=caller.line,
        source=source_lines.source_line(caller),
        stack=(caller, *origin.stack),
        inside=LibraryFrame(**dataclasses.asdict(own), source=origin.source),
    )


def place(source: Op | Const) -> str:
    """The user's line, and the library's if it is not JAX."""
    frame, inside = source.site.user_frame or Frame(), source.site.inside
    line = text.place(frame.file, frame.line)
    if inside is None or source_lines.is_jax_file(inside.file):
        return line
    return f"{line} (inside {text.place(inside.file, inside.line)})"


def focus(path: Path) -> str:
    """Say how far a search that was cut short had come."""
    ops = [step for step in path if isinstance(step, Op)]
    if not ops:
        return ""
    frame = ops[-1].site.user_frame or Frame()
    iterations = _loop_positions(path)[0]
    where = f", loop iteration {' > '.join(map(str, iterations))}" if iterations else ""
    return f"; it had got as far as {ops[-1].name} at {text.place(frame.file, frame.line)}{where}"


def _loop_positions(path: Path) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    iterations, grid_index = [], None
    for step, count in itertools.pairwise(path):
        if not (isinstance(step, Loop) and isinstance(count, int)):
            continue
        if step.grid is None:
            iterations.append(step.position(count))
        elif all(isinstance(size, int) for size in step.grid):
            grid_index = statistics.unravel(count % math.prod(step.grid), step.grid)
    return tuple(iterations), grid_index
