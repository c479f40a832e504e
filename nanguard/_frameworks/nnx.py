"""Flax NNX: its jit, and its variables, which a step changes in place."""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax

from nanguard._arrays import naming
from nanguard._errors import Inputs
from nanguard._frameworks.adapter import Adapter, Named, names_by_identity


class Nnx(Adapter):
    """`nnx.jit`. In graph mode its function has a `ctxtag`, and returns changed state first."""

    module = "flax.nnx.transforms.compilation"
    jit_attribute = "jitted_fn"

    def function_for(self, clone: object, function: Any) -> Callable[..., Any]:
        if hasattr(function, "ctxtag"):  # pairs the two halves of a call by the wrapper's identity
            function = copy.copy(function)
            function.ctxtag = clone
        return function

    def call_and_name(self, function: Any, given: Inputs, traced: Inputs) -> Named:
        before: naming.NamedLeaves = []
        after: naming.NamedLeaves = []

        @functools.wraps(function.f)
        def recording(*args: Any, **kwargs: Any) -> Any:
            before.extend(naming.argument_leaves(function.f, args, kwargs))
            result = function.f(*args, **kwargs)
            changed = naming.argument_leaves(function.f, args, kwargs)
            returned = naming.named_leaves("return", result)
            after.extend(changed + returned if hasattr(function, "ctxtag") else returned + changed)
            return result

        recorded = copy.copy(function)
        recorded.f = recording
        inputs = jax.tree.leaves(traced)
        result = recorded(*given[0], **given[1])
        outputs = names_by_identity(jax.tree.leaves(result), after, "return")
        return result, names_by_identity(inputs, before, "args"), outputs


def with_own_variables(arguments: Inputs) -> Inputs:
    """The arguments, with a clone of each that holds variables. What was shared stays shared."""
    given = dict(enumerate(arguments[0])) | arguments[1]
    if holders := [key for key, argument in given.items() if variables(argument)]:
        clones = sys.modules["flax.nnx"].clone([given[key] for key in holders])
        given.update(zip(holders, clones, strict=True))
    return tuple(given.pop(i) for i in range(len(arguments[0]))), given  # type: ignore[return-value]


def variables(tree: Any) -> list[Any]:
    return list(filter(naming.is_nnx_variable, naming.flatten(tree, whole_variables=True)[0]))
