"""What may go wrong only on an accelerator. `make device` runs it, so it does without pytest."""

import itertools
import unittest

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import nanguard
from nanguard._arrays.predicates import raw
from tests import training
from tests.watch import runs

DONATING = jax.jit(training.step, donate_argnums=0)
MODES = [{"on_error": policy, "lag": lag} for policy in ("raise", "skip") for lag in (0, 1)]


def assert_close(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(raw(a), raw(b), rtol=1e-4, atol=1e-6)


class OnDevice(unittest.TestCase):
    def failure(self, work):
        with self.assertRaises(nanguard.NumericalInstabilityException) as caught:
            work()
            nanguard.sync()
        return caught.exception

    def test_the_screen_sees_one_bad_element_in_any_type(self):
        for dtype, bad in itertools.product(["float32", "bfloat16", "float16"], [np.nan, np.inf]):
            step, x = nanguard.watch(jax.jit(lambda x: x * 1)), jnp.full(1 << 22, 6e4, dtype)
            step(x)
            (array,) = self.failure(lambda: step(x.at[-3].set(bad))).report.arrays  # noqa: B023
            assert array.first_bad == ((1 << 22) - 3,)

    def test_one_bad_moment_of_a_large_update_is_found_and_skipped(self):
        adam, ones = optax.adam(0.1), jnp.ones(1 << 22)

        @jax.jit(donate_argnums=0)
        def update(state, gradient):
            change, moments = adam.update(gradient, state[1])
            return state[0] + change, moments

        for policy in ("warn", "skip"):
            step = nanguard.watch(update, on_error=policy)
            state = step(step((ones + 1, adam.init(ones)), ones), ones.at[-3].set(1e30))
            assert [x.path for x in step.last_report.arrays] == ["return[1][0].nu"]
            assert np.isfinite(state[1][0].nu).all() == (policy == "skip")

    def test_a_check_inside_a_jit_names_the_device_and_the_origin(self):
        step = nanguard.watch(lambda x: jnp.log(x), on_error="warn")
        jax.jit(step)(-jnp.ones(3)), nanguard.sync()
        assert step.last_report.origin.primitive == "log"
        assert step.last_report.arrays[0].residency.startswith(jax.default_backend())

    def test_a_spike_is_skipped_on_the_device_and_a_runaway_is_rolled_back(self):
        bare, donating = jax.jit(runs.step), jax.jit(runs.step, donate_argnums=0)
        step = nanguard.watch(donating, spikes="return[1]", on_error="skip", lag=1)
        assert_close(runs.train(step, 80, scaled={70: [5]}), runs.train(bare, 80, left_out=[70]))
        step = nanguard.watch(donating, spikes="return[1]", on_error="rollback")
        assert_close(runs.train(step, 90, hot=[80]), runs.train(bare, 90, left_out=range(64, 82)))

    def test_healthy_steps_make_no_implicit_transfer(self):
        batches = jax.device_put([training.batch(number) for number in range(6)])
        for mode in MODES:
            step, state = nanguard.watch(DONATING, **mode), training.new_state()
            with jax.transfer_guard("disallow"), self.assertNoLogs("nanguard", "WARNING"):
                for batch in batches:
                    state, _ = step(state, batch)
                nanguard.sync()
            assert_close(state, training.train(DONATING, 6))

    def test_the_last_good_state_comes_back(self):
        for lag in (0, 2):
            step = nanguard.watch(DONATING, lag=lag)
            error = self.failure(lambda: training.train(step, 12, poisoned={7}))  # noqa: B023
            assert (error.report.step, error.report.origin.primitive) == (7, "log")
            assert_close(error.inputs[0][0], training.train(DONATING, 7))

    def test_a_skip_hands_back_the_very_state(self):
        for lag in (0, 1):
            step = nanguard.watch(DONATING, on_error="skip", lag=lag)
            state = training.train(step, 4)
            before = jax.tree.map(np.array, [state["params"], state["opt"]])
            state, _ = step(state, training.batch(4, poisoned=True))
            jax.tree.map(np.testing.assert_array_equal, [state["params"], state["opt"]], before)
            nanguard.sync()
            assert step.last_report.origin.primitive == "log"

    def test_a_rewind_through_atomics_is_exact_or_says_that_it_is_not(self):
        rows = jax.random.randint(jax.random.key(0), (1 << 20,), 0, 16)
        values = jax.random.normal(jax.random.key(1), (1 << 20,))

        @nanguard.watch
        @jax.jit(donate_argnums=0)
        def step(table, rows, values, x):
            return table.at[rows].add(values), jnp.log(x)

        table = jnp.zeros(16)
        for _ in range(4):
            table, _ = step(table, rows, values, 1.0)
        before = np.array(table)
        error = self.failure(lambda: step(table, rows, values, -1.0))
        is_told = "exact" in "".join(getattr(error, "__notes__", []))
        assert is_told or np.array_equal(error.inputs[0][0], before)
        assert error.report.origin.primitive == "log"

    def test_a_donated_model_is_usable_after_the_exception(self):
        model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

        @nanguard.watch(lag=1)
        @nnx.jit(donate_argnums=(0, 1))
        def step(model, optimizer, x):
            optimizer.update(model, nnx.grad(lambda model: (model(x) ** 2).mean())(model))

        step(model, optimizer, jnp.ones((3, 2)))
        before = np.array(model.kernel[...])
        self.failure(lambda: step(model, optimizer, jnp.full((3, 2), jnp.nan)))
        assert_close(model.kernel[...], before)
