import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard
from tests import training
from tests.helpers import (
    BAD,
    GOOD,
    assert_blames_culprit,
    assert_same_bits,
    failure,
    logarithm,
    mesh,
)


@pytest.mark.parametrize(
    "options",
    [{}, {"lag": 2}, {"history": 8}, {"on_error": "skip"}, {"on_error": "skip", "lag": 1}],
)
@pytest.mark.parametrize("donate", [(), 0])
def test_200_healthy_steps_are_the_bare_steps_bit_for_bit(options, donate):
    bare = jax.jit(training.step, donate_argnums=donate)
    assert_same_bits(
        training.train(nanguard.watch(bare, **options), 200), training.train(bare, 200)
    )


def test_the_report_has_the_step_and_last_report_follows_the_latest_call():
    step = nanguard.watch(jax.jit(training.step), name="update")
    error = failure(training.train, step, 9, poisoned={5})
    assert (error.report.function, error.report.step) == ("update", 5)
    assert step.last_report is error.report
    assert_blames_culprit(error.report)
    assert "return[0]['opt'][0].mu['w']" in [array.path for array in error.report.arrays]
    step(training.new_state(), training.batch(0))
    assert step.last_report is None


@pytest.mark.parametrize("donate", [(), 0])
def test_step_is_a_function_of_the_arguments(donate):
    bare = jax.jit(training.step, donate_argnums=donate)
    step = nanguard.watch(bare, step=lambda state, batch: state["opt"][0].count + 100)
    assert failure(training.train, step, 9, poisoned={5}).report.step == 105


def test_a_broken_step_function_does_not_hide_the_failure():
    with pytest.warns(UserWarning, match="gave no number"):
        report = failure(nanguard.watch(jax.jit(logarithm), step=lambda: 0), BAD).report
    assert report.step is None


def test_one_trace_per_signature_and_static_and_keyword_arguments():
    traces = []

    @nanguard.watch
    @functools.partial(jax.jit, static_argnums=1, static_argnames="mode")
    def step(x, power, *, mode="log", offset=0.0):
        """Does a step."""
        traces.append(power)
        return logarithm(x + offset) ** power if mode == "log" else x

    for _ in range(3):
        step(GOOD, 2, offset=1.0)
        step(BAD, 3, mode="none")
    assert_blames_culprit(failure(step, BAD, 2, offset=1.0).report)
    assert traces == [2, 3]
    assert (step.__name__, step.__doc__) == ("step", "Does a step.")
    assert list(inspect.signature(step).parameters) == ["x", "power", "mode", "offset"]


def test_ahead_of_time_interfaces_are_the_bare_functions():
    step = nanguard.watch(jax.jit(logarithm))
    assert_same_bits(step.lower(GOOD).compile()(GOOD), step(GOOD))
    assert step.trace(GOOD).out_info.shape == step.eval_shape(GOOD).shape == (4,)
    assert_same_bits(jax.export.export(step)(GOOD).call(GOOD), step(GOOD))


def test_shardings_survive():
    split, whole = (jax.NamedSharding(mesh(), spec) for spec in (jax.P("data"), jax.P()))
    bare = jax.jit(lambda x: (logarithm(x), x), in_shardings=split, out_shardings=(whole, split))
    step = nanguard.watch(bare)
    assert [x.sharding for x in step(GOOD)] == [whole, split]
    assert_blames_culprit(failure(step, BAD).report)


def test_weak_types_and_results_that_are_no_floats_survive():
    bare = jax.jit(lambda x, key: (x + 1, None, {"key": key, "flag": x > 0}, 3))
    arguments = 1.0, jax.random.key(0)
    assert_same_bits(nanguard.watch(bare)(*arguments), bare(*arguments))
    assert nanguard.watch(bare)(*arguments)[0].weak_type


def test_a_plain_function_is_never_jitted():
    seen = []

    @nanguard.watch
    def step(x, label):
        seen.append(x)
        return {"label": label, "y": logarithm(x)}

    assert step(GOOD, "text")["label"] == "text"
    assert_blames_culprit(failure(step, BAD, "text").report)
    assert [type(x) for x in seen] == [np.ndarray] * 2  # the replay's tracer did not stay


def test_a_plain_function_may_use_containers_that_jax_cannot_flatten():
    step = nanguard.watch(lambda mixed, batches: [{**mixed, "y": logarithm(next(batches))}])
    assert step({1: 2, "a": 3}, iter([GOOD]))[0][1] == 2
    assert failure(step, {1: 2, "a": 3}, iter([BAD])).report.arrays[0].path == "return[0]['y']"


