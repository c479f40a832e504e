import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nanguard
from examples import digits
from tests.helpers import failure, named


@functools.partial(jax.jit, donate_argnums=0)
def stable_step(state, batch):
    def loss_of(params):
        logits = state.apply_fn(params, batch["image"])
        return optax.softmax_cross_entropy(logits, batch["label"]).mean()

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss


def test_digits_with_one_percent_corrupted_batches_loses_under_a_point(events):
    corrupted = set(np.random.default_rng(1).choice(1500, 15, replace=False).tolist())

    def accuracy(step, corrupted):
        state = digits.new_state()
        state = state.replace(tx=optax.adam(1e-3))
        for number, batch in enumerate(digits.batches(1500)):
            if number in corrupted:
                batch["image"][5, 20] = np.nan
            state, _ = step(state, batch)
        return digits.accuracy(state)

    skipping = accuracy(nanguard.watch(stable_step, on_error="skip"), corrupted)
    nanguard.sync()
    assert skipping > 0.95
    assert abs(skipping - accuracy(stable_step, ())) <= 0.01
    logged = [event["step"] for event in named(events, "skipped")]
    logged += [step for event in named(events, "repeated") for step in event["steps"]]
    assert sorted(logged) == sorted(corrupted)


def test_too_high_a_learning_rate_warns_once_and_well_ahead(events):
    data = digits.dataset()[0]

    @nanguard.watch(history=32)
    @jax.jit
    def step(w):
        loss, grads = jax.value_and_grad(
            lambda w: jnp.mean((data["image"] @ w - data["label"]) ** 2)
        )(w)
        return w - 1.5 * grads, loss

    def train():
        w = jnp.zeros((64, 10))
        for _ in range(1000):
            w, _ = step(w)

    bad_step = failure(train).report.step
    (warning,) = named(events, "warning")
    assert bad_step - warning["step"] >= 10
    assert warning["step"] + warning["steps_left"] == pytest.approx(bad_step, abs=8)
    assert warning["leaf"] == "return[1]"


OPTIMISERS = {
    "sgd": optax.sgd(0.1, momentum=0.9),
    "adamw": optax.adamw(optax.warmup_cosine_decay_schedule(0, 1e-2, 50, 400)),
    "adagrad": optax.adagrad(0.1),
    "rmsprop": optax.rmsprop(1e-3),
    "lion": optax.lion(1e-3),
}


@pytest.mark.parametrize("optimiser", OPTIMISERS.values(), ids=OPTIMISERS)
def test_healthy_runs_never_warn(optimiser, events):
    step, state = nanguard.watch(stable_step, history=32), digits.new_state()
    state = state.replace(tx=optimiser, opt_state=optimiser.init(state.params))
    for batch in digits.batches(400):
        state, _ = step(state, batch)
    assert digits.accuracy(state) > 0.9
    assert named(events, "warning") == []
