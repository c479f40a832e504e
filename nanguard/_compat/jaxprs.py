"""Reading and applying the equations of a jaxpr."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, subjaxprs

from nanguard._compat import private
from nanguard._trouble import Contained

REMAT_SCOPE = "rematted_computation"  # what `jax.checkpoint` computes again stands in this scope


def bind(eqn: JaxprEqn, operands: Sequence[Any], **changes: Any) -> list[Any]:
    """Apply an equation's primitive to other operands."""
    params = eqn.primitive.get_bind_params({**eqn.params, **changes})
    with eqn.ctx.manager:
        if eqn.primitive.name != "reshard":  # what is made from constants takes the caller's mesh
            operands = list(map(for_this_mesh, operands))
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
    return bool(private("config._check_vma").value)


def without_refs(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Make Ref arguments into values, whose final contents follow the other results."""
    return private("state.discharge.discharge_state")(closed)


def pallas_as_loop(eqn: JaxprEqn) -> tuple[ClosedJaxpr, tuple[Any, ...]]:
    """A `pallas_call` as plain JAX, with one `while` over the grid; and that grid."""
    interpret = private("pallas.hlo_interpreter.pallas_call_hlo_interpret")
    params = {name: value for name, value in eqn.params.items() if name != "interpret"}
    run = functools.partial(interpret, **{**params, "debug": False})
    closed = jax.make_jaxpr(lambda *operands: run(*operands))(*(v.aval for v in eqn.invars))
    return closed, tuple(eqn.params["grid_mapping"].grid)


def implementation(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """A library's own primitive, such as Lineax's solve or a sparse product, as plain JAX."""
    name, impl = eqn.primitive.name, eqn.primitive.impl
    if name in ("bcoo_dot_general", "bcsr_dot_general"):
        impl = getattr(
            sys.modules.get(f"jax.experimental.sparse.{name[:4]}"), f"_{name}_impl", impl
        )
    module = getattr(getattr(impl, "func", impl), "__module__", None) or ""
    if module.startswith("jax._src") or eqn.effects:
        return None

    def run(*operands: Any) -> Any:
        return jax.tree.leaves(impl(*operands, **eqn.params))

    with Contained(expected=Exception), eqn.ctx.manager:  # it may be numpy, or anything else
        closed = jax.make_jaxpr(run)(*(var.aval for var in eqn.invars))
        types = [(var.aval.shape, var.aval.dtype) for var in eqn.outvars]  # type: ignore[attr-defined]
        if types == [(x.shape, x.dtype) for x in closed.out_avals] and not _uses(closed, name):
            return closed
    return None


def _uses(jaxpr: Any, name: str) -> bool:
    jaxpr = jaxpr_parts(jaxpr)[0]
    inner = (_uses(part, name) for part in subjaxprs(jaxpr))
    return any(eqn.primitive.name == name for eqn in jaxpr.eqns) or any(inner)


def on_mesh_of(value: Any) -> contextlib.AbstractContextManager[Any]:
    """A value from an `auto_axes` region can be computed on only under that region's mesh."""
    aval = jax.typeof(value) if isinstance(value, jax.Array | jax.core.Tracer) else value
    mesh = aval.sharding.mesh if isinstance(aval, jax.core.ShapedArray) else None
    if mesh is None or mesh.empty or mesh.manual_axes:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(mesh)


def for_this_mesh(value: Any) -> Any:
    """A replicated value from outside an `auto_axes` region, or from inside, for use here."""
    here = jax.sharding.get_abstract_mesh()
    if not isinstance(value, jax.Array | jax.core.Tracer) or here.empty or here.manual_axes:
        return value
    own = getattr(jax.typeof(value), "sharding", None)
    if own is None or any(own.spec) or own.mesh == here or own.mesh.shape != here.shape:
        return value
    return jax.reshard(value, jax.P())


def on_one_device(eqn: JaxprEqn) -> JaxprEqn:
    """The equation without its mesh and shardings, to apply it to arrays from the host."""
    params = {k: None if k in ("sharding", "out_sharding") else v for k, v in eqn.params.items()}
    return eqn.replace(params=params, ctx=_context_without_mesh())


@functools.cache
def _context_without_mesh() -> Any:
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(jax.lax.neg)(0.0).eqns[0].ctx


def without_mesh(aval: Any) -> Any:
    if type(aval) is not jax.core.ShapedArray:
        return aval
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.core.ShapedArray(aval.shape, aval.dtype, aval.weak_type)


def collective_on_one_device(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """What an operation across devices comes to if there is only one; None for any other."""
    axes = eqn.params.get("axis_name", eqn.params.get("axes") or ())
    are_own = [isinstance(axis, int | np.integer) for axis in jax.tree.leaves(axes)]
    if eqn.primitive.name not in ("sharding_constraint", "reshard") and all(are_own):
        return None
    results = [without_mesh(var.aval) for var in eqn.outvars]

    def alone(*operands: Any) -> list[Any]:
        if not operands:  # `axis_index`
            return [np.zeros((), results[0].dtype)]
        return [x.reshape(result.shape) for x, result in zip(operands, results, strict=True)]

    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(alone)(*(without_mesh(var.aval) for var in eqn.invars))


def call_frames(eqn: JaxprEqn) -> tuple[tuple[CodeType, int], ...]:
    """Code objects and offsets, innermost first. JAX ends them at the jaxpr's own function."""
    traceback = eqn.source_info.traceback
    return () if traceback is None else tuple(zip(*traceback.raw_frames(), strict=True))


def scopes_and_transforms(eqn: JaxprEqn) -> tuple[tuple[str, ...], tuple[str, ...]]:
    stack = eqn.source_info.name_stack.stack
    scopes = tuple(entry.name for entry in stack if type(entry).__name__ == "Scope")
    return scopes, tuple(e.name for e in stack if type(e).__name__ == "Transform")


def is_in_where(calls: Sequence[tuple[CodeType, int]]) -> bool:
    return any(code.co_name == "_where" for code, _ in calls)


@functools.lru_cache(maxsize=16)  # or each call would compile the inner jits again
def without_equations(jaxpr: Any, unwanted: Callable[[JaxprEqn], bool]) -> Any:
    """A jaxpr, closed or not, without some equations that have effects and no results."""

    def cleaned(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(cleaned, param))
        has_effects = isinstance(param, Jaxpr | ClosedJaxpr) and param.effects
        return without_equations(param, unwanted) if has_effects else param

    if type(jaxpr) is not Jaxpr:
        return jaxpr.replace(jaxpr=without_equations(jaxpr.jaxpr, unwanted))
    kept = [eqn for eqn in jaxpr.eqns if not unwanted(eqn)]
    return jaxpr.replace(
        eqns=[eqn.replace(params={k: cleaned(v) for k, v in eqn.params.items()}) for eqn in kept]
    )


def weakly_typed(array: jax.Array) -> jax.Array:
    return private("lax.lax._convert_element_type")(array, array.dtype, weak_type=True)
