import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard
from tests.helpers import BAD, GOOD, assert_blames_culprit, failure, logarithm, named, sharded

TRANSFORMS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "grad": lambda f: jax.grad(lambda x: f(x).sum()),
    "vmap": lambda f: jax.jit(jax.vmap(f)),
    "scan": lambda f: lambda xs: jax.lax.scan(lambda _, x: (None, f(x)), None, xs)[1],
    "sharded": lambda f: lambda x: jax.jit(f)(sharded(x)),
}


def real_exception(fn, *args):
    """Outside a watch JAX raises its own error, and `sync` gives the real one."""

    def call():
        try:
            jax.block_until_ready(fn(*args))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            assert "nanguard.sync()" in str(error)
        nanguard.sync()

    return failure(call)


def test_check_finite_returns_its_argument():
    tree = [jnp.ones(2), 3, True, "text", None, jax.random.key(0), np.float16([6e4, 6e4])]
    tree.append(jax.ShapeDtypeStruct((2,), jnp.float32))
    assert nanguard.check_finite(tree) is tree


@pytest.mark.parametrize(
    "leaf",
    [
        math.inf,
        complex(0, math.nan),
        np.float64("nan"),
        np.float16([1, np.inf]),
        np.array([np.nan], jnp.bfloat16),
        np.array([np.nan], jnp.float8_e4m3fn),
    ],
)
@pytest.mark.parametrize("place", [lambda x: x, jnp.asarray])
def test_check_finite_names_the_bad_leaf(leaf, place, events):
    report = failure(nanguard.check_finite, {"ok": 1.0, "bad": place(leaf)}, "encoder").report
    assert ([array.path for array in report.arrays], report.context) == (["x['bad']"], "encoder")
    assert len(named(events, "failure")) == 1


def test_large_float64_on_the_host_is_finite():
    assert nanguard.check_finite(np.array([1e300])) == 1e300


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_check_finite_under_transforms(transform, events):
    checked = transform(lambda x: nanguard.check_finite(jnp.log(x), "after log"))
    np.testing.assert_array_equal(checked(GOOD), transform(jnp.log)(GOOD))
    report = real_exception(checked, BAD).report
    assert "after log" in report.context
    assert report.arrays[0].nan == 1
    assert len(named(events, "failure")) == 1
    assert jnp.ones(2).sum() == 2  # JAX still works


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_check_reports_its_values(transform):
    def fn(x):
        nanguard.check(x > 0, "x must be {positive}", x=x)
        return x * 2

    transform(fn)(GOOD)
    report = real_exception(transform(fn), BAD).report
    assert report.verdict == "assertion"
    assert "x must be {positive}" in str(report)
    assert report.arrays[0].path == "x"


def test_check_shows_the_value_that_failed():
    assert "rate = -3" in str(failure(nanguard.check, False, "bad", rate=jnp.float32(-3)))


def test_check_refuses_a_predicate_that_is_not_boolean():
    with pytest.raises(nanguard.NanguardError, match="boolean predicate"):
        nanguard.check(jnp.ones(2), "oops")


def test_check_finite_under_a_watch_is_diagnosed_and_needs_no_callback(monkeypatch, tmp_path):
    def step(x):
        return jnp.argmax(nanguard.check_finite(logarithm(x), "logits"))

    monkeypatch.setenv("NANGUARD_DUMP", str(tmp_path))
    watched = nanguard.watch(jax.jit(step))
    assert watched(GOOD) == 3
    (folder,) = tmp_path.iterdir()
    assert "callback" in (folder / "before.stablehlo").read_text().split("#loc")[0]
    assert "custom-call" not in (folder / "optimized.hlo").read_text()
    report = failure(watched, BAD).report
    assert report.context == "logits"
    assert_blames_culprit(report)


def test_static_assert():
    @jax.jit
    def fn(x):
        nanguard.static_assert(x.ndim == 1, "x must be a vector")
        return x

    fn(GOOD)
    with pytest.raises(AssertionError, match="x must be a vector"):
        fn(1.0)
    with pytest.raises(nanguard.NanguardError, match=r"Use nanguard\.check"):
        jax.jit(lambda x: nanguard.static_assert(x > 0))(1.0)


def test_checks_do_nothing_when_switched_off(monkeypatch):
    monkeypatch.setenv("NANGUARD", " Off ")
    assert math.isnan(nanguard.check_finite(math.nan))
    nanguard.check(False, "ignored")
    nanguard.static_assert(False)
    step = jax.jit(logarithm)
    assert nanguard.watch(step) is step
    with pytest.warns(UserWarning, match="will not skip"):
        nanguard.watch(step, on_error="skip")
