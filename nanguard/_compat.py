"""Every use of a private or version-dependent JAX interface. Tested on jax 0.10.2 and newest."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any

import jax
from jax._src import (
    ad_util,
    config,
    core,
    debugging,
    dispatch,
    distributed,
    pjit,
    pmap,
    sharding_impls,
    source_info_util,
)
from jax._src import api as _api
from jax._src import checkify as _checkify
from jax._src import shard_map as _shard_map
from jax._src.interpreters import batching, partial_eval
from jax._src.lax import lax as _lax
from jax._src.state import discharge
from jax._src.tree_util import none_leaf_registry
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive

is_top_level: Callable[[], bool] = core.trace_state_clean
debug_effect = debugging.debug_effect
zeros_like_aval = ad_util.zeros_like_aval

# The global switch replaces `jax.jit` and `jax.pmap`.
plain_jit: Any = _api.jit
plain_pmap: Any = pmap.pmap

_JIT_TYPE = type(plain_jit(lambda: None))


def process_index() -> int:
    """As `jax.process_index`, which would start the backend."""
    return distributed.global_state.process_id


def weakly_typed(array: Any) -> Any:
    """The array as if it had been made from a Python number."""
    return _lax._convert_element_type(array, array.dtype, weak_type=True)


# Jitted functions


@dataclasses.dataclass(frozen=True)
class JitSettings:
    """What was given to `jax.jit`."""

    function: Callable[..., Any]
    static_argnums: tuple[int, ...]
    static_argnames: tuple[str, ...]
    donate_argnums: tuple[int, ...]
    donate_argnames: tuple[str, ...]


def is_jitted(fn: Any) -> bool:
    return type(fn) is _JIT_TYPE


def jit_settings(jitted: Any) -> JitSettings:
    names = [field.name for field in dataclasses.fields(JitSettings)][1:]
    return JitSettings(jitted._fun, *(tuple(getattr(jitted._jit_info, name)) for name in names))


def jit_with_extra_result(jitted: Any, fn: Callable[..., tuple[Any, Any]]) -> Any:
    """Jit `fn` with all of `jitted`'s settings; `fn` returns `(that result, anything else)`."""
    info = jitted._jit_info
    changes: dict[str, Any] = {}
    for kind, unset in (("out_shardings", sharding_impls.UNSPECIFIED), ("out_layouts", None)):
        given = getattr(info, f"{kind}_treedef").unflatten(getattr(info, f"{kind}_leaves"))
        leaves, treedef = none_leaf_registry.flatten((given, unset))
        changes |= {f"{kind}_leaves": tuple(leaves), f"{kind}_treedef": treedef}
    return pjit._cpp_pjit(fn, info._replace(**changes))


def jit_with_same_statics(jitted: Any, fn: Callable[..., Any]) -> Any:
    """Jit `fn` for use inside another jit, which carries the rest of `jitted`'s settings."""
    names = {
        name: getattr(jitted._jit_info, name) for name in ("static_argnums", "static_argnames")
    }
    return pjit._cpp_pjit(fn, plain_jit(fn)._jit_info._replace(**names))


def without_donation(jitted: Any) -> Any:
    return pjit._cpp_pjit(
        jitted._fun, jitted._jit_info._replace(donate_argnums=(), donate_argnames=())
    )


def jit_is_disabled() -> bool:
    return config.disable_jit.value


def is_pmapped(fn: Any) -> bool:
    return type(fn) is FunctionType and fn.__globals__.get("__name__") == "jax._src.pmap"


def traced_jaxpr(traced: Any) -> ClosedJaxpr:
    """The low-level jaxpr of `jit(f).trace(...)`, with captured tracers as its constants."""
    closed = traced.lojax.jaxpr
    if not traced._consts:
        return closed
    count, jaxpr = len(traced._consts), closed.jaxpr
    if hasattr(jaxpr, "with_consts"):
        return jaxpr.with_consts(traced._consts)
    moved = jaxpr.replace(constvars=jaxpr.invars[:count], invars=jaxpr.invars[count:])
    return ClosedJaxpr(moved, traced._consts)


# Jaxprs


def bind(eqn: JaxprEqn, operands: Sequence[Any], **changes: Any) -> list[Any]:
    """Apply an equation's primitive to other operands."""
    params = eqn.primitive.get_bind_params({**eqn.params, **changes})
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*operands, **params)
    return list(result) if eqn.primitive.multiple_results else [result]


