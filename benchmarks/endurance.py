"""100,000 watched, donating steps: memory must stay flat, and nothing may compile again."""

import dataclasses
import os
from pathlib import Path

import jax

import nanguard
from benchmarks.workloads import WORKLOADS

STEPS, WARM_UP = 100_000, 10_000


def measure() -> dict[str, float]:
    workload = dataclasses.replace(WORKLOADS["tiny"](), donates=True)
    step, state = nanguard.watch(workload.jit(workload.step())), workload.state()
    compilations: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **details: compilations.append(event)
    )
    for number in range(STEPS):
        if number == WARM_UP:
            early = _resident_mb()
            compilations.clear()
        state, _ = step(state, workload.batch())
    return {"early_mb": early, "late_mb": _resident_mb(), "compilations": len(compilations)}


def _resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
