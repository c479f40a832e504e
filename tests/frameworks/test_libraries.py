import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.dynamic_scale import DynamicScale

import nanguard
from tests.helpers import BAD, GOOD, assert_blames_culprit, failure, logarithm, named


def renamed(fn, suffix):
    """`filter_jit` keeps one jit for each name, which an earlier test may have made."""

    def step(x):
        return fn(x)

    step.__name__ = step.__qualname__ = f"{fn.__name__}_{suffix}"
    return step


def checked(x):
    y = logarithm(x)
    return eqx.error_if(y, ~jnp.isfinite(y).all() | (x[0] > 5), "the solver gave up")


@pytest.mark.parametrize("jit", [lambda fn: jax.jit(fn), eqx.filter_jit], ids=["jax", "equinox"])
@pytest.mark.parametrize("by_switch", [False, True])
def test_an_error_that_a_nan_led_to_goes_through_with_the_report(jit, by_switch, events):
    if by_switch:
        nanguard.enable()
    step = jit(renamed(checked, by_switch))
    step = step if by_switch else nanguard.watch(step)
    for x, is_explained in ((BAD, True), (GOOD * 9, False)):
        with pytest.raises(Exception, match="the solver gave up") as caught:
            jax.block_until_ready(step(x))
        text = str(caught.value) + "".join(getattr(caught.value, "__notes__", []))
        assert not isinstance(caught.value, nanguard.NanguardError)
        assert text.count("Origin   log") == is_explained
    assert len(named(events, "failure")) == 1


def test_diagnose_returns_the_report_of_such_an_error():
    assert_blames_culprit(nanguard.diagnose(jax.jit(checked), BAD))


def test_a_solver_that_runs_out_of_steps_is_explained_only_if_it_met_nan():
    @jax.jit
    def solve(start):
        term = diffrax.ODETerm(lambda t, y, _: jnp.sqrt(y))  # culprit
        controller = diffrax.PIDController(1e-6, 1e-6)
        options = {"stepsize_controller": controller, "max_steps": 3}
        return diffrax.diffeqsolve(term, diffrax.Heun(), 0, 3.0, 0.1, start, **options).ys

    assert_blames_culprit(nanguard.diagnose(solve, -1.0))
    with pytest.raises(Exception, match="maximum number of solver steps"):
        nanguard.diagnose(solve, 1.0)


@pytest.mark.parametrize("jit", [nnx.jit, eqx.filter_jit])
@pytest.mark.parametrize("by_switch", [False, True])
def test_a_frameworks_jit_stays_guarded_when_compiled_ahead_of_time(jit, by_switch):
    if by_switch:
        nanguard.enable()
    step = jit(renamed(logarithm, by_switch))
    step = step if by_switch else nanguard.watch(step)
    compiled = step.lower(jnp.asarray(GOOD)).compile()
    np.testing.assert_array_equal(compiled(jnp.asarray(GOOD)), logarithm(GOOD))
    assert_blames_culprit(failure(compiled, jnp.asarray(BAD)).report)


def test_a_step_that_the_loss_scale_skips_is_no_failure_under_the_switch(events):
    def step(w, scale):
        def loss(w):
            return jnp.sum(jnp.sqrt(w).astype(jnp.float16) ** 4).astype(jnp.float32)

        scale, ok, value, grads = scale.value_and_grad(loss)(w)
        metrics = {"loss": value, "grad_norm": optax.tree.norm(grads)}
        return jnp.where(ok, w - 0.1 * grads, w), scale, metrics

    nanguard.enable()
    step = jax.jit(step)
    w, scale, metrics = step(jnp.ones(2), DynamicScale())
    assert not np.isfinite(metrics["grad_norm"])
    assert [event["leaves"] for event in named(events, "warning")] == [["return[2]['grad_norm']"]]
    assert failure(step, -w, scale).report.origin.primitive == "sqrt"


@pytest.mark.parametrize(
    "transform", [nnx.grad, nnx.value_and_grad, nnx.vmap, eqx.filter_grad, eqx.filter_vmap]
)
def test_a_frameworks_transform_with_no_jit_is_guarded(transform):
    class Model(nnx.Module):
        def __init__(self, x):
            self.w = nnx.Param(jnp.asarray(x))

    def loss(model):
        return jnp.sqrt(model.w[...] if isinstance(model, Model) else model).sum()  # culprit

    make = Model if transform.__module__.startswith("flax") else jnp.asarray
    bare, reports = transform(loss)(make(BAD)), []
    nanguard.enable(on_error=reports.append)
    np.testing.assert_equal(
        *(jax.device_get(jax.tree.leaves(x)) for x in (transform(loss)(make(BAD)), bare))
    )
    (report,) = reports
    if transform not in (nnx.grad, nnx.value_and_grad):  # what these hand to JAX can run only once
        assert_blames_culprit(report)


def test_a_timeout_behind_error_if_is_said():
    def solve(x):
        return eqx.error_if(y := jnp.sqrt(x), ~jnp.isfinite(y), "the solver gave up")

    with pytest.raises(Exception, match="the solver gave up") as caught:
        nanguard.watch(eqx.filter_jit(solve), diagnose_timeout=0)(jnp.array(-1.0))
    notes = getattr(caught.value, "__notes__", [])
    assert "diagnose_timeout=0" in " ".join([str(caught.value), *notes])