def test_methods():
    class Trainer:
        @nanguard.watch
        def plain(self, x):
            return logarithm(x)

        @nanguard.watch
        @functools.partial(jax.jit, static_argnums=0)
        def jitted(self, x):
            return logarithm(x)

        @functools.partial(jax.jit, static_argnums=0)
        def bound(self, x):
            return logarithm(x)

    for method in (Trainer().plain, Trainer().jitted, nanguard.watch(Trainer().bound)):
        np.testing.assert_allclose(method(GOOD), np.log(GOOD) * 2, rtol=1e-6)
        assert_blames_culprit(failure(method, BAD).report)
        assert method.last_report is not None


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f])
@pytest.mark.parametrize(
    "error", [KeyError("mine"), ValueError("mine"), FloatingPointError("mine")]
)
def test_the_users_exceptions_pass_through(wrap, error):
    def step(x):
        raise error

    with pytest.raises(type(error)) as caught:
        nanguard.watch(wrap(step))(GOOD)
    assert caught.value is error


def test_if_the_screen_cannot_be_fused_the_step_still_runs_guarded(monkeypatch, events):
    monkeypatch.setattr("nanguard._runners.fusing.Plan", None)
    step = nanguard.watch(jax.jit(lambda x: logarithm(x)))
    assert_same_bits(step(GOOD), jax.jit(logarithm)(GOOD))
    assert_blames_culprit(failure(step, BAD).report)
    assert [event["kind"] for event in events if "kind" in event] == ["not_fused"]


OVERFLOWS = {
    "constant factor": lambda x, y: x * 1e4,
    "constant divisor": lambda x, y: x / 1e-4,
    "scalar factor": lambda x, y: x * y,
    "two scaled leaves": lambda x, y: (x * 1e4, x * -1e4),
    "sum": lambda x, y: (x * 200).sum() * 2,
    "narrowing cast": lambda x, y: x.astype(jnp.float16),
    "transposed": lambda x, y: (x * 1e4).reshape(2, -1).T,
}


@pytest.mark.parametrize("fn", OVERFLOWS.values(), ids=OVERFLOWS)
@pytest.mark.parametrize("size", [4, 1 << 16])
def test_the_compiler_cannot_fold_an_overflow_out_of_the_screen(fn, size):
    x = np.full(size, 1e36, np.float32)
    assert failure(nanguard.watch(jax.jit(fn)), x, 1e4).report.origin.kind == "inf"


@pytest.mark.parametrize("options", [{}, {"lag": 1}, {"at": "ops"}, {"on_error": "skip"}])
def test_finite_values_whose_sum_overflows_are_healthy(options, events):
    step = nanguard.watch(jax.jit(lambda x: x * 0.99, donate_argnums=0), **options)
    x = step(step(step(jnp.full(8, 3e38))))
    nanguard.sync()
    assert x[0] == pytest.approx(3e38 * 0.99**3)
    assert [event["event"] for event in events] == ["nanguard.started", "nanguard.health"]


def masked(x):
    return {"scores": jnp.where(x > 1, x, -jnp.inf), "logs": {"log": jnp.log(x)}}


def test_a_written_inf_fails_and_the_hint_gives_what_to_paste():
    report = failure(nanguard.watch(jax.jit(masked)), GOOD).report
    assert """allow_inf=["return['scores']"]""" in report.hint


def test_allow_inf_still_catches_nan_and_ignore_covers_a_subtree():
    step = nanguard.watch(jax.jit(masked), allow_inf="return['scores']")
    step(GOOD)
    assert [a.path for a in failure(step, BAD).report.arrays] == ["return['logs']['log']"]
    nanguard.watch(jax.jit(masked), allow_inf=True, ignore='*["logs"]')(BAD)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_eror": "warn"}, "nearest first: on_error"),
        ({"on_error": ValueError}, "a function of the report"),
        ({"on_error": "ignore"}, "'raise', 'warn', 'skip', 'debug'"),
        ({"via": "host"}, "'callback', 'checkify'"),
        ({"at": "everything"}, "'inputs', 'ops'"),
        ({"lag": -1}, "whole number"),
        ({"keep_inputs": 1}, "'auto', True, False"),
        ({"step": 3}, "a function"),
        ({"on_error": "skip", "keep_inputs": False}, "needs keep_inputs"),
        ({"state": {"x": "return"}}, "skip"),
    ],
)
def test_bad_options_are_refused_when_decorating(options, message):
    with pytest.raises(nanguard.NanguardError, match=message):
        nanguard.watch(**options)


def test_a_non_callable_is_refused():
    with pytest.raises(TypeError, match="check_finite"):
        nanguard.watch(GOOD)


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f])
def test_a_glob_that_matches_nothing_names_the_nearest_leaf(wrap):
    with pytest.raises(nanguard.NanguardError, match=r"Nearest: return\['scores'\]"):
        nanguard.watch(wrap(masked), ignore="return['score']")(GOOD)
