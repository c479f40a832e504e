"""The bare step, nanguard's modes, and the peers."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import optax
from jax.experimental import checkify

import nanguard
from benchmarks.workloads import ADAM, Tree, Workload


@dataclasses.dataclass
class Contender:
    step: Callable[[Tree, Tree], Tree]
    optimizer: Any = ADAM
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


def _bare(workload: Workload) -> Contender:
    return Contender(workload.jit(workload.step()))


def _watched(workload: Workload, **options: Any) -> Contender:
    return Contender(nanguard.watch(workload.jit(workload.step()), **options))


def _switched_off(workload: Workload) -> Contender:
    with mock.patch.dict(os.environ, NANGUARD="0"):
        return _watched(workload)


def _switched_on(workload: Workload) -> Contender:
    nanguard.enable()  # it stays on, so this contender must be made last
    return _bare(workload)


def _debug_nans(workload: Workload) -> Contender:
    return Contender(workload.jit(workload.step()), context=lambda: jax.debug_nans(True))


def _checkify(workload: Workload) -> Contender:
    checked = workload.jit(checkify.checkify(workload.step(), checkify.float_checks))

    def step(state: Tree, batch: Tree) -> Tree:
        error, result = checked(state, batch)
        error.throw()
        return result

    return Contender(step)


def _error_if(workload: Workload) -> Contender:
    import equinox as eqx  # `make device` does without it

    bare = workload.step()

    def step(state: Tree, batch: Tree) -> Tree:
        result = bare(state, batch)
        finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(result)])
        return result[0], eqx.error_if(result[1], ~finite.all(), "NaN or Inf")

    return Contender(workload.jit(step))


def _apply_if_finite(workload: Workload) -> Contender:
    optimizer = optax.apply_if_finite(ADAM, 10)
    return Contender(workload.jit(workload.step(optimizer)), optimizer)


BARE = "bare"
CONTENDERS: dict[str, Callable[[Workload], Contender]] = {
    BARE: _bare,
    "watch": _watched,
    "lag=1": functools.partial(_watched, lag=1),
    "skip": functools.partial(_watched, on_error="skip"),
    "skip, lag=1": functools.partial(_watched, on_error="skip", lag=1),
    "history=32": functools.partial(_watched, history=32),
    "spikes": functools.partial(_watched, spikes="return[1]"),
    "keep_stable=True": functools.partial(_watched, keep_stable=True),
    "keep_inputs=True": functools.partial(_watched, keep_inputs=True),
    'at="ops"': functools.partial(_watched, at="ops"),
    "NANGUARD=1": _switched_on,
    "NANGUARD=0": _switched_off,
    "jax_debug_nans": _debug_nans,
    "checkify": _checkify,
    "equinox.error_if": _error_if,
    "optax.apply_if_finite": _apply_if_finite,
}
