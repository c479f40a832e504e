"""Prints one table for each workload: the bare step's figures, and the others' ratios to them."""

import argparse

import jax

from benchmarks.h100.contenders import CONTENDERS
from benchmarks.h100.costs import Costs
from benchmarks.h100.model import Model
from benchmarks.tables import table

WORKLOADS = {
    "1B, 8,192 tokens": Model(2048, 20, tokens=8192),
    "1B, 512 tokens": Model(2048, 20, tokens=512),
    "100M unrolled, FSDP over 8, the update alone": Model(768, 12, 0, devices=8, scans=False),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.h100", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    jax.config.update("jax_platforms", "cpu")  # or the CUDA plugin would look for a driver
    for name in parser.parse_args().workloads:
        found = {key: Costs.of(make(WORKLOADS[name])).figures() for key, make in CONTENDERS.items()}
        bare = found.pop("bare")
        rows = [["bare", *(f"{value:.4g}" for value in bare.values())]]
        for contender, own in found.items():
            rows.append([f"`{contender}`", *(_ratio(own[key], bare[key]) for key in bare)])
        print(table(name, ["", *bare], rows), flush=True)


def _ratio(own: float, bare: float) -> str:
    """The update alone needs no temporary memory, so there is nothing to divide by."""
    return f"{own / bare:.3f}" if bare > 1e-3 else f"+{own - bare:.3f}"


if __name__ == "__main__":
    main()
