"""Whichever method of a model fails, the model is left whole, with its last good weights."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np
import pytest

import nanguard
from tests.helpers import assert_same_bits, failure


def new_model(**options):
    keras.utils.set_random_seed(0)
    layers = keras.layers.Lambda(lambda x: keras.ops.log(x)), keras.layers.Dense(1, name="head")
    model = keras.Sequential([keras.Input((2,)), *layers])
    model.compile("adam", "mse", **options)
    return model


def data(count, bad=None):
    x = np.full((count, 2), 2, np.float32)
    x[np.arange(count) == bad] = -1
    return x, np.arange(count, dtype=np.float32)[:, None]


METHODS = {
    "predict": lambda model, x, y: model.predict(x, 1, verbose=0),
    "evaluate": lambda model, x, y: model.evaluate(x, y, 1, verbose=0),
    "predict_on_batch": lambda model, x, y: model.predict_on_batch(x),
    "test_on_batch": lambda model, x, y: model.test_on_batch(x, y),
    "train_on_batch": lambda model, x, y: model.train_on_batch(x, y),
}


CASES = [(name, lag, 4 * lag, 1) for name in METHODS for lag in (0, 1)]


@pytest.mark.parametrize(
    ("method", "lag", "bad", "together"), [*CASES, ("predict", 1, 2, 2), ("evaluate", 0, 4, 2)]
)
def test_a_method_that_fails_leaves_the_weights_as_they_were(method, lag, bad, together):
    nanguard.enable(lag=lag)
    model = new_model(steps_per_execution=together)
    before = model.get_weights()
    assert failure(METHODS[method], model, *data(5, bad)).report.origin.primitive == "log"
    assert_same_bits(model.get_weights(), before)
    assert np.isfinite(model.evaluate(*data(2), verbose=0))


@pytest.mark.parametrize(("count", "together"), [(4, 1), (6, 1), (6, 3), (4, 3)])
@pytest.mark.parametrize("lag", [0, 1])
def test_fit_names_the_weights_and_keeps_the_last_good_ones(lag, count, together, tmp_path):
    expected = new_model(steps_per_execution=together)
    expected.fit(*data(3), 1, shuffle=False, verbose=0)
    nanguard.enable(lag=lag)
    model, path = new_model(steps_per_execution=together), tmp_path / "last.keras"
    saving = keras.callbacks.ModelCheckpoint(path)
    error = failure(model.fit, *data(count, 3), 1, shuffle=False, verbose=0, callbacks=[saving])
    assert any(array.path.endswith("head/kernel']") for array in error.report.arrays)
    assert not path.exists()
    assert_same_bits(model.get_weights(), expected.get_weights())
    assert model.optimizer.iterations == 3
