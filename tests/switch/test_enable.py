import copy
import functools
import runpy
import sys
import types

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import ode

import nanguard
from tests import training
from tests.helpers import BAD, GOOD, assert_blames_culprit, failure, logarithm, named

SPELLINGS = {
    "call": lambda f: jax.jit(f),
    "partial": lambda f: functools.partial(jax.jit, donate_argnums=0)(f),
    "factory": lambda f: jax.jit(inline=True)(f),
    "twice": lambda f: jax.jit(jax.jit(f)),
    "of a partial": lambda f: jax.jit(functools.partial(f)),
    "pmap": lambda f: jax.pmap(f),
}


@pytest.mark.parametrize("jit", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_is_guarded_once(jit, events):
    nanguard.enable()
    step = jit(logarithm)
    step(GOOD)
    report = failure(step, BAD).report
    assert_blames_culprit(report)
    assert (report.function, report.step) == ("logarithm", 1)
    assert len(named(events, "started")) == len(named(events, "failure")) == 1


def test_a_function_with_no_loss_and_no_state_is_told_how_to_opt_out():
    nanguard.enable()
    helper = jax.jit(logarithm)
    helper(GOOD)
    assert 'NANGUARD_EXCLUDE="logarithm"' in failure(helper, BAD).report.hint


def test_context_managers_nest_and_restore_jax():
    real = jax.jit, jax.pmap
    with nanguard.enable():
        step = jax.jit(logarithm)
        with nanguard.disable():
            step(BAD)
            made_in_pause = jax.jit(logarithm)
            failure(nanguard.watch(step), BAD)
        with nanguard.enable(on_error="warn"):
            step(BAD)
        failure(step, BAD)
        failure(made_in_pause, BAD)
    assert np.isnan(step(BAD)[2])
    assert (jax.jit, jax.pmap) == real


def test_globals_that_were_jitted_before_are_guarded(monkeypatch):
    module = types.ModuleType("earlier")
    module.__file__, module.step, module.jit = __file__, (step := jax.jit(logarithm)), jax.jit
    monkeypatch.setitem(sys.modules, "earlier", module)
    with nanguard.enable():
        failure(module.step, BAD)
        failure(module.jit(logarithm), BAD)
    assert module.step is step


def test_jaxs_own_helpers_and_inner_jits_pass(events, monkeypatch):
    monkeypatch.setenv("NANGUARD_ONLY", "*")
    nanguard.enable()
    odeint = runpy.run_path(ode.__file__)["odeint"]  # jitted only now, as by a late import
    assert np.isnan(odeint(lambda y, t: y, np.float32("nan"), jnp.arange(2.0))).all()
    inner = jax.jit(logarithm)
    jax.jit(lambda x: jnp.nan_to_num(inner(x)))(BAD)
    assert len(named(events, "started")) == 1


@pytest.mark.parametrize(
    "build",
    [
        lambda watch: watch(jax.jit(logarithm)),
        lambda watch: jax.jit(watch(logarithm)),
        lambda watch: watch(functools.partial(jax.jit(logarithm))),
    ],
)
def test_an_explicit_watch_keeps_its_options(build, events):
    nanguard.enable()
    jax.block_until_ready(build(nanguard.watch(on_error="warn"))(BAD))
    nanguard.sync()
    assert len(named(events, "failure")) == 1


def test_inf_on_purpose_warns_once_and_computed_inf_still_fails(events):
    nanguard.enable()
    plateau = optax.contrib.reduce_on_plateau(accumulation_size=50)
    state = jax.jit(lambda w: plateau.init(w))(GOOD)
    step = jax.jit(lambda state, x: (plateau.update(x, state, value=1.0)[1], 1 / x))
    for _ in range(3):
        state, _ = step(state, GOOD)
    assert [event["kind"] for event in named(events, "warning")] == ["inf_allowed"] * 2
    assert [array.path for array in failure(step, state, GOOD * 0).report.arrays] == ["return[1]"]


@pytest.mark.parametrize(
    ("name", "value", "fails"),
    [
        ("NANGUARD_ONLY", "log*", True),
        ("NANGUARD_ONLY", "train*, eval*", False),
        ("NANGUARD_EXCLUDE", "logarithm", False),
        ("NANGUARD_IGNORE", "return", False),
        ("NANGUARD_ALLOW_INF", "return", False),
        ("NANGUARD_ALLOW_INF", "other", True),
        ("NANGUARD", "0", False),
    ],
)
def test_the_environment_narrows_it(name, value, fails, monkeypatch, events):
    monkeypatch.setenv(name, value)
    nanguard.enable(on_error="warn")
    jax.jit(logarithm)(GOOD * 0)
    assert len(named(events, "failure")) == fails


def test_skip_applies_only_where_there_is_state():
    nanguard.enable(on_error="skip")
    assert np.isfinite(training.train(jax.jit(training.step), 4, {1})["params"]["w"]).all()
    failure(jax.jit(lambda x: logarithm(x).sum()), BAD)


def test_a_guarded_function_still_acts_like_a_jitted_one():
    nanguard.enable()
    step = jax.jit(logarithm)
    assert isinstance(step, jax.stages.Wrapped)
    assert "stablehlo.log" in step.lower(GOOD).as_text()
    np.testing.assert_array_equal(cloudpickle.loads(cloudpickle.dumps(step))(GOOD), step(GOOD))
    failure(copy.deepcopy(step), BAD)


def test_the_step_count_outlives_a_pause_and_other_options():
    nanguard.enable()
    step = jax.jit(logarithm)
    step(GOOD)
    with nanguard.disable():
        step(GOOD)
    with nanguard.enable(on_error="warn"):
        step(GOOD)
    assert failure(step, BAD).report.step == 2
