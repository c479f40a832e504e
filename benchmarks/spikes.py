"""False alarms and missed spikes: `spikes=` beside the rule of six standard deviations."""

import dataclasses
import logging
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
import optax

import nanguard

STEPS = 5000
CORRUPTED = range(250, STEPS, 500)
_WINDOW, _DEVIATIONS = 128, 6


@dataclasses.dataclass(frozen=True)
class Run:
    optimizer: Any
    batch_size: int


RUNS = {
    "Adam, batch 64": Run(optax.adam(1e-3), 64),
    "AdamW, warm-up and cosine, batch 16": Run(
        optax.adamw(optax.warmup_cosine_decay_schedule(0, 3e-3, 200, STEPS)), 16
    ),
    "SGD with momentum, steps down, batch 32": Run(
        optax.sgd(optax.piecewise_constant_schedule(0.05, {2000: 0.1, 4000: 0.1}), 0.9), 32
    ),
    "RMSProp, batch 8": Run(optax.rmsprop(3e-4), 8),
    "Lion, linear decay, batch 256": Run(optax.lion(optax.linear_schedule(1e-4, 0, STEPS)), 256),
}


def train(run: Run, corrupted: Collection[int] = (), seed: int = 0) -> tuple[list[float], set[int]]:
    """The losses, and the steps that nanguard calls spikes. A corrupted batch has wrong labels."""
    from examples import digits  # `make device` does without scikit-learn

    alarms: set[int] = set()

    @nanguard.watch(spikes="return[1]", on_error=lambda report: alarms.add(report.step))
    @jax.jit
    def step(state: Any, images: jax.Array, labels: jax.Array) -> Any:
        def loss_of(params: Any) -> jax.Array:
            return optax.softmax_cross_entropy(digits.model.apply(params, images), labels).mean()

        loss, grads = jax.value_and_grad(loss_of)(state[0])
        updates, moments = run.optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), loss

    random, data, losses = np.random.default_rng(seed), digits.dataset()[0], []
    params = digits.model.init(jax.random.key(seed), data["image"][:1])
    state = params, run.optimizer.init(params)
    for number in range(STEPS):
        rows = random.choice(len(data["label"]), run.batch_size)
        labels = np.roll(data["label"][rows], int(number in corrupted), axis=1)
        new, loss = step(state, data["image"][rows], labels)
        state = state if number in corrupted else new  # so that both rules see the same run
        losses.append(float(loss))
    return losses, alarms


def by_deviations(losses: list[float]) -> set[int]:
    """A step is a spike if it lies six deviations above the mean of the last 128 that were not."""
    kept, alarms = list[float](), set()
    for number, loss in enumerate(losses):
        window = kept[-_WINDOW:]
        if len(window) >= _WINDOW // 2 and loss > np.mean(window) + _DEVIATIONS * np.std(window):
            alarms.add(number)
        else:
            kept.append(loss)
    return alarms


def measure() -> dict[str, dict[str, int]]:
    logging.getLogger("nanguard").setLevel(logging.CRITICAL)
    results = {}
    for name, run in RUNS.items():
        (healthy, false), (losses, true) = train(run), train(run, CORRUPTED)
        results[name] = {
            "false alarms": len(false),
            "false alarms, 6 deviations": len(by_deviations(healthy)),
            "caught of 10": len(true & {*CORRUPTED}),
            "caught, 6 deviations": len(by_deviations(losses) & {*CORRUPTED}),
        }
    return results
