"""The cost of a healthy step. Contenders take turns, each compared with the bare step's turn."""

import concurrent.futures
import gc
import logging
import multiprocessing
import random
import statistics
import sys
import time
import types
from collections.abc import Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src import pjit

import nanguard
from benchmarks import memory
from benchmarks.contenders import BARE, CONTENDERS
from benchmarks.workloads import WORKLOADS, Workload
from nanguard._runners.saved import Saved

_TURN_SECONDS = 0.05
_LEAST_STEPS_PER_TURN = 2
_STEPS_WITH_A_LOADER = 12  # the first of a turn has nothing to overlap with
_LEAST_ROUNDS = 40
_SHORT_STEP = 5e-3  # seconds. Its times scatter too much to pin down, so it gets a minute at most
_PRECISION = 0.02  # half the confidence interval; as a share, for a ratio above 1.25
_FIRST_CALLS = 2  # for the bare step and for watch; the others are timed once
_LONG_COMPILATION = 15.0  # seconds; not worth repeating


class _Run:
    def __init__(self, name: str, workload: Workload) -> None:
        self.elapsed = self.pause = 0.0
        gc.collect()
        device_bytes, host_bytes = memory.live_bytes()[jax.devices()[0]], _host_copies()
        self.contender = CONTENDERS[name](workload)
        self.state, self.load = workload.state(self.contender.optimizer), workload.loader()
        with memory.without_fast_dispatch():
            self.first_call = self.steps(1)
            with memory.peaks() as peaks:
                self.steps(3)
        pjit._cpp_pjit_cache_fun_only.clear()  # these remember that there was no fast path
        pjit._cpp_pjit_cache_explicit_attributes.clear()
        self.device_bytes = max(peaks) - device_bytes
        self.host_bytes = _host_copies() - host_bytes

    def steps(self, count: int) -> float:
        """Seconds per step. Only the end of the turn is waited for, as in a real loop."""
        step, load = self.contender.step, self.load
        state, self.state = self.state, None
        # Snapshots go by the clock, which must stand still during the other contenders' turns.
        clock = types.SimpleNamespace(
            perf_counter=lambda: self.elapsed + time.perf_counter() - start
        )
        with self.contender.context(), mock.patch("nanguard._runners.tape.time", clock):
            start = time.perf_counter()
            for _ in range(count):
                if self.pause:
                    time.sleep(self.pause)
                state, _ = step(state, load())
            self.state = jax.block_until_ready(state)
            seconds = time.perf_counter() - start
        self.elapsed += seconds
        return seconds / count


def measure_apart(name: str, contenders: Sequence[str], seconds: float) -> list[dict[str, Any]]:
    """Each workload gets a process, as the number of CPU devices is fixed when JAX starts."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, name, contenders, seconds).result()


def _measure(name: str, contenders: Sequence[str], seconds: float) -> list[dict[str, Any]]:
    jax.config.update("jax_num_cpu_devices", 4 if name == "4 devices" else 1)
    workload = WORKLOADS[name]()
    logging.getLogger("nanguard").setLevel(logging.ERROR)
    left_out = workload.left_out + (() if workload.donates else ("keep_inputs=True",))
    names = [BARE, *(c for c in contenders if c not in (BARE, *left_out))]
    runs = {}
    first_calls: dict[str, list[float]] = {contender: [] for contender in names}
    _Run(BARE, WORKLOADS["tiny"]())  # loads the compiler
    repeated = [contender for contender in names if contender in (BARE, "watch")]
    for contender in repeated * (_FIRST_CALLS - 1) + sorted(names, key=lambda c: c == "NANGUARD=1"):
        if sum(first_calls[contender]) < _LONG_COMPILATION:
            _progress(f"{name}: compiling {contender}")
            runs[contender] = _Run(contender, workload)
            first_calls[contender].append(runs[contender].first_call)
    for run in runs.values():
        run.steps(3)
    gc.collect()
    gc.freeze()  # so that no turn pays for collecting every contender's jaxprs
    turns = _take_turns(name, runs, workload.sleeps, time.monotonic() + seconds)
    nanguard.sync()
    nanguard.disable()
    return [
        {
            "workload": name,
            "contender": contender,
            "backend": jax.devices()[0].device_kind,
            "bare_seconds": statistics.mean(turns[BARE]),
            "rounds": len(turns[contender]),
            **_ratio(turns[contender], turns[BARE]),
            "first_call": statistics.median(first_calls[contender])
            / statistics.median(first_calls[BARE]),
            "device_memory": runs[contender].device_bytes / runs[BARE].device_bytes,
            "host_mb": runs[contender].host_bytes / 2**20,
        }
        for contender in names
    ]


def _take_turns(
    name: str, runs: dict[str, _Run], sleeps: bool, deadline: float
) -> dict[str, list[float]]:
    """Seconds per step in each round. A contender stops once its ratio is known well enough."""
    bare = runs[BARE].steps(10)
    count = max(_LEAST_STEPS_PER_TURN, round(_TURN_SECONDS / bare))
    if bare < _SHORT_STEP:
        deadline = min(deadline, time.monotonic() + 60)
    if sleeps:
        count = _STEPS_WITH_A_LOADER
        for run in runs.values():
            run.pause = bare
    turns: dict[str, list[float]] = {contender: [] for contender in runs}
    unsure = [contender for contender in runs if contender != BARE]
    while unsure and (time.monotonic() < deadline or len(turns[BARE]) < 2):
        number = len(turns[BARE])
        for contender in random.Random(number).sample([BARE, *unsure], len(unsure) + 1):
            turns[contender].append(runs[contender].steps(count))
        if number >= _LEAST_ROUNDS and number % 10 == 0:
            _progress(f"{name}: round {number}, {len(unsure)} contenders left")
            ratios = {contender: _ratio(turns[contender], turns[BARE]) for contender in unsure}
            unsure = [
                c for c, r in ratios.items() if r["error"] > _PRECISION * max(1, r["time"] / 1.25)
            ]
    return turns


def _ratio(own: list[float], bare: list[float]) -> dict[str, float]:
    """Of the totals, since a median would miss the snapshots; and half its 95% interval."""
    ours, theirs = np.array(own), np.array(bare[: len(own)])
    ratio = ours.sum() / theirs.sum()
    spread = np.std(ours - ratio * theirs, ddof=1) / theirs.mean()
    return {"time": ratio, "error": 1.96 * spread / len(own) ** 0.5}


def _progress(text: str) -> None:
    print(f"\r{text:<70}", end="" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)


def _host_copies() -> int:
    holders = (x for x in gc.get_objects() if type(x) is Saved)
    arrays = [x for saved in holders for x in (saved._value, *saved._blocks)]
    return sum(x.nbytes for x in arrays if isinstance(x, np.ndarray) or memory.is_pinned(x))
