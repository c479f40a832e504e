import itertools
import math
import signal
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import nanguard
from nanguard._diagnosis.explain import trail
from nanguard._diagnosis.origin import op_by_op
from nanguard._execution import budget
from tests import training
from tests.helpers import BAD, GOOD, assert_blames_culprit, failure, logarithm


def test_healthy_is_none_and_keywords_go_to_the_function(events):
    assert nanguard.diagnose(logarithm, x=GOOD) is None
    assert nanguard.diagnose(logarithm, x=BAD).verdict == "computed"
    assert events == []


def test_diagnose_uses_a_watched_functions_options_and_does_not_donate():
    step = nanguard.watch(jax.jit(logarithm, donate_argnums=0), allow_inf=True)
    zeros = jnp.zeros(2)
    assert nanguard.diagnose(step, zeros) is None
    assert not zeros.is_deleted()


def test_a_bad_argument_is_named():
    report = nanguard.diagnose(jax.jit(lambda batch: batch["x"].sum()), {"x": GOOD * np.inf})
    assert (report.verdict, report.origin.input) == ("input", "batch['x']")


def test_a_fault_that_only_the_compiler_makes():
    def step(a, b):
        return jnp.sqrt(a * a - b)  # culprit

    a = np.float32(np.linspace(1, 2, 64))
    if np.isfinite(jax.jit(step)(a, a * a)).all():
        pytest.skip("this CPU has no fused multiply-add")
    report = nanguard.diagnose(jax.jit(step), a, a * a)
    assert report.verdict == "compiled_only"
    assert_blames_culprit(report, primitive="sqrt")


def test_a_fault_that_does_not_come_back_names_the_device():
    calls = itertools.count()

    def flaky(x):
        return x * np.float32(np.nan if next(calls) == 0 else 1)

    step = jax.jit(lambda x: jax.pure_callback(flaky, jax.ShapeDtypeStruct(x.shape, x.dtype), x))
    report = nanguard.diagnose(step, GOOD)
    assert (report.verdict, report.origin) == ("not_reproducible", None)
    assert "cpu:0" in report.reason


def test_an_untraceable_function_still_raises_with_statistics():
    report = failure(nanguard.watch(lambda x: jnp.log(np.asarray(x))), jnp.asarray(BAD)).report
    assert (report.verdict, report.arrays[0].nan) == ("undiagnosed", 1)
    assert "cannot trace" in report.reason


def test_an_error_in_nanguard_does_not_replace_the_users_failure(monkeypatch, as_released):
    monkeypatch.setattr(op_by_op, "apply", lambda *args: 1 / 0)
    report = failure(nanguard.watch(jax.jit(logarithm)), BAD).report
    assert (report.verdict, report.arrays[0].nan) == ("undiagnosed", 1)
    assert "ZeroDivisionError" in report.reason


def test_the_users_callbacks_do_not_fire_again():
    seen = []

    def step(x):
        jax.debug.callback(seen.append, x)
        io_callback(seen.append, None, x)
        return logarithm(x)

    assert_blames_culprit(failure(nanguard.watch(jax.jit(step)), BAD).report)
    jax.effects_barrier()
    assert len(seen) == 2


def test_the_timeout_gives_the_report_so_far():
    report = failure(nanguard.watch(jax.jit(logarithm), diagnose_timeout=0), BAD).report
    assert report.arrays[0].nan == 1
    assert "diagnose_timeout" in report.reason


def test_the_timeout_has_a_variable(monkeypatch):
    monkeypatch.setenv("NANGUARD_DIAGNOSE_TIMEOUT", "0")
    assert "NANGUARD_DIAGNOSE_TIMEOUT" in nanguard.diagnose(jax.jit(logarithm), BAD).reason


def test_a_timeout_after_the_origin_was_found_is_said(monkeypatch):
    def and_the_time_is_up(*args):
        monkeypatch.setattr(budget, "time", types.SimpleNamespace(monotonic=lambda: math.inf))
        return shown(*args)

    shown = trail.shown
    monkeypatch.setattr(trail, "shown", and_the_time_is_up)
    report = nanguard.diagnose(lambda x: logarithm(x * 3 - 4), jnp.asarray(BAD))
    assert_blames_culprit(report)
    assert "cut short" in report.hint


def test_the_bad_leaves_are_printed_before_the_search_and_ctrl_c_ends_it(monkeypatch, capfd):
    def interrupted(*args):
        printed.append(capfd.readouterr().err)
        signal.raise_signal(signal.SIGINT)

    printed = []
    monkeypatch.setattr(op_by_op, "apply", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    report = failure(nanguard.watch(jax.jit(logarithm)), BAD).report
    signal.signal(signal.SIGINT, handler)
    assert "interrupted" in report.reason
    assert "NaN in logarithm at step 0: return (1 NaN, 0 Inf in float32[4])" in printed[0]


def test_what_if_without_the_bad_rows():
    batch = training.batch(0, poisoned=True)
    batch["x"][6] = 0
    (what_if,) = nanguard.diagnose(jax.jit(training.step), training.new_state(), batch).what_ifs
    assert what_if.finite
    assert what_if.change.startswith("without batch rows 3 and 6")


@pytest.mark.parametrize(("scale", "finite"), [(5, True), (50, False)])
def test_what_if_in_float32(scale, finite):
    report = nanguard.diagnose(jax.jit(jnp.exp), np.float16([3, 4]) * scale)
    assert [(w.change, w.finite) for w in report.what_ifs] == [
        ("when this step runs in float32", finite)
    ]


def test_what_if_in_float32_reaches_the_test_of_a_while():
    def step(x):
        return jnp.exp(jax.lax.while_loop(lambda x: x < 12, lambda x: x * 2, x.astype(jnp.float16)))

    (what_if,) = nanguard.diagnose(jax.jit(step), np.float32(1)).what_ifs
    assert (what_if.change, what_if.finite) == ("when this step runs in float32", True)


def test_strict_jax_settings_do_not_disturb_diagnosis():
    x = jnp.asarray(BAD)
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.transfer_guard("disallow"),
    ):
        report = failure(nanguard.watch(jax.jit(logarithm)), x).report
    assert_blames_culprit(report)


def test_float64():
    with jax.enable_x64(True):
        step = nanguard.watch(jax.jit(lambda x: (x * x, x.astype(jnp.float32) * 0)))
        step(np.array([1e30]))
        assert failure(step, np.array([1e200])).report.origin.result.dtype == "float64"


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("x", [1e60, np.array([1, 1e60]), np.array([[1, -1e60]], np.complex128)])
@pytest.mark.parametrize("use", [lambda x: x * 2, lambda x: (x * 0).sum(), lambda x: x])
def test_a_float64_argument_that_the_cast_makes_inf_is_the_origin(x, use):
    report = failure(nanguard.watch(jax.jit(use)), x).report
    assert (report.origin.input, report.cause) == ("x", "bad_input")
    assert "1e+60" in report.hint
    assert "allow_inf" not in report.hint
