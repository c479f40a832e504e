"""What a primitive needs if it has an effect and no results."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.extend.core import Effect, Primitive
from jax.interpreters import batching, mlir, partial_eval

from nanguard._compat import private
from nanguard._trouble import Contained


@functools.cache
def debug_effect() -> Effect:
    (effect,) = jax.make_jaxpr(lambda: jax.debug.callback(print))().effects
    return effect


def are_repeatable(effects: Iterable[Effect]) -> bool:
    """Whether nothing but prints, debug callbacks and collectives would happen again."""
    harmless = ("DebugEffect", "OrderedDebugEffect", "NamedAxisEffect")
    return all(type(effect).__name__ in harmless for effect in effects)


def register_rules(primitive: Primitive, batch: Callable[..., Any]) -> None:
    """Have the primitive treated as `jax.debug.callback` is.

    `batch(size, operands, axes, **params)` runs under `vmap` when some operand is batched.
    """

    def under_vmap(axis_data: Any, operands: Any, axes: Any, **params: Any) -> tuple[Any, Any]:
        if all(axis is None for axis in axes):
            return primitive.bind(*operands, **params), ()
        return batch(axis_data.size, operands, axes, **params), ()

    def on_each_shard(mesh: Any, *operands: Any, **params: Any) -> Any:
        callback = functools.partial(primitive.impl, **params)
        return eager_rule(
            mesh, *operands, callback=callback, effect=debug_effect(), partitioned=False
        )

    batching.fancy_primitive_batchers[primitive] = under_vmap
    with Contained("may check only once under jax.checkpoint"):
        rule = functools.partial(
            private("debugging._debug_partial_eval_custom"), primitive=primitive
        )
        partial_eval.partial_eval_jaxpr_custom_rules[primitive] = rule
    with Contained("cannot check in a shard_map that is not jitted"):
        eager_rule = private("shard_map.eager_rules")[private("debugging.debug_callback_p")]
        private("shard_map.eager_rules")[primitive] = on_each_shard


def drop_under_checkify(primitive: Primitive) -> None:
    error_type = private("checkify.Error")

    def rule(*args: Any, **params: Any) -> tuple[Any, list[Any]]:
        return next(arg for arg in args if isinstance(arg, error_type)), []

    private("checkify.error_checks")[primitive] = rule


def lowering_devices(context: mlir.LoweringRuleContext) -> tuple[int, bool]:
    """How many devices run the program being lowered, and whether this is inside `shard_map`."""
    axis_context = context.module_context.axis_context
    if (mesh := getattr(axis_context, "mesh", None)) is not None:
        return mesh.size, True
    return getattr(axis_context, "num_devices", 1), False


def forget_failed_effects() -> None:
    """After a callback has raised, stop `jax.effects_barrier` from raising for ever."""
    with Contained("cannot stop jax.effects_barrier from raising again"):
        private("dispatch.runtime_tokens").clear()
