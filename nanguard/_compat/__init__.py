"""Every use of a private or version-dependent part of JAX.

Private names are looked up when they are needed, never on import, so that a release of JAX that
drops one costs only the feature that uses it.
"""

import importlib
from typing import Any

import jax

from nanguard._errors import CannotReplay


def private(name: str) -> Any:
    """The object with this dotted name under `jax._src`."""
    module, _, attribute = f"jax._src.{name}".rpartition(".")
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError):
        raise CannotReplay(f"jax {jax.__version__} has no {module}.{attribute}") from None
