import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard
from tests import training
from tests.helpers import BAD, GOOD, assert_blames_culprit, assert_same_bits, failure, logarithm

WAYS = {
    "lower": lambda step, *args: nanguard.watch(step).lower(*args).compile(),
    "trace": lambda step, *args: nanguard.watch(step).trace(*args).lower().compile(),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_it_is_the_bare_executable_and_guarded(way):
    def step(scale, x):
        return logarithm(x) * scale

    jitted, example = jax.jit(step, static_argnums=0), jax.ShapeDtypeStruct((4,), jnp.float32)
    bare, compiled = jitted.lower(3, example).compile(), way(jitted, 3, example)
    assert isinstance(compiled, jax.stages.Compiled)
    assert (compiled.out_tree, compiled.input_shardings) == (bare.out_tree, bare.input_shardings)
    assert_same_bits(compiled(GOOD), bare(GOOD))
    assert_blames_culprit(failure(compiled, BAD).report)
    assert compiled.last_report.step == 1
    assert failure(compiled, GOOD * np.nan).report.origin.input == "x"
    with pytest.raises(TypeError):
        compiled(GOOD[:2])


@pytest.mark.parametrize("options", [{}, {"lag": 1}, {"on_error": "skip"}], ids=str)
def test_donated_state_comes_back(options):
    step = jax.jit(training.step, donate_argnums=0)
    state, expected = training.new_state(), training.new_state()
    compiled = nanguard.watch(step, **options).lower(state, training.batch(0)).compile()
    for i in range(5):
        state, expected = (
            compiled(state, training.batch(i))[0],
            step(expected, training.batch(i))[0],
        )
    try:
        state = compiled(state, training.batch(5, poisoned=True))[0]
        nanguard.sync()
    except nanguard.NumericalInstabilityException as error:
        state = error.inputs[0][0]
    assert_same_bits(state["params"], expected["params"])


def test_a_step_that_prints_is_not_run_again_to_get_its_state_back():
    seen = []

    def step(state, x):
        jax.debug.callback(seen.append, x)
        return state + jnp.log(x)

    compiled = nanguard.watch(jax.jit(step, donate_argnums=0)).lower(GOOD, GOOD).compile()
    state = jnp.zeros(4)
    for _ in range(4):
        state = compiled(state, GOOD)
    np.testing.assert_allclose(failure(compiled, state, BAD).inputs[0][0], 4 * np.log(GOOD), 1e-6)
    jax.effects_barrier()
    assert len(seen) == 5


def test_the_switch_guards_it_while_it_is_on():
    with nanguard.enable():
        compiled = jax.jit(logarithm).lower(GOOD).compile()
        assert_blames_culprit(failure(compiled, BAD).report)
    assert np.isnan(compiled(BAD)).any()
