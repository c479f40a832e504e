"""What nanguard knows of the jits of other libraries: one adapter for each. None is imported."""

from types import FunctionType

from nanguard._frameworks import keras
from nanguard._frameworks.adapter import Adapter
from nanguard._frameworks.equinox import Equinox
from nanguard._frameworks.nnx import Nnx

_ADAPTERS = {adapter.module: adapter for adapter in (Nnx(), Equinox())}


def adapter_for(fn: object) -> Adapter | None:
    """The adapter for a framework's jit wrapper, or for the function that one hands to `jax.jit`.

    Both take on the user's `__module__`, so this goes by where their code is.
    """
    if keras.model_of(fn) is not None:
        return keras.Keras()
    module = fn.__globals__.get("__name__") if type(fn) is FunctionType else type(fn).__module__
    return _ADAPTERS.get(str(module))


def may_wrap(value: object) -> bool:
    """A test by type alone, for objects that may not bear being asked for an attribute."""
    return str(type(value).__module__) in _ADAPTERS


def is_wrapper(fn: object) -> bool:
    return adapter_for(fn) is not None and hasattr(fn, "lower")


def transforms_for_its_caller(module: str) -> bool:
    """As `nnx.grad` and `filter_vmap` do."""
    return module.startswith(("flax.nnx.", "equinox._ad", "equinox._vmap_pmap", "equinox._module"))


def jits_for_its_caller(module: str) -> bool:
    return module in _ADAPTERS or module.startswith(("flax.nnx.transforms.", "equinox._compile_"))
