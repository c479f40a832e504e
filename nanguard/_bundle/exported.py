"""The step as a `jax.export` artifact, which runs without the user's code."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nanguard._arrays.predicates import is_key, raw
from nanguard._compat import jits
from nanguard._errors import BundleError


def serialize(step: Callable[..., Any], inputs: Sequence[Any]) -> tuple[bytes, int]:
    """Export a function of flat arrays, for CPU too if possible. Also gives its device count."""

    def from_bits(*values: Any) -> Any:
        pairs = zip(values, inputs, strict=True)
        return step(
            *(jax.random.wrap_key_data(x, dtype=y.dtype) if is_key(y) else x for x, y in pairs)
        )

    def export(*platforms: str) -> tuple[bytes, int]:
        jitted = jits.plain_jit(from_bits)
        # `jax.export` refuses kernels that a later JAX may lack. A replay would then say so.
        lowered = jitted.trace(*map(raw, inputs)).lower(lowering_platforms=platforms)
        kernels = set(re.findall(r'custom_call @"?([^("]+)', lowered.as_text()))
        allowed = [jax.export.DisabledSafetyCheck.custom_call(name) for name in sorted(kernels)]
        exporter = jax.export.export(jitted, platforms=platforms, disabled_checks=allowed)
        exported = exporter(*map(raw, inputs))
        return bytes(exported.serialize()), exported.nr_devices

    own = jax.export.default_export_platform()
    try:
        return export(*sorted({own, "cpu"}))
    except Exception:
        if own == "cpu":
            raise
        return export(own)


def run(artifact: bytes, inputs: Sequence[Any]) -> Any:
    try:
        exported = jax.export.deserialize(bytearray(artifact))
    except ImportError as error:
        raise BundleError(f"Replay needs nanguard's `replay` extra ({error}).") from error
    if exported.nr_devices > jax.local_device_count():
        raise BundleError(
            f"The step ran on {exported.nr_devices} devices, and this process has "
            f"{jax.local_device_count()}. Set JAX_NUM_CPU_DEVICES={exported.nr_devices}."
        )
    pairs = zip(map(raw, inputs), exported.in_avals, strict=True)
    values = [x if isinstance(x, jax.Array) else jnp.asarray(x, aval.dtype) for x, aval in pairs]
    placement: dict[str, Any] = {}
    if exported.nr_devices > 1 and not any(len(x.devices()) > 1 for x in values):
        mesh = jax.sharding.Mesh(np.array(jax.local_devices()[: exported.nr_devices]), "devices")
        placement["in_shardings"] = jax.NamedSharding(mesh, jax.P())
    return jits.plain_jit(exported.call, **placement)(*values)
