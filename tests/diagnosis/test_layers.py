"""Which layer it was, when all of them share the line."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import nanguard

COUNT = 4


def block(layer, x):
    x = x + 0 * jnp.sqrt(3 - x[0])  # before the layer's first weight is read
    x = x @ layer["w"]
    return x + 0 * jnp.sqrt(3 - x[1])


def unrolled(layers, x):
    for layer in layers:
        x = block(layer, x)
    return x + 0 * jnp.log(3 - x[2])


def rematerialised(layers, x):
    for layer in layers:
        x = jax.checkpoint(block)(layer, x)
    return x


def scanned(layers, x):
    return lax.scan(lambda x, layer: (block(layer, x), None), x, layers)[0]


def scoped(layers, x):
    for i, w in enumerate(layers["w"]):
        with jax.named_scope(f"block_{i}"), jax.named_scope("mlp"):
            x = block({"w": w}, x)
    return x


def weights(guilty, column, size, model):
    """Identities, but one layer makes one element `size`."""
    stack = np.tile(np.eye(3, dtype=np.float32), (COUNT, 1, 1))
    stack[guilty, column, column] = size
    return {"w": stack} if model in (scanned, scoped) else [{"w": w} for w in stack]


@pytest.mark.parametrize("model", [unrolled, rematerialised, scanned, scoped])
@pytest.mark.parametrize(("column", "layer"), [(1, 1), (0, 2)], ids=["after", "before"])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_the_layer_is_the_one_that_ran_the_line(model, column, layer, phase):
    step = model if phase == "forward" else jax.grad(lambda *args: model(*args).sum())
    layers = weights(1, column, 4 if phase == "forward" else 3, model)
    if model in (scanned, scoped):  # so that no later layer fails too
        layers["w"][2, column, column] = 0.25
    else:
        layers[2]["w"][column, column] = 0.25
    report = nanguard.diagnose(jax.jit(step), layers, np.ones(3, np.float32))
    root = "layers" if phase == "forward" else "args[0]"
    name = {scanned: f"{root}['w'][{layer}]", scoped: f"block_{layer}"}.get(
        model, f"{root}[{layer}]"
    )
    assert report.origin.layer == name, str(report)
    assert name in str(report)


def test_a_line_after_the_layers_is_in_none():
    report = nanguard.diagnose(jax.jit(unrolled), weights(3, 2, 4, unrolled), np.ones(3))
    assert (report.origin.primitive, report.origin.layer) == ("log", None)


def test_a_scan_over_batches_or_time_is_not_one_over_layers():
    def train(w, batches):
        return lax.scan(lambda w, x: (w - jax.grad(lambda w: jnp.sqrt(x @ w))(w), None), w, batches)

    def recur(w, inputs):
        return lax.scan(lambda h, x: (jnp.log(h + x @ w), None), 1.0, inputs)

    for fn in (train, recur):
        assert nanguard.diagnose(jax.jit(fn), np.ones(2), -np.ones((3, 2))).origin.layer is None


def run(stack, x):
    return lax.scan(lambda x, w: (jnp.sqrt(x @ w), None), x, stack)[0]


@pytest.mark.parametrize(
    "model",
    [
        lambda w, x: run(w[2:], x),
        lambda w, x: run(w[::-1], x),
        lambda w, x: lax.scan(lambda x, w: (run(w, x), None), x, w.reshape(2, 3, 3, 3))[0],
    ],
    ids=["sliced", "flipped", "in groups"],
)
def test_an_iteration_is_no_layers_number_once_the_stack_has_been_rearranged(model):
    stack = np.eye(3) * np.where(np.arange(6) == 4, -1, 1)[:, None, None]
    assert nanguard.diagnose(jax.jit(model), stack, np.ones(3)).origin.layer is None


def test_a_list_of_batches_holds_no_layers():
    total = jax.jit(lambda w, batches: sum(jnp.log(x @ w) for x in batches))
    assert nanguard.diagnose(total, np.ones(2), [np.ones(2), -np.ones(2)]).origin.layer is None
