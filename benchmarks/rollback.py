"""What `on_error="rollback"` costs a run: when it is healthy, at a NaN batch, and after a burst."""

import dataclasses
import logging
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import nanguard

STEPS = 2000
NAN_BATCHES = (40, 515, 903, 1290, 1999)
BURST, BURST_FACTOR = range(1400, 1408), 1000.0

Tree = Any
Random = np.random.Generator


@dataclasses.dataclass(frozen=True)
class Task:
    """`loss` gives what is differentiated, and the metrics, whose "loss" is watched."""

    sizes: dict[str, list[int]]
    loss: Callable[[Tree, Tree], tuple[jax.Array, dict[str, jax.Array]]]
    batch: Callable[[Random, int], Tree]
    optimizer: Any = dataclasses.field(default_factory=lambda: optax.adam(3e-3))
    between: Callable[[Tree, int], Tree] = lambda params, number: params


def _network(layers: Tree, x: jax.Array) -> jax.Array:
    for w, b in layers[:-1]:
        x = jax.nn.relu(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]


def _only(loss: jax.Array, **others: jax.Array) -> Any:
    return loss, {"loss": loss, **others}


def _curve(random: Random, number: int) -> Tree:
    x = random.normal(size=(64, 4))
    return x, np.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3] / 2 + random.normal(0, 0.02, (64, 1))


def _squares(params: Tree, batch: Tree) -> Any:
    return _only(jnp.mean((_network(params["net"], batch[0]) - batch[1]) ** 2))


def _likelihood(params: Tree, batch: Tree) -> Any:
    mean, spread = _network(params["net"], batch[0]).T
    std = jax.nn.softplus(spread) + 0.01
    return _only(jnp.mean(((batch[1][:, 0] - mean) / std) ** 2 / 2 + jnp.log(std)))


def _transitions(random: Random, number: int) -> Tree:
    """The reward grows thirtyfold, as the policy gets better."""
    now = random.normal(size=(64, 4))
    reward = (1 + number / 70) * (1 + np.tanh(now[:, :1]) + random.normal(0, 0.3, (64, 1)))
    return now, reward, 0.8 * now + random.normal(0, 0.6, (64, 4))


def _td_error(params: Tree, batch: Tree) -> Any:
    value = _network(params["critic"], batch[0])
    later = jax.lax.stop_gradient(_network(params.get("target", params["critic"]), batch[2]))
    return _only(jnp.mean((value - batch[1] - 0.95 * later) ** 2), value=value.mean())


def _copy_to_target(params: Tree, number: int) -> Tree:
    return params | {"target": optax.incremental_update(params["critic"], params["target"], 0.05)}


def _ring(random: Random, number: int) -> Tree:
    angle = random.uniform(0, 2 * np.pi, (128, 1))
    return np.hstack([np.cos(angle), np.sin(angle)]), random.normal(size=(128, 4))


def _two_players(params: Tree, batch: Tree) -> Any:
    frozen, fake = jax.lax.stop_gradient(params), _network(params["generator"], batch[1])
    critic = jax.nn.softplus(-_network(params["critic"], batch[0])).mean()
    critic += jax.nn.softplus(_network(params["critic"], jax.lax.stop_gradient(fake))).mean()
    generator = jax.nn.softplus(-_network(frozen["critic"], fake)).mean()
    return critic + generator, {"loss": critic + generator, "critic": critic}


def _new_data(random: Random, number: int) -> Tree:
    x, y = _curve(random, number)
    return (x, y) if number < 880 else (x, 3 - 2 * y + random.normal(0, 0.5, y.shape))


def _clusters(random: Random, number: int) -> Tree:
    labels = random.integers(5, size=48 + 16 * (number % 3))  # three batch shapes
    return np.eye(5, 8)[labels] * 2 + random.normal(size=(len(labels), 8)), np.eye(5)[labels]


def _cross_entropy(params: Tree, batch: Tree) -> Any:
    logits = _network(params["net"], batch[0])
    accuracy = jnp.mean(logits.argmax(-1) == batch[1].argmax(-1))
    return _only(optax.softmax_cross_entropy(logits, batch[1]).mean(), accuracy=accuracy)


def _evidence_bound(params: Tree, batch: Tree) -> Any:
    mean, log_std = jnp.split(_network(params["encoder"], batch[0]), 2, axis=1)
    decoded = _network(params["decoder"], mean + jnp.exp(log_std) * batch[1])
    divergence = jnp.mean(mean**2 + jnp.exp(2 * log_std) - 1 - 2 * log_std) / 2
    return _only(20 * jnp.mean((decoded - batch[0]) ** 2) + divergence)