def equation_key(eqn: JaxprEqn) -> tuple[Any, ...]:
    """Equal for equations that compute the same function of their operands."""
    return eqn.primitive, tuple(eqn.params.items()), eqn.ctx  # contexts are interned


def jaxpr_parts(jaxpr: Any) -> tuple[Any, list[Any]]:
    """Split a jaxpr, closed or not, into the open jaxpr and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def scan_arity(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def manual_axes(eqn: JaxprEqn) -> tuple[Any, ...]:
    """The mesh axes that a `shard_map` maps over, in the mesh's order."""
    mapped = eqn.params["newly_manual_axes"]
    return tuple(name for name in eqn.params["mesh"].axis_names if name in mapped)


def types_what_varies() -> bool:
    """Whether this is inside a `shard_map` that has `check_vma` on."""
    return bool(config._check_vma.value)


def without_refs(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Make Ref arguments into values, whose final contents follow the other results."""
    return discharge.discharge_state(closed)


def pallas_as_loop(eqn: JaxprEqn) -> tuple[ClosedJaxpr, tuple[Any, ...]]:
    """A `pallas_call` as plain JAX, with one `while` over the grid; and that grid."""
    from jax._src.pallas import hlo_interpreter  # slow to import, and rarely needed

    params = {name: value for name, value in eqn.params.items() if name != "interpret"}
    run = functools.partial(hlo_interpreter.pallas_call_hlo_interpret, **{**params, "debug": False})
    closed = jax.make_jaxpr(lambda *operands: run(*operands))(*(v.aval for v in eqn.invars))
    return closed, tuple(eqn.params["grid_mapping"].grid)


def has_only_debug_effects(effects: Any) -> bool:
    """Whether nothing but prints, debug callbacks and collectives would happen again."""
    harmless = (debugging.DebugEffect, debugging.OrderedDebugEffect, core.NamedAxisEffect)
    return all(isinstance(effect, harmless) for effect in effects)


def call_frames(eqn: JaxprEqn) -> tuple[tuple[CodeType, int], ...]:
    """Code objects and offsets, innermost first. JAX ends them at the jaxpr's own function."""
    traceback = eqn.source_info.traceback
    return () if traceback is None else tuple(zip(*traceback.raw_frames(), strict=True))


def scopes_and_transforms(eqn: JaxprEqn) -> tuple[tuple[str, ...], tuple[str, ...]]:
    stack = eqn.source_info.name_stack.stack
    scopes = tuple(entry.name for entry in stack if isinstance(entry, source_info_util.Scope))
    return scopes, tuple(e.name for e in stack if isinstance(e, source_info_util.Transform))


# Primitives that only have an effect


def register_batching(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """`rule(size, operands, axes, **params)` runs when some operand is batched."""

    def fancy_rule(axis_data: Any, operands: Any, axes: Any, **params: Any) -> tuple[Any, Any]:
        if all(axis is None for axis in axes):
            return primitive.bind(*operands, **params), ()
        return rule(axis_data.size, operands, axes, **params), ()

    batching.fancy_primitive_batchers[primitive] = fancy_rule


def register_like_debug_callback(primitive: Primitive) -> None:
    """Keep the primitive under `jax.checkpoint`, and allow it in an un-jitted `shard_map`."""
    rule = functools.partial(debugging._debug_partial_eval_custom, primitive=primitive)
    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = rule

    def on_each_shard(mesh: Any, *operands: Any, **params: Any) -> Any:
        callback = functools.partial(primitive.impl, **params)
        rule = _shard_map.eager_rules[debugging.debug_callback_p]
        return rule(mesh, *operands, callback=callback, effect=debug_effect, partitioned=False)

    _shard_map.eager_rules[primitive] = on_each_shard


def drop_under_checkify(primitive: Primitive) -> None:
    def rule(*args: Any, **params: Any) -> tuple[Any, list[Any]]:
        return next(arg for arg in args if isinstance(arg, _checkify.Error)), []

    _checkify.error_checks[primitive] = rule


def lowering_devices(context: Any) -> tuple[int, bool]:
    """How many devices run the program being lowered, and whether this is inside `shard_map`."""
    axis_context = context.module_context.axis_context
    if isinstance(axis_context, sharding_impls.SPMDAxisContext):
        return axis_context.mesh.size, True
    return getattr(axis_context, "num_devices", 1), False


def forget_failed_effects() -> None:
    """After a callback has raised, stop `jax.effects_barrier` from raising for ever."""
    dispatch.runtime_tokens.clear()
