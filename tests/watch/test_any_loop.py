"""Whatever a training loop does between steps, its state is that of a plain reference loop."""

import contextlib
import signal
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
    precondition,
    rule,
    run_state_machine_as_test,
)

import nanguard
from nanguard import _signals
from nanguard._arrays import screening
from nanguard._diagnosis import investigate
from nanguard._runners import tape
from tests.watch.test_signals import Preempted, handling, signal_next

RUIN = 2.0**40  # a factor that leaves the weights finite, and overflows the next loss


def update(own, others, x, factor):
    """Whole numbers, so that numpy gives the very same."""
    gain = jnp.sqrt(x).max() + 0 * jnp.sqrt(x).sum() + others["count"] % 3
    new = {"w": (own["w"] + gain) * factor, "count": own["count"] + 1}
    return new, {"gain": gain, "loss": (own["w"] ** 4).mean()}


JITS = {False: jax.jit(update), True: jax.jit(update, donate_argnums=0)}
EDITS = {
    "halve": (jax.jit(lambda w: w // 2, donate_argnums=0), lambda w: w // 2),
    "nudge": (jax.jit(lambda w: w - 1), lambda w: w - 1),
    "copy": (jnp.copy, np.copy),
}
sides, threads = st.sampled_from([0, 1]), st.sampled_from(["main", "worker"])
models, sizes = st.sampled_from([0, 1]), st.sampled_from([3, 4])


def as_lists(state):
    return {name: np.asarray(leaf).tolist() for name, leaf in state.items()}


class Model:
    """Two states that take turns, as in a GAN, and the reference for each."""

    def __init__(self, start):
        self.expected = [{"w": np.full(5, start + side), "count": np.int32(0)} for side in (0, 1)]
        self.states = jax.tree.map(jnp.array, self.expected)
        self.batches = {size: np.zeros(size, np.float32) for size in (3, 4)}
        self.past = [[], []]  # each state that a side has passed to its step


class Loop(RuleBasedStateMachine):
    """Each thread trains two models with the same two functions."""

    def __init__(self):
        super().__init__()
        self.patch, self.worker = pytest.MonkeyPatch(), ThreadPoolExecutor(1)
        self.starts = iter(range(1000, 10**6, 2000))
        self.models = {x: [self.new_model(), self.new_model()] for x in ("main", "worker")}
        self.bad = {"main": [], "worker": []}  # each failure that is yet to be raised

    def new_model(self):
        return Model(float(next(self.starts)))

    @initialize(
        policy=st.sampled_from(["raise", "skip", "warn", "rollback"]),
        donates=st.booleans(),
        lag=st.sampled_from([0, 1, 3]),
        keep=st.sampled_from(["auto", "auto", True]),
        spacing=st.sampled_from([0, 1e9]),
    )
    def start(self, policy, donates, lag, keep, spacing):
        self.patch.setattr(tape, "_WORK_PER_SNAPSHOT", spacing)
        self.patch.setattr(_signals, "_DELAY", 1.0)  # so that it lands in a step, not in this test
        self.policy, self.lag = policy, lag * (policy != "rollback")
        options = {"state": {"own": "return[0]"}, "max_skips": 999}
        options = options if policy in ("skip", "rollback") else {}
        options |= {"on_error": policy, "lag": self.lag, "keep_inputs": keep}
        self.steps = [nanguard.watch(JITS[donates], name=str(side), **options) for side in (0, 1)]

    def teardown(self):
        self.sync("main")
        self.worker.shutdown()
        self.patch.undo()

    def on(self, thread, work, *args):
        return work(*args) if thread == "main" else self.worker.submit(work, *args).result()

    @contextlib.contextmanager
    def recovering(self, thread):
        """The failing call's inputs must come back, and the loop goes on from those."""
        try:
            yield
        except nanguard.NumericalInstabilityException as error:
            ((model, side, size, *expected),) = self.bad[thread]
            (own, others, x, _), _ = error.inputs
            assert (error.report.function, error.report.origin.primitive) == (str(side), "sqrt")
            assert [as_lists(own), as_lists(others)] == [*map(as_lists, expected)]
            assert x.tolist() == [-1] * size
            self.bad[thread], model.states[side], model.states[1 - side] = [], own, others
            model.expected[side], model.expected[1 - side] = expected

    def advance(self, thread, which, side, is_bad=False, size=3, on_device=False, factor=1.0):
        # A loop that has yet to hear of a failure stays with that model, whose state it will get.
        model = self.bad[thread][0][0] if self.bad[thread] else self.models[thread][which]
        is_bad &= not self.bad[thread]
        before = dict(model.expected[side]), dict(model.expected[1 - side])
        model.past[side].append(as_lists(before[0]))
        (batch := model.batches[size])[:] = -1 if is_bad else 4
        self.bad[thread] += [(model, side, size, *before)] * (is_bad and self.policy == "raise")
        with self.recovering(thread):
            x, (own, others) = (
                jax.device_put(batch) if on_device else batch,
                model.states[:: 1 - 2 * side],
            )
            model.states[side], metrics = self.steps[side](own, others, x, factor)
            if not (is_bad and self.policy in ("skip", "rollback")):
                gain = np.nan if is_bad else 2 + before[1]["count"] % 3
                new = {"w": (before[0]["w"] + gain) * factor, "count": before[0]["count"] + 1}
                model.expected[side] = new
            metrics["gain"] = float(metrics.pop("gain"))

    @rule(
        thread=threads,
        which=models,
        side=sides,
        is_bad=st.sampled_from([False, False, True]),
        size=sizes,
        on_device=st.booleans(),
        times=st.integers(1, 3),
    )
    def step(self, thread, which, side, is_bad, size, on_device, times):
        for last in reversed(range(times)):
            self.on(thread, self.advance, thread, which, side, is_bad and not last, size, on_device)

    @precondition(lambda self: self.policy == "rollback")
    @rule(thread=threads, which=models, side=sides, size=sizes)
    def ruin_the_weights(self, thread, which, side, size):
        """They come back as the model's own earlier ones, and never as another's."""
        model = self.models[thread][which]
        for factor in (1.0, 1.0, RUIN, 1.0):
            self.on(thread, self.advance, thread, which, side, False, size, False, factor)
        assert as_lists(model.states[side]) in model.past[side][:-1]
        model.expected[side] = jax.tree.map(np.array, model.states[side])

    @rule(thread=threads, which=models, side=sides, edit=st.sampled_from(list(EDITS)))
    def edit_with_another_function(self, thread, which, side, edit):
        model, (real, reference) = self.models[thread][which], EDITS[edit]
        model.states[side]["w"] = real(model.states[side]["w"])
        model.expected[side]["w"] = reference(model.expected[side]["w"])

    @precondition(lambda self: not any(self.bad.values()))
    @rule(thread=threads, which=models)
    def start_the_next_fold(self, thread, which):
        self.models[thread][which] = self.new_model()

    @precondition(lambda self: not any(self.bad.values()))
    @rule(which=models)
    def swap_two_models_between_the_threads(self, which):
        main, worker = self.models.values()
        main[which], worker[which] = worker[which], main[which]

    @precondition(lambda self: not self.bad["main"])
    @rule(
        which=models,
        side=sides,
        number=st.sampled_from([signal.SIGINT, signal.SIGTERM]),
        raises=st.booleans(),
        in_a_diagnosis=st.booleans(),
    )
    def send_a_signal(self, which, side, number, raises, in_a_diagnosis):
        model, saved = self.models["main"][which], []

        def save(*_):
            saved.append(([*map(as_lists, model.states)], [*map(as_lists, model.expected)]))
            if raises:
                raise Preempted

        self.sync("main")
        is_bad = in_a_diagnosis and not self.lag and self.policy != "warn"
        with pytest.MonkeyPatch.context() as patch, handling(number, save):
            signal_next(
                patch, *((investigate, "undiagnosed") if is_bad else (screening, "read")), number
            )
            with contextlib.suppress(Preempted):
                self.advance("main", which, side, is_bad)
                while not saved:
                    self.advance("main", which, side)
        self.bad["main"] = []
        ((found, expected),) = saved
        np.testing.assert_equal(found, expected)

    @rule(thread=threads)
    def sync(self, thread):
        def wait():
            with self.recovering(thread):
                nanguard.sync()
            assert not self.bad[thread]

        if thread == "main":  # which would take the worker's failure too
            self.sync("worker")
        if thread == "main" or self.bad[thread]:
            self.on(thread, wait)

    @invariant()
    def states_are_the_reference_ones(self):
        for model in (*self.models["main"], *self.models["worker"]):
            np.testing.assert_equal(
                [*map(as_lists, model.states)], [*map(as_lists, model.expected)]
            )


@pytest.mark.slow
def test_any_loop():
    quick = settings(
        max_examples=60,
        stateful_step_count=30,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Loop, settings=quick)
