"""The results as Markdown, and as one plot."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import diagnosis

Row = dict[str, Any]

_PLOTTED = ("watch", "lag=1", "optax.apply_if_finite", "jax_debug_nans", "checkify")


def markdown(results: dict[str, Any]) -> str:
    rows, parts = results["overhead"], []
    if rows:
        parts += [
            _grid("Time per step", rows, "{time:.2f} ± {error:.2f}"),
            _grid("First call: trace and compile", rows, "{first_call:.2f}"),
            _grid(
                "Peak device memory (+ MB on the host)",
                rows,
                "{device_memory:.2f} ({host_mb:+.0f})",
            ),
        ]
    if results["diagnosis"]:
        headings = ["program", "bare first call", "diagnosis", "audit"]
        parts.append(table("Diagnosis", headings, map(_diagnosis, results["diagnosis"].items())))
    if peak := results["sharded"]:
        ratio = peak["diagnose"] / peak["bare"]
        cells = [f"{peak['bare']:.0f} MB", f"{peak['diagnose']:.0f} MB ({ratio:.2f}x)"]
        parts.append(table("Sharded layers", ["bare step", "diagnosis"], [cells]))
    for part in ("spikes", "rollback", "search"):
        if runs := results[part]:
            headings = ["run", *next(iter(runs.values()))]
            lines = ([name, *x.values()] for name, x in runs.items())
            parts.append(table(part.title(), headings, lines))
    if loop := results["endurance"]:
        cells = [f"{loop['early_mb']:.0f} MB", f"{loop['late_mb']:.0f} MB", loop["compilations"]]
        headings = ["memory at step 10,000", "at step 100,000", "compilations in between"]
        parts.append(table("A long run", headings, [cells]))
    return "\n".join(parts)


def table(title: str, headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return f"### {title}\n" + "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def _by_key(rows: list[Row]) -> tuple[list[str], dict[tuple[str, str], Row]]:
    workloads = list(dict.fromkeys(row["workload"] for row in rows))
    return workloads, {(row["workload"], row["contender"]): row for row in rows}


def _grid(title: str, rows: list[Row], cell: str) -> str:
    workloads, found = _by_key(rows)
    lines = [
        [
            f"`{name}`",
            *(cell.format(**found[w, name]) if (w, name) in found else "" for w in workloads),
        ]
        for name in dict.fromkeys(row["contender"] for row in rows)
        if name != "bare"
    ]
    if "{time" in cell:
        bare = [f"{found[w, 'bare']['bare_seconds'] * 1e3:.3g} ms" for w in workloads]
        lines.insert(0, ["bare", *bare])
    return table(title, ["", *workloads], lines)


def _diagnosis(item: tuple[str, dict[str, Row]]) -> list[str]:
    case, modes = item
    bare = modes["bare"]

    def cell(mode: str) -> str:
        if not (found := modes.get(mode)):
            return f"over {diagnosis.PATIENCE} s" * (mode in modes)
        time, memory = (found[key] / bare[key] for key in ("seconds", "mb"))
        return f"{found['seconds']:.1f} s ({time:.1f}x), {found['mb']:.0f} MB ({memory:.2f}x)"

    return [case, f"{bare['seconds']:.1f} s, {bare['mb']:.0f} MB", cell("diagnose"), cell("audit")]


def plot(rows: list[Row], path: Path) -> None:
    import matplotlib.figure  # `make device` does without it

    workloads, found = _by_key(rows)
    figure = matplotlib.figure.Figure(figsize=(9, 3.4), layout="constrained")
    axes, width = figure.subplots(), 0.17
    colours = ("#d55e00", "#f0a860", "#9ecae1", "#4292c6", "#08519c")
    for i, (name, colour) in enumerate(zip(_PLOTTED, colours, strict=True)):
        shown = {
            x + (i - 2) * width: found[w, name]
            for x, w in enumerate(workloads)
            if (w, name) in found
        }
        label = {"watch": "nanguard.watch", "lag=1": "with lag=1"}.get(name, name)
        heights = [row["time"] for row in shown.values()]
        bars = axes.bar(list(shown), heights, width, label=label, color=colour)
        axes.bar_label(bars, fmt="%.2f", fontsize=7, rotation=90, padding=2)
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set(yscale="log", ylabel="time per step / bare step", ylim=(0.8, axes.get_ylim()[1] * 1.6))
    axes.set_xticks(range(len(workloads)), [w.replace(", d", ",\nd") for w in workloads])
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(_PLOTTED), frameon=False, fontsize=9)
    figure.savefig(path, dpi=110, metadata={"Software": None})
