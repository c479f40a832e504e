"""Gives an array that has been donated its contents back."""

from typing import Any

import jax


def revive(donated: Any, contents: Any) -> None:
    """The two then share their memory. JAX does the same to the array inside a Ref."""
    if jax.dtypes.issubdtype(donated.dtype, jax.dtypes.prng_key):
        donated, contents = donated._base_array, jax.random.key_data(contents)
    is_in_place = isinstance(contents, jax.Array) and contents.sharding == donated.sharding
    if not (is_in_place and contents.committed == donated.committed):
        contents = jax.device_put(contents, donated.sharding if donated.committed else None)
    donated._replace_with(contents)
    vars(donated).clear()  # it has cached its shards, which are gone
