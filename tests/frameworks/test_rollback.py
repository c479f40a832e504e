import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import nanguard
from tests.helpers import assert_same_bits, failure, named
from tests.watch import runs

SGD = optax.sgd(1.0, momentum=0.5)


def loss_of(predict, batch):
    return jnp.mean((predict(batch["x"])[:, 0] - batch["y"]) ** 2)


def with_nnx(guard):
    @guard
    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, batch, rate):
        loss, grads = nnx.value_and_grad(loss_of)(model, batch)
        optimizer.update(model, jax.tree.map(lambda g: g * rate, grads))
        return loss

    model = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, SGD, wrt=nnx.Param)

    def advance(batch, rate):
        step(model, optimizer, batch, rate)
        return np.array(model.kernel[...])

    return advance


def with_equinox(guard):
    def step(model, batch, rate):
        loss, grads = eqx.filter_value_and_grad(lambda m: loss_of(jax.vmap(m), batch))(model)
        return jax.tree.map(lambda w, g: w - rate[0] * g, model, grads), loss

    step.__name__ = step.__qualname__ = f"step_{id(guard)}"  # `filter_jit` keeps one for each name
    step, models = guard(eqx.filter_jit(step)), [eqx.nn.Linear(4, 1, key=jax.random.key(0))]

    def advance(batch, rate):
        models[0], _ = step(models[0], batch, np.full(2, rate))
        return np.array(models[0].weight)

    return advance


def train(advance, numbers, hot=()):
    for number in numbers:
        weights = advance(runs.batch(number), runs.HOT if number in hot else runs.CALM)
    return weights


@pytest.mark.parametrize("framework", [with_nnx, with_equinox])
@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("by_switch", [False, True])
def test_the_model_is_rolled_back(framework, lag, by_switch, events):
    loss = "return[1]" if framework is with_equinox else "return"
    options = {"on_error": "rollback", "lag": lag, "spikes": loss}
    if by_switch:
        nanguard.enable(**options)
    guard = (lambda step: step) if by_switch else nanguard.watch(**options)
    weights = train(framework(guard), range(120), hot=[100])
    nanguard.disable()
    assert [(e["step"], e["to_step"]) for e in named(events, "rolled_back")] == [(101, 64)]
    kept = [*range(64), *range(102 + lag, 120)]
    assert_same_bits(weights, train(framework(lambda step: step), kept))


def test_the_stable_state_of_nnx_is_a_model_of_its_own():
    advance = with_nnx(nanguard.watch(keep_stable=True))
    number, ((model, optimizer, *_), _) = failure(
        train, advance, range(200), range(100, 200)
    ).stable
    assert number == optimizer.step[...] == 64
    assert_same_bits(model.kernel[...], train(with_nnx(lambda step: step), range(64)))
