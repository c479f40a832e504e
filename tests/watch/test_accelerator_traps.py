"""What JAX does differently on a GPU or TPU, as far as a CPU can stand in for one."""

import gc

import jax
import jax.numpy as jnp

from nanguard._runners import saved
from tests.helpers import (
    GOOD,
    assert_same_bits,
)


def pinned_bytes():
    gc.collect()
    holders = (x for x in gc.get_objects() if type(x) is saved.Saved)
    return sum(x.nbytes for one in holders for x in one._blocks if isinstance(x, jax.Array))


def test_snapshots_take_a_quarter_of_the_pinned_pool_at_most(monkeypatch):
    monkeypatch.setattr(saved, "_on_cpu", lambda array: False)
    monkeypatch.setattr(saved, "_pinned_pool", saved._PinnedPool())
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(4 * 10_000 / 2**30))
    before, leaves = pinned_bytes(), [jnp.full(1000, i, "float32") for i in range(5)]
    for _ in range(2):  # the share is free again once the copies are gone
        copies = None
        copies = list(map(saved.Saved, leaves))
        assert pinned_bytes() - before == 8000
        assert_same_bits([x.restore(may_share=False) for x in copies], leaves)


def test_a_snapshot_goes_to_ordinary_memory_if_others_have_used_up_the_pool(monkeypatch):
    def refuse(*args, **kwargs):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(saved, "_on_cpu", lambda array: False)
    with monkeypatch.context() as patch:
        patch.setattr(jax, "device_put", refuse)
        copy = saved.Saved(jnp.array(GOOD))
    assert_same_bits(copy.restore(may_share=False), GOOD)
