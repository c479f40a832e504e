"""Renders reports as text: the origin first, on one screen."""

from __future__ import annotations

import math
import os
import re
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nanguard.report import ArraySummary, Fix, Frame, GrowthStage, Origin, Report, WhatIf

_WIDTH = 100
_MARGIN = " " * 11
_ARRAYS_SHOWN = 3
_SHARDS_SHOWN = 4
KINDS = {"nan": "NaN", "inf": "Inf", "-inf": "-Inf"}
_CHOICES = {"select_n", "gather", "dynamic_slice", "dynamic_update_slice", "scatter"}
_CHOICES |= {"max", "min", "reduce_max", "reduce_min", "sort", "top_k"}
_INFIX = {"add": "+", "add_any": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "rem": "%"}
_INFIX |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


def format_report(report: Report) -> str:
    lines = [headline(report), ""]
    has_diverged = report.cause == "divergence"
    if has_diverged:
        lines += _section("Cause", f"divergence, from {onset(report)}")
        lines += _section("Hint", report.hint or "")
    if report.verdict in ("assertion", "spike"):
        lines += _section("Values", report.reason or "")
    elif report.origin is None:
        lines += _section("Origin", f"not found, because {report.reason}")
    else:
        lines += _origin_lines(report.origin, "Symptom" if has_diverged else "Origin")
    if report.verdict == "compiled_only":
        lines += _section("Verdict", "only the compiled step fails; op by op it is finite")
    if report.trail:
        lines += _section("Trail", " -> ".join(_trail_steps(report)))
    if report.growth:
        lines += _section("Growth", " -> ".join(map(growth_stage, report.growth)))
    if report.cause != "unknown" and not has_diverged:
        lines += _section("Cause", report.cause)
    if report.hint and not has_diverged:
        lines += _section("Hint", report.hint)
    for what_if in report.what_ifs:
        lines += _section("Tried", tried(what_if, report))
    for fix in report.fixes[:1]:
        lines += [
            *_section("Fix", fix_heading(fix)),
            "",
            *(f"  {x}" for x in fix.diff.splitlines()),
        ]
    if report.fix_status:
        lines += _section("Fix" * (not report.fixes), report.fix_status)
    if not has_diverged and (grown := _history(report.history)):
        lines += _section("History", grown)
    lines.append("")
    lines += [textwrap.indent(str(array), "  ") for array in report.arrays[:_ARRAYS_SHOWN]]
    if len(report.arrays) > _ARRAYS_SHOWN:
        lines.append(f"  ... and {len(report.arrays) - _ARRAYS_SHOWN} more (exc.report.arrays)")
    return "\n".join(lines).rstrip()


def headline(report: Report) -> str:
    if report.verdict == "assertion":
        kind = "Check failed"
    elif report.verdict == "spike":
        kind = "Spike"
    elif any(array.nan for array in report.arrays):
        kind = "NaN"
    else:
        kind = "Inf" if report.arrays else "NaN or Inf"
    step = "" if report.step is None else f" at step {report.step}"
    context = f" ({report.context})" if report.context else ""
    return f"{kind} in {report.function}{step}{context}"


def onset(report: Report) -> str:
    return f"{'step' if report.rate is None else 'loop iteration'} {report.onset}"


def bad_leaves(report: Report) -> str:
    """The headline, and the first few leaves that are bad."""
    leaves = [
        f"{x.path} ({x.nan} NaN, {(x.posinf or 0) + (x.neginf or 0)} Inf in {type_name(x)})"
        for x in report.arrays[:_ARRAYS_SHOWN]
    ]
    if len(report.arrays) > _ARRAYS_SHOWN:
        leaves.append(f"{len(report.arrays) - _ARRAYS_SHOWN} more")
    return f"{headline(report)}: {', '.join(leaves)}" if leaves else headline(report)


def one_line(report: Report) -> str:
    if report.cause == "divergence" and report.rate is None:
        return f"{headline(report)}: the run diverged from step {report.onset}"
    if report.verdict == "spike":
        return f"{headline(report)}: {report.reason}"
    return (
        f"{headline(report)}: {whereabouts(report.origin)}" if report.origin else headline(report)
    )


def tried(what_if: WhatIf, report: Report) -> str:
    healthy = "no spike" if report.verdict == "spike" else "finite"
    return f"{healthy if what_if.finite else 'still fails'} {what_if.change}"


def fix_heading(fix: Fix) -> str:
    return f"{fix.rule} ({'exact' if fix.is_exact else 'not exact'}). {fix.explanation}"


def growth_stage(stage: GrowthStage) -> str:
    where = f"{stage.primitive or 'a constant'} ({place(stage.file, stage.line)}"
    where += f", {stage.scope})" if stage.scope else ")"
    return f"{number(stage.absmax)} in {stage.input or where}"


def format_summary(array: ArraySummary) -> str:
    parts = (array.path, type_name(array), f"rank {array.rank}", array.residency)
    lines = ["  ".join(part for part in parts if part)]
    if array.finite is not None:
        infs = (array.posinf or 0) + (array.neginf or 0)
        counts = f"    {array.nan} NaN, {infs} Inf, {array.finite} finite"
        if array.finite:
            names = ("min", "max", "mean", "std")
            counts += ": " + "  ".join(f"{name} {number(getattr(array, name))}" for name in names)
        if array.first_bad:
            counts += f"; first bad at {list(array.first_bad)}"
        lines.append(counts)
    if array.bad_shards:
        shards = [f"{shard.device} {shard.index}" for shard in array.bad_shards[:_SHARDS_SHOWN]]
        hidden = len(array.bad_shards) - len(shards)
        lines.append(f"    bad shards: {', '.join(shards)}" + (f", {hidden} more" * bool(hidden)))
    return "\n".join(lines)


