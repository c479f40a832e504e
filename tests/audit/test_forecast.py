"""What a float32 step would do in a narrower dtype, layer by layer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import nanguard


def overflowing(audit):
    return [line for line in audit.lines if "float16" in line.would_overflow]


def block(x, layer):
    hidden = x @ layer["w"]
    return jnp.tanh(hidden)


def unrolled(layers, x):
    for layer in layers:
        x = block(x, layer)
    return x.sum()


def scanned(layers, x):
    return lax.scan(lambda x, layer: (block(x, layer), None), x, layers)[0].sum()


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["value", "gradient"])
@pytest.mark.parametrize(("model", "depth"), [(unrolled, 4), (scanned, 4), (scanned, 40)])
def test_the_layers_that_would_overflow_are_named(model, depth, transform):
    layers = [{"w": np.full((4, 4), 1e5 if i in (1, 3) else 1, np.float32)} for i in range(depth)]
    layers = jax.tree.map(lambda *x: np.stack(x), *layers) if model is scanned else layers
    audit = nanguard.audit(transform(model), layers, jnp.ones((2, 4)))
    name = "layers['w']" if model is scanned else "layers"
    assert {line.layer for line in overflowing(audit)} == {f"{name}[1]", f"{name}[3]"}
    assert f"(in {name}[1] and {name}[3]) would overflow" in str(audit).splitlines()[0]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_line_that_the_code_keeps_in_float32_would_not_overflow(dtype):
    def norm(x):
        x = jnp.tanh(x) * 900 + 1
        variance = jnp.mean(x.astype(jnp.float32) ** 2)
        total = x.sum()  # overflows
        return (x * lax.rsqrt(variance)).astype(x.dtype) * 2, total

    audit = nanguard.audit(norm, jnp.ones(200, dtype))
    assert [line.source[-9:] for line in overflowing(audit)] == ["overflows"]
    assert audit.lines[0].source.endswith("overflows")


@pytest.mark.parametrize(
    ("masked", "overflows"),
    [
        (lambda x, keep: x + (1 - keep) * -1e9, True),
        (lambda x, keep: jnp.where(keep > 0, x, -1e9), True),
        (lambda x, keep: jnp.where(keep > 0, x, float(np.finfo(np.float32).min)), True),
        (lambda x, keep: jnp.where(keep > 0, x, 0.7 * jnp.finfo(x.dtype).min), False),
        (lambda x, keep: jnp.where(keep > 0, x, -jnp.inf), False),
    ],
)
def test_a_mask_counts_unless_it_follows_the_dtype(masked, overflows):
    audit = nanguard.audit(lambda *x: jax.nn.softmax(masked(*x)), jnp.ones(2), jnp.eye(2)[0])
    assert bool(overflowing(audit)) == overflows


def test_small_gradients_and_epsilons_would_vanish():
    def loss(w):
        scaled = w / (jnp.abs(w) + 1e-8)
        hidden = jnp.sin(scaled * w)
        return 1e-4 * hidden.sum()

    lines = nanguard.audit(jax.grad(loss), jnp.ones(8)).lines
    flushed = {(line.source[:6], line.phase): line.would_underflow for line in lines}
    assert flushed["scaled", "forward"] == ("float16", "float8_e5m2", "float8_e4m3fn")
    assert flushed["hidden", "backward"] == ("float8_e4m3fn",)
    assert flushed["hidden", "forward"] == ()


def test_a_pole_is_no_overflow():
    assert nanguard.audit(lambda x: jnp.log(x), jnp.zeros(2)).lines[0].would_overflow == ()


@pytest.mark.parametrize(
    ("fn", "x", "words"),
    [
        (jnp.mean, np.ones(100_000, np.float32), "Every line fits"),
        (lambda x: jnp.log(jax.nn.softmax(x)), np.float32([0, 1, 2, -25]), "values would vanish"),
        (jnp.log, np.float32([1e6]), "the argument x would not fit"),
        (lambda w: w - 1e-4 * jnp.sin(w), jnp.ones(4, jnp.bfloat16), "100% of additions change"),
        (
            lambda x: x * jax.random.uniform(jax.random.key(0), (4,), x.dtype),
            jnp.ones(4, jnp.bfloat16),
            "the same narrow constants and random draws",
        ),
        (lambda x: (x / 3, (x + 0.1) - x - 0.1), np.float32([900]), "apart from return[1]"),
    ],
    ids=["cast up inside", "pole", "argument", "lost update", "draws", "zero"],
)
def test_the_conclusion_says_what_the_errors_do_not(fn, x, words):
    assert words in str(nanguard.audit(fn, x)).splitlines()[0]


def test_an_audit_inside_a_trace_is_refused():
    with pytest.raises(nanguard.NanguardError, match="outside jit"):
        jax.jit(lambda x: nanguard.audit(jnp.log, x))(1.0)
