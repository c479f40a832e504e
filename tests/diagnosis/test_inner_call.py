"""A library's training loop that reads its loss, and so cannot be traced."""

import runpy

import jax
import jax.numpy as jnp
import pytest

import nanguard
from tests.helpers import assert_blames_culprit, failure, script

pytestmark = pytest.mark.slow


@pytest.fixture
def fit(tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    source = """
        def fit(steps, w):
            for step in steps:
                w = step(w)
                shown = f"{w.sum():.2f}"
            return w
    """
    return runpy.run_path(script(folder, source))["fit"]


def descend(w):
    return w - jnp.sqrt(w)  # culprit


@pytest.mark.parametrize("step", [descend, jax.jit(descend, donate_argnums=0)])
def test_the_call_that_made_the_nan_is_diagnosed(fit, step):
    error = failure(nanguard.watch(fit), [step] * 9, jnp.float32([99, 2]))
    assert_blames_culprit(error.report, primitive="sqrt", index=(1,))
    assert error.inputs[0][1].tolist() == [99, 2]


def test_an_earlier_nan_that_was_dropped_is_not_blamed(fit):
    steps = [jnp.log, jax.jit(lambda w: jnp.sqrt(-jnp.nan_to_num(w, nan=1.0)))]
    report = failure(nanguard.watch(fit), steps, -jnp.ones(2)).report
    assert report.origin is None and "one call alone" in report.reason


def test_a_run_that_goes_on_is_not_repeated(fit):
    watched = nanguard.watch(fit, on_error="warn")
    watched([descend], -jnp.ones(2))
    assert watched.last_report.reason.endswith("__format__)")
