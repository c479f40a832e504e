import os
import sys

import numpy as np

os.environ["KERAS_BACKEND"] = "jax"
import keras

keras.utils.set_random_seed(0)
floor = 0.0 if "faulty" in sys.argv else 1e-3


def loss(target, predicted):
    return keras.ops.mean((keras.ops.log(target + floor) - predicted) ** 2)  # culprit


model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, "relu"), keras.layers.Dense(1)])
model.compile("adam", loss)
x = np.random.default_rng(0).normal(size=(32, 3))
print(model.fit(x, np.maximum(x[:, :1], 0), batch_size=8, epochs=2, verbose=0).history)
print(model.predict(x[:2], verbose=0))
