"""What JAX does differently on a GPU or TPU, as far as a CPU can stand in for one."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard
from nanguard._compat import platforms
from nanguard._runners import saved
from nanguard._runners.step_screen import StepScreen
from tests.helpers import (
    BAD,
    GOOD,
    assert_blames_culprit,
    assert_same_bits,
    failure,
    logarithm,
    mesh,
    named,
    run,
    script,
    sharded,
)


@pytest.mark.slow
def test_a_check_inside_a_jit_reports_where_jax_has_no_cpu_backend(tmp_path):
    program = """
        import jax, jax.extend.backend, nanguard
        from jaxlib import xla_client

        jax.extend.backend.register_backend_factory("only", xla_client.make_cpu_client)
        jax.config.update("jax_platforms", "only")
        step = jax.jit(nanguard.watch(lambda x: jax.numpy.log(x), on_error="warn"))
        with nanguard.testing.capture_events() as events:
            step(-1.0), nanguard.sync()
        print(events[-1]["origin"]["primitive"])
    """
    done = run(script(tmp_path, program))
    assert done.stdout == "log\n", done.stderr


def by_platform(x):
    def on_gpu(x):
        return jnp.sqrt(x)  # culprit

    return jax.lax.platform_dependent(x, cuda=on_gpu, default=jnp.log)


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "plain"])
def test_a_diagnosis_in_a_callback_follows_the_branch_of_the_steps_platform(
    wrap, as_on_an_accelerator
):
    step = nanguard.watch(wrap(by_platform), on_error="warn")
    jax.jit(step)(BAD), nanguard.sync()
    assert_blames_culprit(step.last_report, primitive="sqrt")
    assert step.last_report.environment["backend"] == step.last_report.arrays[0].residency == "gpu"


def test_a_check_in_a_sharded_program_does_without_the_callback_that_a_tpu_lacks(monkeypatch):
    monkeypatch.setattr(platforms, "of_lowering", lambda context: "tpu")
    jax.jit(lambda x: nanguard.check_finite(jnp.log(x)))(sharded(BAD))
    (array,) = failure(nanguard.sync).report.arrays
    assert (array.shape, array.nan, array.residency) == ((4,), 1, "gathered from 4 devices")


def test_a_step_on_the_cpu_of_a_machine_with_a_gpu_keeps_to_the_cpus_branch(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax.export, "default_export_platform", lambda: "cuda")
    for options in ({}, {"at": "ops"}):
        step = nanguard.watch(jax.jit(by_platform), **options)
        assert_same_bits(step(GOOD), jax.jit(by_platform)(GOOD))
        report = failure(step, BAD).report
        assert (report.origin.primitive, report.environment["backend"]) == ("log", "cpu")


@pytest.mark.parametrize("flushes", [True, False])
def test_a_subnormal_is_zero_only_where_the_device_reads_it_so(flushes, monkeypatch):
    assert platforms.flushes_subnormals("cpu", np.dtype("float32"))
    monkeypatch.setattr(platforms, "flushes_subnormals", lambda *_: flushes)
    report = failure(nanguard.watch(jax.jit(lambda x: 1 / x)), np.float32([1e-40])).report
    assert report.cause == ("pole" if flushes else "overflow")
    assert ("reads that as 0" in report.hint) == flushes


@pytest.mark.parametrize("donate", [(), 0])
def test_a_guard_that_xla_cannot_compile_falls_back_and_says_so(donate, monkeypatch, events):
    unknown = jax.ffi.ffi_call("no_such_kernel", jax.ShapeDtypeStruct((2,), np.uint32))
    monkeypatch.setattr(StepScreen, "_on_cpu", lambda *_: unknown())
    step = nanguard.watch(jax.jit(lambda x: logarithm(x), donate_argnums=donate))
    assert_same_bits(step(jnp.array(GOOD)), jax.jit(logarithm)(GOOD))
    (warning,) = named(events, "warning")
    assert warning["kind"] == "not_fused" and "no_such_kernel" in warning["message"]
    assert_blames_culprit(failure(step, jnp.array(BAD)).report)


def test_a_step_that_fails_as_it_runs_is_not_run_twice(events):
    calls = []

    def broken(x):
        calls.append(x)
        raise OSError("the disk is full")

    step = nanguard.watch(jax.jit(lambda x: jax.pure_callback(broken, x, x)))
    with pytest.raises(jax.errors.JaxRuntimeError, match="the disk is full"):
        step(GOOD)
    assert len(calls) == 1 and not named(events, "warning")


@pytest.mark.parametrize("place", ["sharded", "another device"])
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: jax.jit(f).__call__], ids=["jit", "plain"])
def test_the_limits_for_spikes_make_no_implicit_transfer(place, wrap):
    where = jax.NamedSharding(mesh(), jax.P("data")) if place == "sharded" else jax.devices()[2]
    step = nanguard.watch(wrap(lambda w: w.mean()), spikes="return")
    w, large = jax.device_put((GOOD, 100 * GOOD), where)
    with jax.transfer_guard("disallow"):
        for _ in range(40):
            step(w)
        assert failure(step, large).report.verdict == "spike"


def pinned_bytes():
    gc.collect()
    holders = (x for x in gc.get_objects() if type(x) is saved.Saved)
    return sum(x.nbytes for one in holders for x in one._blocks if isinstance(x, jax.Array))


def test_snapshots_take_a_quarter_of_the_pinned_pool_at_most(monkeypatch):
    monkeypatch.setattr(saved, "_on_cpu", lambda array: False)
    monkeypatch.setattr(saved, "_pinned_pool", saved._PinnedPool())
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(4 * 10_000 / 2**30))
    before, leaves = pinned_bytes(), [jnp.full(1000, i, "float32") for i in range(5)]
    for _ in range(2):  # the share is free again once the copies are gone
        copies = None
        copies = list(map(saved.Saved, leaves))
        assert pinned_bytes() - before == 8000
        assert_same_bits([x.restore(may_share=False) for x in copies], leaves)


def test_a_snapshot_goes_to_ordinary_memory_if_others_have_used_up_the_pool(monkeypatch):
    def refuse(*args, **kwargs):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(saved, "_on_cpu", lambda array: False)
    with monkeypatch.context() as patch:
        patch.setattr(jax, "device_put", refuse)
        copy = saved.Saved(jnp.array(GOOD))
    assert_same_bits(copy.restore(may_share=False), GOOD)
