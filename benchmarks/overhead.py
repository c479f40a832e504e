"""The cost of a healthy step. Contenders take turns, each compared with the bare step's turn."""

import concurrent.futures
import contextlib
import gc
import logging
import multiprocessing
import random
import statistics
import sys
import time
import types
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src import pjit
from jax._src.interpreters import pxla

import nanguard
from benchmarks.contenders import BARE, CONTENDERS
from benchmarks.workloads import WORKLOADS, Workload
from nanguard._runners.saved import Saved

_TURN_SECONDS = 0.12
_LEAST_STEPS_PER_TURN = 4
_FIRST_CALLS = 3  # for the bare step and for watch; the others are timed once
_LONG_COMPILATION = 15.0  # seconds; not worth repeating


class _Run:
    def __init__(self, name: str, workload: Workload) -> None:
        self.elapsed = 0.0
        gc.collect()
        device_bytes, host_bytes = _live_bytes(), _host_copies()
        self.contender = CONTENDERS[name](workload)
        self.state, self.load = workload.state(self.contender.optimizer), workload.loader()
        with mock.patch("jax._src.pjit._get_fastpath_data", return_value=None):  # for the peaks
            self.first_call = self.steps(1)
            with _device_peaks() as peaks:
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
                state, _ = step(state, load())
            self.state = jax.block_until_ready(state)
            seconds = time.perf_counter() - start
        self.elapsed += seconds
        return seconds / count


def measure_apart(name: str, contenders: Sequence[str], rounds: int) -> list[dict[str, Any]]:
    """Each workload gets a process, as the number of CPU devices is fixed when JAX starts."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, name, contenders, rounds).result()


def _measure(name: str, contenders: Sequence[str], rounds: int) -> list[dict[str, Any]]:
    workload = WORKLOADS[name]
    jax.config.update("jax_num_cpu_devices", workload.devices)
    logging.getLogger("nanguard").setLevel(logging.ERROR)
    left_out = workload.left_out + (() if workload.donates else ("keep_inputs=True",))
    names = [BARE, *(c for c in contenders if c not in (BARE, *left_out))]
    runs = {}
    first_calls: dict[str, list[float]] = {contender: [] for contender in names}
    _Run(BARE, WORKLOADS["tiny"])  # loads the compiler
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
    count = max(_LEAST_STEPS_PER_TURN, round(_TURN_SECONDS / runs[BARE].steps(10)))
    seconds: dict[str, list[float]] = {contender: [] for contender in names}
    for number in range(rounds):
        _progress(f"{name}: round {number + 1} of {rounds}")
        for contender in random.Random(number).sample(names, len(names)):
            seconds[contender].append(runs[contender].steps(count))
    nanguard.sync()
    nanguard.disable()
    return [
        {
            "workload": name,
            "contender": contender,
            "bare_seconds": statistics.median(seconds[BARE]),
            **_quartiles([a / b for a, b in zip(seconds[contender], seconds[BARE], strict=True)]),
            "first_call": statistics.median(first_calls[contender])
            / statistics.median(first_calls[BARE]),
            "device_memory": runs[contender].device_bytes / runs[BARE].device_bytes,
            "host_mb": runs[contender].host_bytes / 2**20,
        }
        for contender in names
    ]


def _quartiles(ratios: list[float]) -> dict[str, float]:
    return dict(zip(("low", "time", "high"), statistics.quantiles(ratios), strict=True))


def _progress(text: str) -> None:
    print(f"\r{text:<70}", end="" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)


def _host_copies() -> int:
    holders = (x for x in gc.get_objects() if type(x) is Saved)
    arrays = [x for saved in holders for x in (saved.leaf, *dict(saved._blocks or ()).values())]
    return sum(array.nbytes for array in arrays if isinstance(array, np.ndarray))


def _live_bytes() -> int:
    """On the first device."""
    shards = (x if len(x.devices()) == 1 else x.addressable_data(0) for x in jax.live_arrays())
    first = (shard for shard in shards if shard.device == jax.devices()[0])
    return sum({shard.unsafe_buffer_pointer(): shard.nbytes for shard in first}.values())


@contextlib.contextmanager
def _device_peaks() -> Iterator[list[int]]:
    """The CPU backend keeps no peak, so add what XLA plans for each call to what is alive then."""
    peaks: list[int] = []
    execute = pxla.ExecuteReplicated.__call__

    def recording(self: Any, *args: Any) -> Any:
        plan = self.xla_executable.get_compiled_memory_stats()
        new = plan.output_size_in_bytes + plan.temp_size_in_bytes - plan.alias_size_in_bytes
        peaks.append(_live_bytes() + new)
        return execute(self, *args)

    with mock.patch.object(pxla.ExecuteReplicated, "__call__", recording):
        yield peaks
