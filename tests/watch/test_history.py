import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nanguard
from examples import digits
from tests.helpers import failure, named


def grow(state, rate):
    return {"calm": state["calm"], "runaway": state["runaway"] * rate}


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f])
@pytest.mark.parametrize("lag", [0, 2])
def test_the_report_shows_which_leaf_grew_and_since_when(wrap, lag):
    step = nanguard.watch(wrap(grow), history=40, lag=lag)

    def train():
        state = {"calm": jnp.float32([3, -4]), "runaway": jnp.ones(2)}
        for number in range(200):
            state = step(state, 1.0 if number < 50 else 100.0)

    report = failure(train).report
    assert list(report.history) == ["return['runaway']", "return['calm']"]
    runaway, calm = report.history.values()
    assert (runaway["growing_since"], runaway["absmax"][-1]) == (50, "inf")
    assert runaway["rms"][-2] == pytest.approx(1e38, rel=1e-3)
    assert calm["steps"] == list(range(30, 70))
    assert (calm["absmax"][0], calm["rms"][0]) == pytest.approx((4, 12.5**0.5))
    assert "return['runaway'] since step 50" in str(report)


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_a_large_leaf_is_measured_at_any_scale(scale):
    step, x = (
        nanguard.watch(jax.jit(lambda x, y: (x, y)), history=2),
        jnp.tile(jnp.float32([3, -4]), 10**5),
    )
    series = failure(step, x * scale, np.nan).report.history["return[0]"]
    assert [series["absmax"][0] / scale, series["rms"][0] / scale] == pytest.approx(
        [4, 12.5**0.5], 1e-3
    )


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


def test_a_leaf_that_creeps_up_to_its_limit_warns(events):
    step, x = nanguard.watch(jax.jit(lambda x: x + 1000), history=8), np.float16([0])
    for _ in range(30):
        x = step(x)
    (warning,) = named(events, "warning")
    assert warning["limit"] == 65504


OPTIMISERS = {
    "sgd": optax.sgd(0.1, momentum=0.9),
    "adamw": optax.adamw(optax.warmup_cosine_decay_schedule(0, 1e-2, 50, 400)),
    "adagrad": optax.adagrad(0.1),
    "rmsprop": optax.rmsprop(1e-3),
    "lion": optax.lion(1e-3),
}


@pytest.mark.parametrize("optimiser", OPTIMISERS.values(), ids=OPTIMISERS)
def test_healthy_runs_never_warn(optimiser, events):
    step, state = nanguard.watch(digits.fixed_step, history=32), digits.new_state()
    state = state.replace(tx=optimiser, opt_state=optimiser.init(state.params))
    for batch in digits.batches(400):
        state, _ = step(state, batch)
    assert digits.accuracy(state) > 0.9
    assert named(events, "warning") == []
