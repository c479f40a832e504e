"""Equinox: `filter_jit`, which splits each call into arrays and everything else."""

import sys
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from nanguard._arrays import naming
from nanguard._errors import Inputs
from nanguard._frameworks.adapter import Adapter, Named, names_by_identity


class Equinox(Adapter):
    """`equinox.filter_jit`. Its function returns a marker, the arrays, and the static rest."""

    module = "equinox._jit"
    jit_attribute = "_cached"

    def call_and_name(self, function: Any, given: Inputs, traced: Inputs) -> Named:
        donated, kept, static = given[0]
        parts = map((donated | kept).get, ("fun", "first", "rest"))
        combine = sys.modules["equinox._compile_utils"].hashable_combine
        fn, first, (rest, kwargs) = map(combine, parts, static)
        named = naming.argument_leaves(fn, (first, *rest)[:-1], kwargs)
        named += naming.named_leaves("self", fn)
        result = function(*given[0], **given[1])
        outputs = [path for path, _ in naming.named_leaves("return", result[1])]
        return result, names_by_identity(jax.tree.leaves(traced), named, "args"), [None, *outputs]


def is_runtime_error(error: Exception) -> bool:
    """Whether `error_if` raised it. Under a plain `jax.jit` only the text tells."""
    return "EquinoxRuntimeError" in f"{type(error).__name__} {error}"


def is_raising_callback(eqn: JaxprEqn) -> bool:
    function = getattr(eqn.params.get("callback"), "callback_func", None)
    is_equinox = getattr(function, "__module__", None) == "equinox._errors"
    return is_equinox and getattr(function, "__name__", None) == "raises"


def add_note(error: Exception, note: str) -> None:
    """A `filter_jit` around the guard replaces JAX's error with one from a message that it kept."""
    error.add_note(note)
    module: Any = sys.modules.get(Equinox.module)
    if isinstance(error, jax.errors.JaxRuntimeError | ValueError) and getattr(
        module, "last_error_info", None
    ):
        message, stack = module.last_error_info
        module.last_error_info = f"{message}\n{note}", stack
