"""Prints the tables, and writes them with the raw results and a plot."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import jax

from benchmarks import diagnosis, endurance, overhead, rollback, sharded, spikes, tables
from benchmarks.contenders import CONTENDERS
from benchmarks.workloads import WORKLOADS

PARTS = ["overhead", "diagnosis", "sharded", "spikes", "rollback", "search", "endurance"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--seconds", type=float, default=900, help="the most for one workload")
    parser.add_argument("--plot", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"))
    options = parser.parse_args()

    results = {"jax": jax.__version__, "cores": os.cpu_count()} | dict.fromkeys(PARTS)
    if "overhead" in options.parts:
        results["overhead"] = [
            row
            for name in options.workloads
            for row in overhead.measure_apart(name, options.contenders, options.seconds)
        ]
    if "diagnosis" in options.parts:
        results["diagnosis"] = {
            case: {mode: _diagnose(case, mode) for mode in ("bare", "diagnose", "audit")}
            for case in diagnosis.CASES
        } | {
            case: {mode: _diagnose(case, mode) for mode in ("bare", "audit")}
            for case in diagnosis.HEALTHY
        }
    if "sharded" in options.parts:
        results["sharded"] = sharded.measure()
    if "spikes" in options.parts:
        results["spikes"] = spikes.measure()
    if "rollback" in options.parts:
        results["rollback"] = rollback.measure()
    if "search" in options.parts:
        from benchmarks import search  # `make device` does without its libraries

        results["search"] = search.measure()
    if "endurance" in options.parts:
        print("100,000 steps", file=sys.stderr)
        results["endurance"] = endurance.measure()

    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (options.out / "tables.md").write_text(text := tables.markdown(results))
    if results["overhead"] and options.plot:
        tables.plot(results["overhead"], options.out / "overhead.png")
    print(f"\n{text}")


def _diagnose(case: str, mode: str) -> dict[str, float] | None:
    print(f"{case}: {mode}", file=sys.stderr)
    command = [sys.executable, "-m", "benchmarks.diagnosis", case, mode]
    try:
        done = subprocess.run(command, capture_output=True, check=True, timeout=diagnosis.PATIENCE)
    except subprocess.TimeoutExpired:
        return None
    return json.loads(done.stdout)


if __name__ == "__main__":
    main()
