"""The screen that a GPU or TPU is given: run on the CPU, and lowered for those platforms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nanguard
from nanguard._arrays import reductions
from nanguard._runners.fused import FusedRunner
from tests.helpers import assert_same_bits, failure, mesh, named

SIZE = 20_000  # large enough for a digest
ADAM = optax.adam(1e-2)


def new_state(dtype="float32"):
    weights = {"a": jnp.linspace(1, 2, SIZE, dtype=dtype), "b": jnp.ones(3, dtype)}
    return weights, ADAM.init(weights)


def adam_step(state, gradient):
    grads = {"a": gradient.astype(state[0]["a"].dtype), "b": state[0]["b"]}
    updates, moments = ADAM.update(grads, state[1])
    return (optax.apply_updates(state[0], updates), moments), state[0]["b"].sum()


def gradient(last=1.0):
    return jnp.ones(SIZE).at[-1].set(last)


def lowered(platform, function, *args, **options):
    jitted = jax.jit(function, donate_argnums=options.pop("donate", 0))
    runner = FusedRunner(jitted, nanguard.watch(jitted, **options)._guard.options)
    limits = [jnp.zeros(16, "float32")] if "spikes" in options else []
    return runner.compiled.trace(*limits, *args).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(
    ("dtype", "too_large"),
    [
        ("float32", 1e30),
        ("float64", 1e200),
        ("bfloat16", 1e30),
        ("float16", 6e4),
        ("complex64", 1e30),
    ],
)
def test_one_bad_element_of_one_array_of_an_update_is_found(
    dtype, too_large, on_error, as_on_an_accelerator
):
    @jax.jit(donate_argnums=0)
    def bare(state, g):
        return {"w": state["w"] - g / 8, "squares": state["squares"] + g * g}

    with jax.enable_x64(dtype == "float64"):
        step = nanguard.watch(bare, on_error=on_error, max_skips=0, diagnose_timeout=0)
        ones = jnp.ones(SIZE, dtype)
        state = step({"w": ones + 1, "squares": ones + 2}, ones)
        report = failure(step, state, ones.at[-1].set(too_large)).report
    assert [(x.path, x.finite) for x in report.arrays] == [("return['squares']", SIZE - 1)]


def test_a_healthy_run_is_the_bare_one_and_a_rewind_is_exact(as_on_an_accelerator):
    bare = jax.jit(lambda *args: adam_step(*args), donate_argnums=0)
    step, own, theirs = nanguard.watch(bare), new_state(), new_state()
    for number in range(5):
        (own, _), (theirs, _) = step(own, gradient(number)), bare(theirs, gradient(number))
    error = failure(step, own, gradient(np.nan))
    assert_same_bits(error.inputs[0][0], theirs)
    assert "slightly different" not in (error.report.hint or "")


def test_each_array_of_an_update_keeps_its_own_condition(as_on_an_accelerator):
    def spread(x):
        return {"ignored": (y := x * 2) / 0 * 0, "mask": y / 0, "checked": y + 1}

    options = {"ignore": "*ignored*", "allow_inf": "*mask*", "lag": 1}
    step = nanguard.watch(jax.jit(spread), **options)
    step(gradient()), nanguard.sync()
    for last, path in [(0.0, "return['mask']"), (3e38, "return['checked']")]:
        step(gradient(last))
        assert [x.path for x in failure(nanguard.sync).report.arrays] == [path]


def test_an_update_in_host_memory_is_screened_in_the_step(as_on_an_accelerator, events):
    host = jax.NamedSharding(mesh(), jax.P(), memory_kind="pinned_host")
    bare = jax.jit(lambda w, g: w + jax.device_put(g, jax.memory.Space.Host), out_shardings=host)
    step, w = nanguard.watch(bare, diagnose_timeout=0), jax.device_put(gradient(), host)
    assert failure(step, step(w, gradient()), gradient(np.inf)).report.arrays[0].posinf == 1
    assert not named(events, "warning")


def test_a_python_float_among_the_results_is_no_wide_scalar(events):
    step = nanguard.watch(jax.jit(lambda x: (x, {"rate": 0.5})), at="ops")
    step(gradient())
    assert step.history["return[1]['rate']"]["values"] == [0.5] and not named(events, "warning")


def test_a_weight_and_its_moments_share_one_digest():
    text = lowered("cuda", adam_step, new_state(), gradient())
    assert text.count("call @_digest(") == 1 and "_digest" not in lowered(
        "cpu", adam_step, new_state(), gradient()
    )
    assert f"({', '.join([f'tensor<{SIZE}xf32>'] * 3)}) -> tensor<{SIZE}xui8>" in text


@pytest.mark.parametrize("changed", range(3))
def test_a_digest_shows_any_small_change_or_flipped_bit_and_most_others(changed):
    random = np.random.default_rng(0)
    words = random.integers(1 << 8, 1 << 31, (3, 50_000), dtype=np.uint32)
    small = random.integers(1, 255, 50_000) * random.choice([-1, 1], 50_000)

    def share_missed(new):
        others = [new.astype(np.uint32) if i == changed else x for i, x in enumerate(words)]
        before, after = (reductions._digest(list(x), ("nothing",) * 3) for x in (words, others))
        assert before.max() == 254
        return float(np.mean(before == after))

    assert share_missed(words[changed] + small) == 0
    assert share_missed(words[changed] ^ 1 << random.integers(0, 32, 50_000)) == 0
    assert share_missed(random.integers(0, 1 << 32, 50_000)) == pytest.approx(1 / 255, rel=0.25)


KINDS = {
    "watch": {},
    "no donation": {"donate": ()},
    "lag": {"lag": 1},
    "skip": {"on_error": "skip", "lag": 1},
    "skip, no donation": {"on_error": "skip", "lag": 1, "donate": ()},
    "rollback": {"on_error": "rollback", "spikes": "return[1]"},
    "history": {"history": 4},
    "boundaries": {"at": "ops"},
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_every_kind_of_guard_lowers_with_no_callback_and_no_branch(platform, kind):
    def checked(state, batch):
        return adam_step(state, nanguard.check_finite(batch))

    with jax.enable_x64(True):
        text = lowered(platform, checked, new_state("float64"), gradient(), **KINDS[kind])
    casts = [line for line in text.splitlines() if "bitcast_convert" in line and "64>" in line]
    assert bool(casts) == (platform == "cuda")  # a TPU has no such instruction
    assert "callback" not in text and "stablehlo.while" not in text


def test_wide_scalars_arrive_as_a_tpu_sends_them(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, tpu, default: tpu(*args))
    with jax.enable_x64(True):
        step = nanguard.watch(jax.jit(lambda x: {"loss": x / 3, "top": x * np.inf}), allow_inf=True)
        step(jnp.float64(1))
    jax.clear_caches()
    assert step.history["return['loss']"]["values"] == [pytest.approx(1 / 3, rel=1e-14, abs=0)]
    assert step.history["return['top']"]["values"] == ["inf"]
