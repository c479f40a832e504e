"""What `jax.jit` was given, and how to jit another function in the same way."""

import contextlib
import inspect
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, find_top_trace
from jax.extend.core.primitives import jit_p

from nanguard._compat import jaxprs, private
from nanguard._errors import CannotReplay

Jitted = Any  # JAX gives the type of a jitted function no public name

# The global switch replaces `jax.jit` and `jax.pmap`.
plain_jit: Callable[..., Jitted] = jax.jit
plain_pmap: Callable[..., Any] = jax.pmap

_JIT_TYPE = type(plain_jit(lambda: None))
# Settings that people scope with `with`. Under other values JAX would compile a program anew.
_IN_CACHE_KEY = (
    "numpy_rank_promotion",
    "numpy_dtype_promotion",
    "default_matmul_precision",
    "enable_x64",
)
_serial_numbers = itertools.count()
_folding = threading.RLock()


def current_trace() -> object:
    return find_top_trace(())


with jax.core.eval_context():
    _NO_TRACE = current_trace()


def is_top_level() -> bool:
    """Whether no `jit`, `grad`, `vmap` or other transformation is tracing."""
    return find_top_trace(()) is _NO_TRACE


def is_jitted(fn: object) -> bool:
    return type(fn) is _JIT_TYPE


def is_pmapped(fn: object) -> bool:
    return type(fn) is FunctionType and fn.__globals__.get("__name__") == "jax._src.pmap"


class JitSettings(NamedTuple):
    """Which arguments a jit holds static, and which it donates."""

    static_argnums: tuple[int, ...]
    static_argnames: tuple[str, ...]
    donate_argnums: tuple[int, ...]
    donate_argnames: tuple[str, ...]


def function_of(jitted: Jitted) -> Callable[..., Any]:
    return jitted.__getstate__()["fun"]


def settings_of(jitted: Jitted) -> JitSettings:
    return JitSettings(*(tuple(getattr(_info(jitted), name)) for name in JitSettings._fields))


def with_extra_result(
    jitted: Jitted, fn: Callable[..., tuple[Any, Any]], *, extra_argument: bool = False
) -> Jitted:
    """Jit `fn` with all of `jitted`'s settings; `fn` returns `(that result, anything else)`.

    An `extra_argument` comes before `jitted`'s own.
    """
    info, changes = _info(jitted), dict[str, Any]()
    unset = {"out_shardings": private("sharding_impls.UNSPECIFIED"), "out_layouts": None}
    for kind in unset:
        given = getattr(info, f"{kind}_treedef").unflatten(getattr(info, f"{kind}_leaves"))
        leaves, treedef = private("tree_util.none_leaf_registry").flatten((given, unset[kind]))
        changes |= {f"{kind}_leaves": tuple(leaves), f"{kind}_treedef": treedef}
    if extra_argument:
        changes |= _shifted_by_one(info)
    return private("pjit._cpp_pjit")(fn, info._replace(**changes))


def _shifted_by_one(info: Any) -> dict[str, Any]:
    changes: dict[str, Any] = {"fun_signature": None}
    for kind in ("static_argnums", "donate_argnums"):
        changes[kind] = tuple(i + (i >= 0) for i in getattr(info, kind))
    unset = {"in_shardings": private("sharding_impls.UNSPECIFIED"), "in_layouts": None}
    for kind in unset:
        given = getattr(info, f"{kind}_treedef").unflatten(getattr(info, f"{kind}_leaves"))
        if isinstance(given, tuple | list):
            given = (unset[kind], *given)
        elif given is not unset[kind] and not getattr(given, "is_fully_replicated", given is None):
            raise CannotReplay("with spikes=, in_shardings needs one entry for each argument")
        leaves, treedef = private("tree_util.none_leaf_registry").flatten(given)
        changes |= {f"{kind}_leaves": tuple(leaves), f"{kind}_treedef": treedef}
    return changes


def has_effects(compiled: Any) -> bool:
    """For the result of `.compile()`: whether it may print, call back or write to a Ref."""
    call = getattr(getattr(compiled, "_executable", None), "unsafe_call", None)
    names = ("has_unordered_effects", "ordered_effects", "has_host_callbacks", "mut")
    return any(getattr(call, name, True) for name in names)


def program_of(
    jitted: Jitted, args: Any, kwargs: Any, without: Callable[[JaxprEqn], bool] | None = None
) -> Callable[[Sequence[Any]], Any]:
    """The program that this call ran, as a function of its leaves. It never traces again."""
    traced = jitted.trace(*args, **kwargs)
    consts, params, tree = traced._consts, traced._params, traced.out_tree
    settings = {name: getattr(jax.config, f"jax_{name}") for name in _IN_CACHE_KEY}

    def run(leaves: Sequence[Any]) -> Any:
        jaxpr = jaxprs.without_equations(params["jaxpr"], without) if without else params["jaxpr"]
        with contextlib.ExitStack() as stack:
            for name, value in settings.items():
                stack.enter_context(getattr(jax, name)(value))
            return tree.unflatten(jit_p.bind(*consts, *leaves, **{**params, "jaxpr": jaxpr}))

    return run


def with_statics(settings: JitSettings, fn: Callable[..., Any]) -> Jitted:
    """Jit `fn` for use inside another jit, which carries the rest of the settings."""
    return plain_jit(fn, static_argnums=settings[0], static_argnames=settings[1])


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


def _info(jitted: Jitted) -> Any:
    """Read from the closure, since a jit that was pickled or copied has lost its attributes."""
    on_cache_miss = inspect.unwrap(jitted.__getstate__()["cache_miss"])
    cells = zip(on_cache_miss.__code__.co_freevars, on_cache_miss.__closure__, strict=True)
    return dict(cells)["jit_info"].cell_contents


@contextlib.contextmanager
def apart_from_cached_traces() -> Iterator[None]:
    """Inside, this thread finds none of JAX's cached traces, and nobody finds those that it adds.

    `jax.make_user_context` is meant for this, but making one empties every cache. So this sets
    another part of their key, which only tidies file names, to a pattern that matches nothing.
    """
    key = private("config.trace_context")
    outside = key()
    with private("config.hlo_source_file_canonicalization_regex")(f"(?!){next(_serial_numbers)}"):
        if key() == outside:
            raise CannotReplay(f"jax {jax.__version__} cannot be kept from its cached traces")
        yield


@contextlib.contextmanager
def without_folded_casts() -> Iterator[None]:
    """Inside, this thread's traces keep `0.999` and its cast to bfloat16, not the 1 it gives."""
    rules, cast = private("interpreters.partial_eval.const_fold_rules"), lax.convert_element_type_p
    thread = threading.get_ident()

    def unless_narrowing(consts: Any, params: Any, *rest: Any) -> Any:
        dtype = params["new_dtype"]
        is_kept = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
        return None if is_kept and threading.get_ident() == thread else fold(consts, params, *rest)

    with _folding, apart_from_cached_traces():
        fold, rules[cast] = rules[cast], unless_narrowing
        try:
            yield
        finally:
            rules[cast] = fold
