"""Trains a classifier on scikit-learn's digits with a common mistake, and mends it.

The hand-written loss works until the model grows so sure of itself that a probability rounds to 0.
nanguard then finds an edit. The example applies that diff to a copy of itself, and trains again.
"""

import argparse
import functools
import runpy
import subprocess
import tempfile
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits

import nanguard

STEPS = 3000
BATCH_SIZE = 64


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Dense(128)(x))
        x = nn.relu(nn.Dense(128)(x))
        return nn.Dense(10)(x)


model = Classifier()
optimizer = optax.adam(3e-2)


def cross_entropy(logits, labels):
    log_probabilities = jnp.log(jax.nn.softmax(logits))
    return -jnp.mean(jnp.sum(labels * log_probabilities, axis=-1))


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state, batch):
    def loss_of(params):
        return cross_entropy(state.apply_fn(params, batch["image"]), batch["label"])

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss


@functools.cache
def dataset():
    """A training set and a test set."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    data = {"image": np.float32(images / 16), "label": np.eye(10, dtype=np.float32)[labels]}
    return [{key: x[rows] for key, x in data.items()} for rows in np.split(order, [1300])]


def batches(steps=STEPS):
    rng, data = np.random.default_rng(0), dataset()[0]
    for _ in range(steps):
        rows = rng.choice(len(data["label"]), BATCH_SIZE)
        yield {key: x[rows] for key, x in data.items()}


def new_state():
    params = model.init(jax.random.key(0), jnp.zeros((1, 64)))
    return TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)


def accuracy(state):
    test = dataset()[1]
    guesses = np.argmax(model.apply(state.params, test["image"]), axis=-1)
    return np.mean(guesses == test["label"].argmax(axis=-1))


def train(step):
    state = new_state()
    for number, batch in enumerate(batches(), 1):
        state, loss = step(state, batch)
        if number in (10, 100) or number % 1000 == 0:
            print(f"step {number:4}  loss {loss:.4f}  test accuracy {accuracy(state):.1%}")


def mended_step(fix):
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "mended.py")
        command = ["patch", "--silent", "--output", copy, fix.file]
        subprocess.run(command, input=fix.diff, text=True, check=True)
        return runpy.run_path(str(copy))["train_step"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle-dir", help="keep the failure here, for `nanguard replay`")
    bundle_dir = parser.parse_args().bundle_dir

    print("Training with log(softmax(logits)):")
    try:
        train(nanguard.watch(train_step, find_fixes=True, bundle_dir=bundle_dir))
    except nanguard.NumericalInstabilityException as error:
        print(f"\n{type(error).__name__}: {error}\n")
        print("Training with that diff applied:")
        train(nanguard.watch(mended_step(error.report.fixes[0])))


if __name__ == "__main__":
    main()
