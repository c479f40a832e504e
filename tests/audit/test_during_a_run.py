"""`audit_every`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard
from tests.helpers import named


def warnings(events, kind):
    return [event for event in events if event.get("kind") == kind]


def train_step(state, x):
    def loss(layers):
        y = x
        for w in layers:
            y = y @ w
        return y.sum()

    grads = jax.grad(loss)(state["layers"])
    layers = [w - 1e-9 * (1e6 * g) for w, g in zip(state["layers"], grads, strict=True)]
    return {"layers": layers, "step": state["step"] + 1}


def trained(step):
    state = {"layers": [jnp.eye(2) * 2, jnp.eye(2) * 30], "step": jnp.int32(100)}
    for _ in range(5):
        state = step(state, np.ones((1, 2), np.float32))
    nanguard.sync()
    return state


@pytest.mark.parametrize(
    "options", [{}, {"lag": 1}, {"on_error": "skip", "lag": 2}, {"history": 4}], ids=str
)
def test_every_nth_call_is_audited_and_no_result_changes(options, events):
    step = jax.jit(train_step, donate_argnums=0)
    watched = nanguard.watch(step, audit_every=2, step="state['step']", **options)
    jax.tree.map(np.testing.assert_array_equal, trained(watched), trained(step))
    audits = named(events, "audit")
    assert [event["step"] for event in audits] == [100, 102, 104]
    layers = {name: size for name, size in audits[0]["layers"].items() if name != "no layer"}
    assert layers == {"state['layers'][0]": 2, "state['layers'][1]": 60}
    assert audits[0]["outputs_finite"] and audits[0]["lines"][0]["error_share"] is None


def test_an_absorbed_overflow_is_warned_of_once_and_a_masked_nan_is_not(events):
    def normalise(x):
        logs = jnp.where(x > 3, jnp.log(x - 2), 0)
        return x / jnp.sqrt(jnp.mean(x * x)) + logs

    step = nanguard.watch(jax.jit(normalise), audit_every=1)
    for size in (1, 300, 300):
        step(jnp.array([size, 2], jnp.float16))
    (warning,) = warnings(events, "absorbed")
    assert (warning["step"], warning["line"]["source"][:6]) == (1, "return")


def test_the_switch_audits_and_runs_the_python_once(events, monkeypatch):
    monkeypatch.setenv("NANGUARD_AUDIT_EVERY", "2")
    nanguard.enable()
    traces = []
    step = jax.jit(lambda x: traces.append(1) or jnp.exp(x))
    for _ in range(3):
        step(np.ones(2))
    assert ([event["step"] for event in named(events, "audit")], traces) == ([0, 2], [1])


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda watch: watch(lambda x: x * 2), "not jitted"),
        (lambda watch: jax.jit(watch(jax.jit(jnp.exp))), "outermost jit"),
        (lambda watch: watch(jax.jit(jnp.exp), diagnose_timeout=0), "diagnose_timeout"),
    ],
)
def test_a_call_that_cannot_be_audited_runs_and_says_so_once(build, words, events):
    step = build(lambda fn, **more: nanguard.watch(fn, audit_every=1, **more))
    assert step(1.0) == step(1.0) > 1
    (warning,) = warnings(events, "not_audited")
    assert (words in warning["message"], named(events, "audit")) == (True, [])


@pytest.mark.framework
@pytest.mark.parametrize("by_switch", [False, True])
def test_an_nnx_model_is_audited_and_updated_once(by_switch, events):
    from flax import nnx

    def update(model, x):
        grads = nnx.grad(lambda model: model(x).sum())(model)
        nnx.update(model, jax.tree.map(lambda w, g: w - 0.1 * g, nnx.state(model), grads))

    def trained(step):
        model = nnx.Sequential(*(nnx.Linear(2, 2, rngs=nnx.Rngs(i)) for i in range(3)))
        for _ in range(3):
            step(model, np.ones((1, 2), np.float32))
        return nnx.state(model)

    expected = trained(nnx.jit(update))
    if by_switch:
        nanguard.enable(audit_every=2)
    step = nnx.jit(update) if by_switch else nanguard.watch(nnx.jit(update), audit_every=2)
    jax.tree.map(np.testing.assert_array_equal, trained(step), expected)
    audits = [event for event in named(events, "audit") if "update" in event["function"]]
    assert [sum("layers[" in name for name in event["layers"]) for event in audits] == [3, 3]
