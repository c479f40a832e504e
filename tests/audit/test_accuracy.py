"""How wrong the results are, which line is at fault, and what widening it gives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import nanguard
from nanguard._audit import accuracy
from tests.helpers import mesh, sharded

pytestmark = pytest.mark.slow

BF16 = jnp.bfloat16
RAMP = np.linspace(0.1, 1, 256).astype(BF16)


def relative_error(result, true):
    result, true = np.float64(result), np.float64(true)
    return np.linalg.norm(result - true) / np.linalg.norm(true)


def worst(audit):
    return max(audit.lines, key=lambda line: line.error_share or 0)


def positions(x):
    scaled = x * 1.5 + 0.25
    angle = (jnp.arange(len(x)) + 2000).astype(x.dtype) * 0.5  # loses
    return scaled * jnp.cos(angle)


def small_effect(x):
    side = ((x + 512) - 512) * 1e-4
    main = (x + 16) - 16  # loses
    return main + side


def running_sum(x, length):
    def add(total, _):
        term = x * 0.9
        return total + term, None  # loses

    return lax.scan(add, jnp.full_like(x, 200), length=length)[0] - 200


def summed_by_while(x):
    def add(state):
        term = x * 0.9
        return state[0] + 1, state[1] + term  # loses

    return lax.while_loop(lambda state: state[0] < 900, add, (0, jnp.zeros_like(x)))[1]


def moving_average(x):
    gradient = jnp.sin(x)
    decayed = 0.999 * x  # loses
    return (decayed - x) * gradient


def changed_argmax(x):
    table = jnp.cos(x * 1.5)
    scores = x + 300  # loses
    return table[jnp.argmax(scores)]


def changed_branch(x):
    size = x.max() * 0.5
    margin = (size + 300) - 300  # loses
    return lax.cond(margin > 0.25, lambda: x * 3, lambda: x * 0.7)


@jax.grad
def lossy_gradient(x):
    y = jnp.tanh(x) * 1.3
    z = (y + 64) - 64  # loses
    return jnp.sum(z**2)


def absorbed_overflow(x):
    x = x.astype(jnp.float16) * 300
    squares = x * x  # loses
    return x * lax.rsqrt(squares.mean())


STEPS = {
    "positions": positions,
    "small effect": small_effect,
    "short scan": functools.partial(running_sum, length=8),
    "long scan": functools.partial(running_sum, length=900),
    "while": summed_by_while,
    "constant": moving_average,
    "argmax": changed_argmax,
    "branch": changed_branch,
    "gradient": lossy_gradient,
}


@pytest.mark.parametrize("by_estimate", [False, True])
@pytest.mark.parametrize("name", STEPS)
def test_the_error_is_measured_and_put_on_its_line(name, by_estimate, monkeypatch):
    if by_estimate:
        monkeypatch.setattr(accuracy, "_MOST_WORK", 0)
    step, x = STEPS[name], jnp.asarray(RAMP)
    audit = nanguard.audit(step, x)
    assert (audit.reference, audit.reason) == ("float32", None)
    error = relative_error(step(x), step(np.float32(x)))
    assert audit.errors == {"return": pytest.approx(error, rel=0.02)}
    assert "# loses" in worst(audit).source and worst(audit).error_share > 0.7
    assert audit.lines[0] == audit.widen[0] == worst(audit)
    assert audit.errors_if_widened["return"] < error / 10


def test_an_absorbed_overflow_is_an_error_like_any_other():
    audit = nanguard.audit(absorbed_overflow, np.float32(RAMP))
    assert (audit.errors["return"], worst(audit).source.endswith("# loses")) == (1, True)
    assert audit.errors_if_widened["return"] < 0.01


def test_widening_by_hand_gives_the_error_that_was_promised():
    def by_hand(x):
        scaled = x * 1.5 + 0.25
        angle = (jnp.arange(len(x)) + 2000).astype(jnp.float32) * 0.5
        return (scaled * jnp.cos(angle)).astype(x.dtype)

    audit = nanguard.audit(positions, x := jnp.asarray(RAMP))
    assert [line.source.split()[0] for line in audit.widen] == ["angle", "return"]
    error = relative_error(by_hand(x), positions(np.float32(x)))
    assert audit.errors_if_widened["return"] == pytest.approx(error, rel=0.01)
    assert "with test_accuracy.py" in str(audit).splitlines()[0].lower()


def test_a_constant_is_wide_in_the_reference_even_if_the_code_names_the_dtype():
    step = jax.jit(lambda x: moving_average(x.astype(BF16)))
    audit = nanguard.audit(step, np.float32(RAMP))
    assert (audit.errors["return"], "# loses" in worst(audit).source) == (1, True)
    assert not step(np.float32(RAMP)).any()  # its own trace is as it was


def test_float32_is_held_against_float64():
    def variance(x):
        shifted = x * 1.1
        return jnp.mean(shifted**2) - jnp.mean(shifted) ** 2  # loses

    audit = nanguard.audit(variance, np.float32(np.random.default_rng(0).normal(3000, 1, 64)))
    assert (audit.reference, [line.source[-7:] for line in audit.widen]) == ("float64", ["# loses"])


def test_a_matmuls_precision_counts_as_rounding():
    def step(a, b):
        a = jnp.sin(a)
        return jnp.dot(a, b, precision="BF16_BF16_F32")  # loses

    a, b = np.float32(np.random.default_rng(0).normal(size=(2, 64, 64)))
    rounded = np.float64(np.sin(a).astype(BF16)) @ np.float64(b.astype(BF16))
    error = relative_error(rounded, np.sin(np.float64(a)) @ b)
    audit = nanguard.audit(step, a, b)
    assert audit.errors["return"] == pytest.approx(error, rel=0.1) and error > 1e-3
    assert (audit.widen, "# loses" in worst(audit).source) == ((worst(audit),), True)


def test_an_error_inside_a_shard_map_is_found():
    step = jax.shard_map(small_effect, mesh=mesh(), in_specs=jax.P("data"), out_specs=jax.P("data"))
    audit = nanguard.audit(step, sharded(RAMP))
    assert ("# loses" in worst(audit).source, audit.widen) == (True, (worst(audit),))


def test_a_sound_step_needs_nothing_and_draws_the_same_random_numbers():
    def step(x, key):
        return jnp.tanh(x) * 3 + jax.random.normal(key, x.shape, x.dtype), jax.random.split(key)

    audit = nanguard.audit(step, jnp.asarray(RAMP), jax.random.key(0))
    assert 0 < audit.errors.pop("return[0]") < 0.01
    assert (audit.errors, audit.widen, audit.errors_if_widened) == ({}, (), {})


def test_a_gradient_that_is_zero_in_real_arithmetic_raises_no_alarm():
    def loss(weights):
        return jax.nn.log_softmax(jnp.sin(weights["scores"]) + weights["shift"])[3]

    audit = nanguard.audit(jax.grad(loss), {"scores": np.float32(RAMP), "shift": jnp.float32(0.3)})
    assert audit.errors["return['shift']"] > 100
    assert (audit.widen, "are within" in str(audit)) == ((), True)


def test_without_a_reference_the_rest_is_there_and_the_audit_says_why():
    with jax.enable_x64(True):
        audit = nanguard.audit(lambda x: x * 1e9, np.float64([1, 2]))
    assert (audit.reference, audit.errors, audit.lines[0].absmax) == (None, {}, 2e9)
    assert "because JAX has no floats wider than float64" in str(audit)


def test_a_loop_that_ends_only_by_rounding_does_not_hang_the_reference():
    def count(x):
        return lax.while_loop(lambda y: y + 1 != y, lambda y: y + 1, x)

    audit = nanguard.audit(count, jnp.zeros((), BF16))
    assert (audit.reference, "still going" in audit.reason) == (None, True)


def test_in_a_large_step_an_error_that_cancels_is_not_blamed(monkeypatch):
    def shifted(x):
        shift = jnp.sum(x) * 1.7
        logits = jnp.sin(x * 40)  # loses
        return jax.nn.softmax(logits.astype(np.float32) * 3 + shift.astype(np.float32) * 30)

    monkeypatch.setattr(accuracy, "_MOST_WORK", 0)
    audit = nanguard.audit(shifted, jnp.asarray(RAMP))
    assert "# loses" in worst(audit).source and worst(audit).error_share > 0.9
