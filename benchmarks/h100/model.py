"""A decoder-only transformer with clipped AdamW, as shapes and shardings with no arrays."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import topologies

Tree = Any

ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))
VOCABULARY, CONTEXT, HEAD_WIDTH = 32768, 512, 128

# What the compiler would otherwise ask the driver, from NVIDIA's figures for the H100 SXM.
_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 1 << 16,
    "registers_per_core_limit": 1 << 16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "l2_cache_size": 50 << 20,
    "device_memory_size": 79 << 30,
    "memory_bandwidth": 3_352_320_000_000,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}


@functools.cache
def _mesh(devices: int) -> jax.sharding.Mesh:
    fields = " ".join(f"{name}: {value}" for name, value in _DEVICE.items())
    target = f'platform_name: "CUDA" dnn_version_info {{ major: 9 }} gpu_device_info {{ {fields} }}'
    found = topologies.get_topology_desc(
        platform="cuda", target_config=target, topology=f"1x1x{devices}"
    )
    return jax.sharding.Mesh(np.array(found.devices), "fsdp")


@dataclasses.dataclass(frozen=True)
class Model:
    """Its state is float32 and donated, and its products are bfloat16.

    Attributes:
        tokens: For each device. With none, the step is the update alone, and is given gradients.
        scans: Whether the layers are stacked for a `scan`, and not unrolled.
    """

    width: int
    depth: int
    tokens: int
    devices: int = 1
    scans: bool = True

    def abstract(self, shape: tuple[int, ...], dtype: Any, *axes: str | None) -> Any:
        sharding = jax.NamedSharding(_mesh(self.devices), jax.P(*axes))
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    def arguments(self, optimizer: Any) -> tuple[Tree, Tree]:
        def sharded(x: Any) -> Any:
            axes = (*[None] * (x.ndim - 2), "fsdp") if x.size > 100_000 else ()
            return self.abstract(x.shape, x.dtype, *axes)

        weights = self._weights()
        state = jax.tree.map(sharded, (weights, jax.eval_shape(optimizer.init, weights)))
        if not self.tokens:
            return state, (self.abstract((), "float32"), state[0])
        rows = self.devices * self.tokens // CONTEXT
        return state, self.abstract((rows, CONTEXT + 1), "int32", "fsdp")

    def step(self, optimizer: Any, gate: Callable[..., Tree] | None = None) -> Any:
        """A new jit. `gate(loss, grads, new, old)` may choose the state that it returns."""

        def train_step(state: Tree, batch: Tree) -> Tree:
            loss, grads = jax.value_and_grad(self._loss)(state[0], batch) if self.tokens else batch
            updates, moments = optimizer.update(grads, state[1], state[0])
            new = optax.apply_updates(state[0], updates), moments
            return (gate(loss, grads, new, state) if gate else new), loss

        shardings = jax.tree.map(lambda x: x.sharding, self.arguments(optimizer)[0])
        return jax.jit(train_step, donate_argnums=0, out_shardings=(shardings, None))

    def _weights(self) -> Tree:
        def zeros(*multiples: int, before: tuple[int, ...] = ()) -> Any:
            return jax.ShapeDtypeStruct((*before, *(m * self.width for m in multiples)), "float32")

        part = functools.partial(zeros, before=(self.depth,) * self.scans)
        block = {
            "attention": {"gain": part(1), "in": part(1, 3), "out": part(1, 1)},
            "mlp": {"gain": part(1), "in": part(1, 4), "out": part(4, 1)},
        }
        blocks = block if self.scans else [block] * self.depth
        return {"blocks": blocks, "gain": zeros(1), "vocabulary": zeros(1, before=(VOCABULARY,))}

    def _loss(self, weights: Tree, text: jax.Array) -> jax.Array:
        policy = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
        block = jax.checkpoint(self._block, policy=policy)
        x = self._by_rows(weights["vocabulary"].astype("bfloat16")[text[:, :-1]])
        if self.scans:
            x, _ = jax.lax.scan(lambda x, own: (block(x, own), None), x, weights["blocks"])
        else:
            x = functools.reduce(block, weights["blocks"], x)
        logits = self._product(_rms_norm(x, weights["gain"]), weights["vocabulary"].T)
        losses = optax.softmax_cross_entropy_with_integer_labels(
            logits.astype("float32"), text[:, 1:]
        )
        return losses.mean()

    def _block(self, x: jax.Array, weights: Tree) -> jax.Array:
        for name, inner in [("attention", _attend), ("mlp", jax.nn.gelu)]:
            own = weights[name]
            wide = self._product(_rms_norm(x, own["gain"]), own["in"])
            x += self._product(inner(wide), own["out"])
        return x

    def _product(self, x: jax.Array, matrix: jax.Array) -> jax.Array:
        return self._by_rows(x @ matrix.astype(x.dtype))

    def _by_rows(self, x: jax.Array) -> jax.Array:
        sharding = jax.NamedSharding(_mesh(self.devices), jax.P("fsdp"))
        return jax.lax.with_sharding_constraint(x, sharding)


def _attend(x: jax.Array) -> jax.Array:
    heads = x.reshape(len(x), CONTEXT, -1, HEAD_WIDTH)
    attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
    return attended.reshape(len(x), CONTEXT, -1)


def _rms_norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype("float32")
    scale = jax.lax.rsqrt(jnp.square(wide).mean(axis=-1, keepdims=True) + 1e-6)
    return (wide * scale * gain).astype(x.dtype)
