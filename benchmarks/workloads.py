"""Adam steps of several shapes."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

Tree = Any
ADAM = optax.adam(1e-4)


@dataclasses.dataclass(frozen=True)
class Workload:
    params: Callable[[], Tree]
    loss: Callable[[Tree, Tree], jax.Array]
    batch: Callable[[], Tree]
    donates: bool = False
    sleeps: bool = False  # the loader does, for one bare step's time, and gives numpy arrays
    devices: int = 1
    left_out: tuple[str, ...] = ()  # contenders that take too long

    def step(self, optimizer: Any = ADAM) -> Callable[[Tree, Tree], Tree]:
        """A new function each time, so that no contender finds another's trace in a cache."""

        def train_step(state: Tree, batch: Tree) -> Tree:
            loss, grads = jax.value_and_grad(self.loss)(state[0], batch)
            updates, moments = optimizer.update(grads, state[1])
            return (optax.apply_updates(state[0], updates), moments), loss

        return train_step

    def jit(self, fn: Callable[..., Any]) -> Any:
        return jax.jit(fn, donate_argnums=0 if self.donates else ())

    def state(self, optimizer: Any = ADAM) -> Tree:
        params = self.params()
        moments = jax.tree.map(np.array, optimizer.init(params))
        return self.place((params, moments), jax.P())

    def place(self, tree: Tree, spec: jax.P) -> Tree:
        if self.devices == 1:
            return jax.device_put(tree)
        mesh = jax.sharding.Mesh(np.array(jax.devices()[: self.devices]), "data")
        return jax.device_put(tree, jax.NamedSharding(mesh, spec))

    def loader(self) -> Callable[[], Tree]:
        batch = self.batch() if self.sleeps else self.place(self.batch(), jax.P("data"))
        return lambda: batch


def _normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _dense(inputs: int, outputs: int, seed: int = 0) -> Tree:
    weights = _normal(inputs, outputs, seed=seed) / np.float32(inputs**0.5)
    return {"w": weights, "b": np.zeros(outputs, np.float32)}


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def mlp(sizes: list[int], batch_size: int, **settings: Any) -> Workload:
    def loss(params: Tree, batch: Tree) -> jax.Array:
        x, labels = batch
        for layer in params[:-1]:
            x = jax.nn.relu(x @ layer["w"] + layer["b"])
        return _cross_entropy(x @ params[-1]["w"] + params[-1]["b"], labels)

    return Workload(
        lambda: [_dense(*pair, seed=i) for i, pair in enumerate(itertools.pairwise(sizes))],
        loss,
        lambda: (_normal(batch_size, sizes[0]), np.arange(batch_size, dtype=np.int32) % sizes[-1]),
        **settings,
    )


def transformer(layers: int = 4, width: int = 128, tokens: int = 128, rows: int = 8) -> Workload:
    vocabulary, heads = 256, 4
    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}

    def params() -> Tree:
        blocks = [
            {name: _dense(a * width, b * width, layer) for name, (a, b) in shapes.items()}
            for layer in range(layers)
        ]
        return {"embedding": _normal(vocabulary, width) * np.float32(0.1), "blocks": blocks}

    def dense(layer: Tree, x: jax.Array) -> jax.Array:
        return x @ layer["w"] + layer["b"]

    def loss(params: Tree, batch: Tree) -> jax.Array:
        x = params["embedding"][batch[:, :-1]]
        for block in params["blocks"]:
            qkv = dense(block["qkv"], jax.nn.standardize(x)).reshape(rows, tokens, 3, heads, -1)
            mixed = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
            x += dense(block["out"], mixed.reshape(x.shape))
            x += dense(block["down"], jax.nn.gelu(dense(block["up"], jax.nn.standardize(x))))
        return _cross_entropy(jax.nn.standardize(x) @ params["embedding"].T, batch[:, 1:])

    text = np.random.default_rng(0).integers(vocabulary, size=(rows, tokens + 1), dtype=np.int32)
    return Workload(params, loss, lambda: text)


def many_leaves(count: int = 2000) -> Workload:
    """The parameters and Adam's two moments make `count` leaves together."""

    def loss(params: Tree, batch: Tree) -> jax.Array:
        return jnp.mean(jnp.tanh(batch @ jnp.stack(params).T) ** 2)

    return Workload(
        lambda: list(_normal(count // 3, 64) / 8),
        loss,
        lambda: _normal(32, 64),
        left_out=("checkify", 'at="ops"'),
    )


def state_heavy(**settings: Any) -> Workload:
    if jax.default_backend() == "cpu":
        return mlp([784, 1024, 1024, 10], 256, **settings)
    return mlp(
        [256] + [4096] * 6 + [10], 8192, **settings
    )  # so that it takes milliseconds there too


_SLOW = ("checkify", 'at="ops"', "history=32", "jax_debug_nans")

# Functions, since a workload that asks for the backend starts it.
WORKLOADS: dict[str, Callable[[], Workload]] = {
    "tiny": lambda: mlp([64, 64, 64, 10], 32),
    "state-heavy": state_heavy,
    "state-heavy, donated": lambda: state_heavy(donates=True),
    "sleeping loader, donated": lambda: state_heavy(donates=True, sleeps=True, left_out=_SLOW),
    "transformer": transformer,
    "2,000 leaves": many_leaves,
    "4 devices": lambda: state_heavy(devices=4, left_out=_SLOW),
}
