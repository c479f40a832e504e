"""Lets a program differ by platform, and traces only the version that is compiled."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir


def at_lowering(
    *arguments: Any, like: Any, cpu: Callable[..., Any], default: Callable[..., Any]
) -> Any:
    """As `lax.platform_dependent`, which would trace both. `like` holds the results' types.

    It has no rules for `grad` or `vmap`, so it is only for a program that is compiled as it is.
    """
    operands, tree = jax.tree.flatten(arguments)
    types, result_tree = jax.tree.flatten(like)

    def by_platform(is_cpu: bool, *arrays: Any) -> list[Any]:
        return jax.tree.leaves((cpu if is_cpu else default)(*jax.tree.unflatten(tree, arrays)))

    # JAX's caches hold a parameter weakly only if it is a function.
    results = _primitive.bind(*operands, compute=by_platform, types=tuple(types))
    return jax.tree.unflatten(result_tree, results)


def _lower(context: mlir.LoweringRuleContext, *operands: Any, compute: Any, types: Any) -> Any:
    return mlir.lower_fun(functools.partial(compute, is_for_cpu(context)))(context, *operands)


def is_for_cpu(context: mlir.LoweringRuleContext) -> bool:
    return tuple(context.module_context.platforms) == ("cpu",)


_primitive = Primitive("by_platform")
_primitive.multiple_results = True
_primitive.def_abstract_eval(lambda *_, compute, types: types)
mlir.register_lowering(_primitive, _lower, cacheable=False)
