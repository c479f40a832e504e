"""Whatever a training loop does between steps, its state is that of a plain reference loop."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import nanguard
from nanguard import _signals
from nanguard._arrays import screening
from nanguard._runners import tape
from tests.watch.test_signals import python_handles_sigint, signal_next  # noqa: F401


def update(own, others, x):
    """Whole numbers, so that numpy gives the very same."""
    gain = jnp.sqrt(x).sum() + others["count"] % 3
    return {"w": own["w"] + gain, "count": own["count"] + 1}, {"gain": gain}


JITS = {False: jax.jit(update), True: jax.jit(update, donate_argnums=0)}
halve = jax.jit(lambda w: w // 2, donate_argnums=0)
sides, threads = st.sampled_from([0, 1]), st.sampled_from(["main", "worker"])


def as_lists(state):
    return {name: np.asarray(leaf).tolist() for name, leaf in state.items()}


class Run:
    """Two states that take turns, as in a GAN, and the reference for each."""

    def __init__(self, start):
        self.expected = [{"w": np.full(5, start + side), "count": np.int32(0)} for side in (0, 1)]
        self.states = jax.tree.map(jnp.array, self.expected)
        self.batch = np.zeros(3, np.float32)
        self.bad = []  # the side and reference inputs of each failure that is yet to be raised


class Loop(RuleBasedStateMachine):
    @initialize(
        policy=st.sampled_from(["raise", "skip", "warn"]),
        donates=st.booleans(),
        lag=st.sampled_from([0, 1, 3]),
        keep=st.sampled_from(["auto", "auto", True]),
        spacing=st.sampled_from([0, 1e9]),
    )
    def start(self, policy, donates, lag, keep, spacing):
        self.patch.setattr(tape, "_WORK_PER_SNAPSHOT", spacing)
        options = {"state": {"own": "return[0]"}, "max_skips": 99} if policy == "skip" else {}
        options |= {"on_error": policy, "lag": lag, "keep_inputs": keep}
        self.steps = [nanguard.watch(JITS[donates], name=str(side), **options) for side in (0, 1)]
        self.policy, self.runs = policy, {"main": Run(0.0), "worker": Run(1000.0)}

    def __init__(self):
        super().__init__()
        self.patch, self.worker = pytest.MonkeyPatch(), ThreadPoolExecutor(1)

    def teardown(self):
        self.sync("worker"), self.sync("main")
        self.worker.shutdown()
        self.patch.undo()

    def on(self, thread, work, *args):
        if thread == "main":
            return work(self.runs[thread], *args)
        return self.worker.submit(work, self.runs[thread], *args).result()

    @contextlib.contextmanager
    def recovering(self, run):
        """The failing call's inputs must come back, and the run goes on from those."""
        try:
            yield
        except nanguard.NumericalInstabilityException as error:
            ((side, *expected),) = run.bad
            (own, others, x), _ = error.inputs
            assert (error.report.function, error.report.origin.primitive) == (str(side), "sqrt")
            assert [as_lists(own), as_lists(others), x.tolist()] == [
                *map(as_lists, expected),
                [-1] * 3,
            ]
            run.bad, run.states[side], run.states[1 - side] = [], own, others
            run.expected[side], run.expected[1 - side] = expected

    def advance(self, run, side, is_bad, on_device):
        is_bad &= not run.bad
        before = dict(run.expected[side]), dict(run.expected[1 - side])
        run.batch[:] = -1 if is_bad else 4
        run.bad += [(side, *before)] if is_bad and self.policy == "raise" else []
        with self.recovering(run):
            x = jax.device_put(run.batch) if on_device else run.batch
            run.states[side], metrics = self.steps[side](run.states[side], run.states[1 - side], x)
            if not (is_bad and self.policy == "skip"):
                gain = np.nan if is_bad else 6 + before[1]["count"] % 3
                run.expected[side] = {"w": before[0]["w"] + gain, "count": before[0]["count"] + 1}
            metrics["gain"] = float(metrics.pop("gain"))

    @rule(
        thread=threads,
        side=sides,
        is_bad=st.sampled_from([False, False, True]),
        on_device=st.booleans(),
        times=st.integers(1, 3),
    )
    def step(self, thread, side, is_bad, on_device, times):
        for last in reversed(range(times)):
            self.on(thread, self.advance, side, is_bad and not last, on_device)

    @rule(thread=threads, side=sides)
    def edit_with_another_donating_jit(self, thread, side):
        run = self.runs[thread]
        run.states[side]["w"] = halve(run.states[side]["w"])
        run.expected[side]["w"] = run.expected[side]["w"] // 2

    @rule(side=sides)
    def interrupt(self, side):
        if self.runs["main"].bad:
            return
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(_signals, "_DELAY", 1.0)  # so that it lands in a step, not in this test
            signal_next(patch, screening, "read")
            for _ in range(5):
                self.advance(self.runs["main"], side, False, False)
            time.sleep(5)

    @rule(thread=threads)
    def sync(self, thread):
        def wait(run):
            with self.recovering(run):
                nanguard.sync()
            assert not run.bad

        if thread == "main":  # which would take the worker's failure too
            self.sync("worker")
        if thread == "main" or self.runs[thread].bad:
            self.on(thread, wait)

    @invariant()
    def states_are_the_reference_ones(self):
        for run in self.runs.values():
            np.testing.assert_equal([*map(as_lists, run.states)], [*map(as_lists, run.expected)])


@pytest.mark.slow
def test_any_loop():
    quick = settings(
        max_examples=60,
        stateful_step_count=25,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Loop, settings=quick)
