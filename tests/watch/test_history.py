import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard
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


def test_a_leaf_that_creeps_up_to_its_limit_warns(events):
    step, x = nanguard.watch(jax.jit(lambda x: x + 1000), history=8), np.float16([0])
    for _ in range(30):
        x = step(x)
    (warning,) = named(events, "warning")
    assert warning["limit"] == 65504