def _noisy_ring(random: Random, number: int) -> Tree:
    points, noise = _ring(random, number)
    return points, noise[:, :2]


_MLP = [4, 32, 32, 1]
TASKS = {
    "a negative loss": Task({"net": [4, 32, 32, 2]}, _likelihood, _curve),
    "TD learning": Task({"critic": _MLP}, _td_error, _transitions),
    "TD learning, a target updated outside": Task(
        {"critic": _MLP, "target": _MLP}, _td_error, _transitions, between=_copy_to_target
    ),
    "a GAN": Task(
        {"generator": [4, 32, 32, 2], "critic": [2, 32, 32, 1]},
        _two_players,
        _ring,
        optax.adam(1e-3, b1=0.5),
    ),
    "a change of data": Task({"net": _MLP}, _squares, _new_data),
    "a classifier, three batch shapes": Task(
        {"net": [8, 32, 5]}, _cross_entropy, _clusters, optax.sgd(0.03, 0.9)
    ),
    "a variational autoencoder": Task(
        {"encoder": [2, 32, 4], "decoder": [2, 32, 2]}, _evidence_bound, _noisy_ring
    ),
    "weight decay in another jit": Task(
        {"net": _MLP},
        _squares,
        _curve,
        optax.lion(3e-4),
        between=jax.jit(lambda params, number: jax.tree.map(lambda w: 0.9995 * w, params)),
    ),
    "restarts of the learning rate": Task(
        {"net": _MLP},
        _squares,
        _curve,
        optax.rmsprop(lambda count: 1e-3 * (1 + jnp.cos(jnp.pi * (count % 500) / 500))),
    ),
}


def train(
    task: Task, seed: int, bad: Collection[int] = (), burst: Collection[int] = (), **options: Any
) -> tuple[list[dict[str, Any]], float]:
    """Gives the events, and the median loss of the last hundred steps."""

    @jax.jit(donate_argnums=0)
    def bare(state: Tree, batch: Tree, factor: float) -> Any:
        grads, metrics = jax.grad(task.loss, has_aux=True)(state[0], batch)
        updates, moments = task.optimizer.update(grads, state[1], state[0])
        return (jax.tree.map(lambda w, u: w + factor * u, state[0], updates), moments), metrics

    def layer(inputs: int, outputs: int) -> Tree:
        weights = random.normal(0, inputs**-0.5, (inputs, outputs))
        return jnp.float32(weights), jnp.zeros(outputs)

    step = nanguard.watch(bare, diagnose_timeout=0, **options) if options else bare
    random, losses = np.random.default_rng(seed), []
    params = {name: list(map(layer, x, x[1:])) for name, x in task.sizes.items()}
    state = params, task.optimizer.init(params)
    with nanguard.testing.capture_events() as events:
        for number in range(STEPS):
            batch = jax.tree.map(np.float32, task.batch(random, number))
            batch[0][0, 0] = np.nan if number in bad else batch[0][0, 0]
            (params, moments), metrics = step(
                state, batch, BURST_FACTOR if number in burst else 1.0
            )
            state = task.between(params, number), moments
            losses.append(float(metrics["loss"]))
    return events, float(np.median(losses[-100:]))


def _rollbacks(events: list[dict[str, Any]]) -> list[tuple[int, int]]:
    return [(event["step"], event["to_step"]) for event in events if "to_step" in event]


def measure_one(task: Task, seed: int = 0) -> dict[str, Any]:
    guarded = {"on_error": "rollback", "spikes": "loss"}
    healthy, clean = train(task, seed, **guarded)
    lost = [
        step - back_to + 1
        for options in (guarded, {"on_error": "rollback"})
        for step, back_to in _rollbacks(train(task, seed, NAN_BATCHES, **options)[0])
        if step in NAN_BATCHES
    ]
    events, saved = train(task, seed, burst=BURST, **guarded)
    undone = [back_to for step, back_to in _rollbacks(events) if step > BURST[0] >= back_to]
    return {
        "spikes when healthy": len(_rollbacks(healthy)),
        "`rising` warnings": sum(event.get("kind") == "rising" for event in healthy),
        "steps lost to 10 NaN batches": sum(lost),
        "burst: back to": min(undone, default=None),
        "last loss: clean": round(clean, 3),
        "rolled back": round(saved, 3),
        "bare": round(train(task, seed, burst=BURST)[1], 3),
    }


def measure() -> dict[str, dict[str, Any]]:
    logging.getLogger("nanguard").setLevel(logging.CRITICAL)
    return {name: measure_one(task) for name, task in TASKS.items()}
