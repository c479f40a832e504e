"""The structure of a guarded step on an H100. `make test` runs this with XLA's GPU compiler."""

import functools

import jax
import jax.numpy as jnp
import pytest

import nanguard
from benchmarks.h100.contenders import CONTENDERS, compile_guarded
from benchmarks.h100.costs import Costs
from benchmarks.h100.model import ADAMW, Model

SMALL = Model(256, 2, tokens=512, devices=2)
UPDATE = Model(256, 2, tokens=0, scans=False)
GUARDS = ["watch", "spikes", "skip, lag=1"]


@functools.cache
def costs(model, contender):
    return Costs.of(CONTENDERS[contender](model))


@pytest.mark.parametrize("guard", GUARDS)
def test_the_host_is_never_asked_and_donation_holds_and_little_is_sent(guard):
    own, bare = costs(SMALL, guard), costs(SMALL, "bare")
    assert not own.only("callback") and not own.only("sync")
    assert own.aliased_bytes == bare.aliased_bytes > 0
    sent, bare_sent = ([x.bytes for x in one.only("collective")] for one in (own, bare))
    assert 1 <= len(sent) - len(bare_sent) <= 2 and sum(sent) - sum(bare_sent) < 1000


@pytest.mark.parametrize(("guard", "per_weight"), [("watch", 2.2), ("skip, lag=1", 18)])
def test_the_state_is_neither_read_back_nor_written_twice(guard, per_weight):
    """A digest is written and read. A skip reads each weight, its moments and its gradient."""
    weights = sum(x.size for x in jax.tree.leaves(UPDATE.arguments(ADAMW)[0][0]))
    own, bare = costs(UPDATE, guard), costs(UPDATE, "bare")
    moved = 1e9 * (own.figures()["GB moved"] - bare.figures()["GB moved"])
    assert moved < per_weight * weights
    assert own.temporary_bytes - bare.temporary_bytes < 1.1 * weights


def test_an_inner_check_of_a_sharded_array_compiles():
    """XLA drops its unused checksum, and aborts if what is left is no reduction that NCCL has."""
    step = jax.jit(lambda x: nanguard.check_finite(x) * 2)
    found = Costs.of(compile_guarded(step, SMALL, [SMALL.abstract((1024, 64), "float32", "fsdp")]))
    assert 1 <= len(found.only("collective")) <= 2 and not found.only("callback")


def test_a_digest_of_float64_is_made_in_the_updates_own_kernel():
    with jax.enable_x64(True):
        step, w = jax.jit(lambda w, g: w - g), UPDATE.abstract((1 << 20,), "float64")
        found = Costs.of(compile_guarded(step, UPDATE, [w, w]))
    assert 1e9 * found.figures()["GB moved"] < (3 * 8 + 2.2) * w.size


def test_a_branch_and_a_callback_would_be_seen():
    """A callback cannot be compiled for a GPU that is not there, so this one is for the CPU."""

    def noisy(x):
        jax.lax.cond(x.sum() > 0, lambda: jax.debug.print("{}", x), lambda: None)
        return jnp.sin(x)

    found = Costs.of(jax.jit(noisy).lower(jnp.ones(8)).compile())
    assert len(found.only("sync")) == len(found.only("callback")) == 1