def type_name(array: Any) -> str:
    """For an array or its summary."""
    return f"{array.dtype}[{','.join(map(str, array.shape))}]"


def place(file: str | None, line: int | None) -> str:
    if not file:
        return "an unknown line"
    return f"{cell(file) or os.path.basename(file)}:{line}"


def cell(file: str) -> str | None:
    """A notebook gives each cell a file with a random name."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    kind_and_name = shell.compile.format_code_name(file) if shell else None
    return f"cell {kind_and_name[1]}" if kind_and_name else None


def library_place(frame: Frame) -> str:
    """From the package's own folder on, as many packages have a `utils.py`."""
    file = re.split(r"[/\\](?:site|dist)-packages[/\\]", frame.file)[-1]
    return f"{file}:{frame.line}"


def _section(title: str, text: str) -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=f"  {title:<9}",
        subsequent_indent=_MARGIN,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _origin_lines(origin: Origin, title: str) -> list[str]:
    lines = _section(title, whereabouts(origin))
    if origin.source:
        lines.append(f"{origin.line:>8} | {origin.source}")
    if origin.result is not None:
        lines.append(_MARGIN + culprit_element(origin, origin.result))
    if inside := origin.inside:
        lines += _section("Inside", f"{inside.function}, at {library_place(inside)}")
        lines += [f"{inside.line:>8} | {inside.source}"] if inside.source else []
    return lines


def whereabouts(origin: Origin) -> str:
    if origin.input is not None:
        return (
            f"argument {origin.input} already held {KINDS.get(value := bad_value(origin), value)}"
        )
    relation = "backward pass of" if origin.phase == "backward" else "at"
    text = f"{origin.primitive}, {relation} {place(origin.file, origin.line)}"
    if origin.scope:
        text += f" (scope {origin.scope})"
    if origin.layer and not origin.scope.startswith(origin.layer):
        text += f", in {origin.layer}"
    if origin.iterations:
        text += ", loop iteration " + " > ".join(map(str, origin.iterations))
    if origin.grid_index:
        text += f", grid index {list(origin.grid_index)}"
    return text


def bad_value(origin: Origin) -> str:
    """The culprit element. A stored report may lack it; then its counts may still give the sign."""
    if origin.value is None and origin.kind == "inf" and origin.result and origin.result.neginf:
        return "+/-inf" if origin.result.posinf else "-inf"
    return origin.value or origin.kind


def application(primitive: str | None, operands: Sequence[str], *, infix: bool) -> str:
    if infix and len(operands) == 2 and primitive in _INFIX:
        left, right = operands
        left = f"({left})" if primitive == "pow" and left.startswith("-") else left
        return f"{left} {_INFIX[primitive]} {right}"
    return f"{primitive}({', '.join(operands)})"


def culprit_element(origin: Origin, result: ArraySummary) -> str:
    values: Sequence[str] = [number(value) for value in origin.values]
    if origin.input is not None:
        text = bad_value(origin)
    else:
        operands = values or [type_name(operand) for operand in origin.operands[:4]]
        text = (
            f"{application(origin.primitive, operands, infix=bool(values))} = {bad_value(origin)}"
        )
    if not result.shape:
        return f"{text} in {result.dtype}"
    if "int" in result.dtype:  # a wrap
        return f"{text} at {list(origin.index)} of {type_name(result)}"
    size = math.prod(result.shape)
    bad = size - (result.finite or 0)
    return f"{text} at {list(origin.index)}; {bad} of {size} elements of {type_name(result)}"


def _history(history: Mapping[str, Any]) -> str:
    grown = []
    for path, series in history.items():
        if (since := series.get("growing_since")) is not None:
            peaks = [peak for peak in series["absmax"] if not isinstance(peak, str)]
            start = peaks[: series["steps"].index(since)][-1:] if since in series["steps"] else []
            sizes = f" ({start[0]:.3g} to {max(peaks):.3g})" if start else ""
            grown.append(f"{path} since step {since}{sizes}")
    if not grown:
        leaves = [series["steps"] for series in history.values() if "values" not in series]
        return f"no leaf grew much in the last {len(leaves[0])} steps" if leaves else ""
    more = f"; and {len(grown) - _ARRAYS_SHOWN} more" if len(grown) > _ARRAYS_SHOWN else ""
    return f"grew first: {'; '.join(grown[:_ARRAYS_SHOWN])}{more}"


def _trail_steps(report: Report) -> Iterator[str]:
    kind = report.origin.kind if report.origin else report.trail[0].kind
    yield bad_value(report.origin) if report.origin else kind
    kind = "" if report.cause == "integer_overflow" else kind
    for step in report.trail:
        is_choice = step.primitive in _CHOICES and kind
        verb = "picks" if is_choice else "gives" if (kind, step.kind) == ("nan", "inf") else "makes"
        change = f" {verb} {KINDS.get(step.kind, step.kind)}" if step.kind != kind else ""
        kind = step.kind
        yield f"{step.primitive} ({place(step.file, step.line)}){change}"
    if report.arrays:
        yield report.arrays[0].path if len(report.arrays) == 1 else f"{len(report.arrays)} arrays"


def number(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
