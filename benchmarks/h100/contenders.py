"""The bare step, nanguard's modes and the peers, each as a compiled program."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import nanguard
from benchmarks.h100.model import ADAMW, Model, Tree
from nanguard._arrays import scalars
from nanguard._runners.fused import FusedRunner

# Autotuning needs a device. Without Triton every product is one call of cuBLAS.
_COMPILER = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def _unwatched(model: Model, optimizer: Any = ADAMW, gate: Any = None) -> Any:
    return model.step(optimizer, gate).lower(*model.arguments(optimizer)).compile(_COMPILER)


def _watched(model: Model, **options: Any) -> Any:
    return compile_guarded(model.step(ADAMW), model, model.arguments(ADAMW), **options)


def compile_guarded(step: Any, model: Model, arguments: Tree, **options: Any) -> Any:
    """The program that a call would run. A watched function's own `lower` gives the bare one."""
    guarded = FusedRunner(step, nanguard.watch(step, **options)._guard.options).compiled
    limits = [model.abstract((scalars.MOST,), "float32")] if "spikes" in options else []
    return guarded.lower(*limits, *arguments).compile(_COMPILER)


def _where_finite(loss: jax.Array, grads: Tree, new: Tree, old: Tree) -> Tree:
    is_finite = jnp.isfinite(loss + optax.tree.norm(grads))
    return optax.tree.where(is_finite, new, old)


CONTENDERS: dict[str, Callable[[Model], Any]] = {
    "bare": _unwatched,
    "watch": _watched,
    "spikes": functools.partial(_watched, spikes="return[1]"),
    "skip, lag=1": functools.partial(
        _watched, on_error="skip", lag=1, state={"state": "return[0]"}
    ),
    "optax.apply_if_finite": functools.partial(
        _unwatched, optimizer=optax.apply_if_finite(ADAMW, 10)
    ),
    "gradient norm, where": functools.partial(_unwatched, gate=_where_finite),
}
