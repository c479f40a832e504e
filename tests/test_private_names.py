"""JAX may drop any private name. The guard then says so once, and still detects."""

import contextlib
import importlib
import logging
import re
import types
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl

import nanguard
from nanguard._compat import jaxprs, self_check
from nanguard._inline import primitive
from tests.helpers import BAD, GOOD, ROOT, failure, logarithm, mesh, sharded
from tests.test_checks import real_exception

SOURCE = "".join(path.read_text() for path in (ROOT / "nanguard").rglob("*.py"))
NAMES = sorted(set(re.findall(r'private\(\s*"([\w.]+)"', SOURCE)))


def watched(fn, place=jnp.asarray):
    def run():
        step = nanguard.watch(jax.jit(lambda x: fn(x), donate_argnums=0))
        for _ in range(3):
            step(place(GOOD))
        return failure(step, place(BAD)).report

    return run


def inside_a_jit(outer=lambda f: f, **options):
    def run():
        step = jax.jit(outer(nanguard.watch(lambda x: logarithm(x), **options)))
        step(GOOD)
        return real_exception(step, BAD).report

    return run


def with_no_cpu_in_sight():
    local_devices = jax.local_devices

    def without_cpu(backend=None):
        return local_devices(backend=backend and "none")

    with mock.patch.object(jax, "local_devices", without_cpu):
        return inside_a_jit()()


def around_a_checked_jit():
    checked = jax.jit(lambda x: nanguard.check_finite(logarithm(x)))
    return failure(nanguard.watch(lambda x: checked(x)), BAD).report


def through_a_ref(x):
    return jax.new_ref(logarithm(x))[...]


def in_a_kernel(x):
    def kernel(x, out):
        out[...] = logarithm(x[...])

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)


def on_each_device(x):
    def mean(x):
        return jax.lax.psum(logarithm(x), "data")

    return jax.shard_map(mean, mesh=mesh(), in_specs=jax.P("data"), out_specs=jax.P())(x)


def weak_input_in_a_bundle(folder):
    step = nanguard.watch(jax.jit(logarithm), bundle_dir=folder)
    report = failure(step, jnp.asarray(-1.0)).report
    assert nanguard.load_bundle(*folder.iterdir()).inputs[0][0] == -1
    return report


def a_librarys_loop():
    library = {}
    source = "def fit(step, x):\n    y = step(x)\n    float(y[0])\n    return y"
    exec(compile(source, "site-packages/library.py", "exec"), library)
    return failure(nanguard.watch(library["fit"]), logarithm, BAD).report


def asking_for_a_fix():
    return nanguard.diagnose(nanguard.watch(jax.jit(lambda x: x / x), find_fixes=True), GOOD * 0)


def audited_in_bfloat16():
    assert nanguard.audit(logarithm, GOOD.astype(jnp.bfloat16)).lines
    return watched(logarithm)()


# A program that needs each name. A name that is added to the source must be added here.
USES = {
    "checkify.Error": inside_a_jit(via="checkify"),
    "checkify.error_checks": inside_a_jit(via="checkify"),
    "config._check_vma": watched(on_each_device, sharded),
    "config.hlo_source_file_canonicalization_regex": asking_for_a_fix,
    "config.trace_context": asking_for_a_fix,
    "core.EvalTrace": a_librarys_loop,
    "core.set_current_trace": a_librarys_loop,
    "debugging._debug_partial_eval_custom": inside_a_jit(jax.checkpoint),
    "debugging.debug_callback_p": inside_a_jit(),
    "dispatch.runtime_tokens": around_a_checked_jit,
    "interpreters.partial_eval.const_fold_rules": audited_in_bfloat16,
    "lax.lax._convert_element_type": weak_input_in_a_bundle,
    "lib.xla_client": with_no_cpu_in_sight,
    "pallas.hlo_interpreter.pallas_call_hlo_interpret": watched(in_a_kernel),
    "pjit._cpp_pjit": watched(logarithm),
    "shard_map.eager_rules": inside_a_jit(),
    "sharding_impls.UNSPECIFIED": watched(logarithm),
    "source_info_util.current": a_librarys_loop,
    "state.discharge.discharge_state": watched(through_a_ref),
    "tree_util.none_leaf_registry": watched(logarithm),
    "xla_bridge._backends": with_no_cpu_in_sight,
}


@pytest.fixture
def drop(monkeypatch):
    """JAX itself still needs the name, so it is gone only from the module that nanguard gets."""

    def drop_name(name):
        module, _, attribute = f"jax._src.{name}".rpartition(".")
        without = types.ModuleType(module)
        vars(without).update(vars(importlib.import_module(module)))
        delattr(without, attribute)
        load = {module: without}.get
        modules = types.SimpleNamespace(
            import_module=lambda x: load(x) or importlib.import_module(x)
        )
        monkeypatch.setattr("nanguard._compat.importlib", modules)

    caches = primitive._callback_primitive, primitive._checkify_primitive
    for cache in caches:
        cache.cache_clear()
    yield drop_name
    monkeypatch.undo()
    for cache in caches:
        cache.cache_clear()
    with contextlib.suppress(nanguard.NanguardError):
        nanguard.sync()


@pytest.mark.parametrize("name", NAMES)
def test_a_name_that_is_gone(name, drop, caplog, tmp_path):
    drop(name)
    use = USES[name]
    report = use(tmp_path) if use is weak_input_in_a_bundle else use()
    assert report.arrays[0].nan
    said = [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
    said += filter(None, [report.fix_status])
    assert sum(f"has no jax._src.{name}" in line for line in said) == 1


def test_a_jit_whose_settings_cannot_be_read(monkeypatch, events, as_released):
    monkeypatch.setattr(type(jax.jit(logarithm)), "__getstate__", lambda self: {})
    assert watched(logarithm)().origin.primitive == "log"
    assert [event["kind"] for event in events if "kind" in event] == ["not_fused"]


@pytest.mark.parametrize(
    ("name", "changed", "words"),
    [
        ("REMAT_SCOPE", "renamed", "jax.checkpoint"),
        ("is_in_where", lambda calls: False, "jnp.where"),
        ("scopes_and_transforms", lambda eqn: ((), ()), "derivatives"),
    ],
)
def test_no_origin_is_given_if_jax_records_its_source_differently(
    name, changed, words, monkeypatch, request
):
    request.addfinalizer(self_check._missing.cache_clear)
    self_check._missing.cache_clear()
    monkeypatch.setattr(jaxprs, name, changed)
    report = watched(logarithm)()
    assert (report.origin, report.arrays[0].nan) == (None, 1)
    assert words in report.reason
