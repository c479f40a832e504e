"""What differs between a CPU and an accelerator: in a program, in a callback and in a replay."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from nanguard._compat import private
from nanguard._trouble import Contained

# Where a step has failed, and where it is replayed, by the names of `lax.platform_dependent`.
_failure = contextvars.ContextVar[tuple[str, str] | None]("platforms", default=None)


@contextlib.contextmanager
def failed_on(platform: str | None, *, in_callback: bool = False) -> Iterator[None]:
    """A callback must leave the program's devices alone, so there a replay runs on the CPU."""
    name = _default() if platform in (None, jax.default_backend()) else str(platform)
    token = _failure.set((name, "cpu" if in_callback else name))
    try:
        yield
    finally:
        _failure.reset(token)


def of_step() -> str:
    return known[0] if (known := _failure.get()) else _default()


def of_replay() -> str:
    return known[1] if (known := _failure.get()) else _default()


def _default() -> str:
    return jax.export.default_export_platform()


def backend_of(platform: str) -> str:
    """As `jax.default_backend` names it."""
    return "gpu" if platform in ("cuda", "rocm") else platform


@functools.cache
def flushes_subnormals(platform: str, dtype: np.dtype) -> bool:
    subnormal = np.full(2, np.finfo(dtype).tiny / 2, dtype)
    return not (jax.device_put(subnormal, jax.local_devices(backend=platform)[0]) != 0).any()


def make_sure_of_a_cpu() -> None:
    """JAX puts a callback's operands on the CPU backend, which `JAX_PLATFORMS=cuda` leaves out."""
    try:
        jax.local_devices(backend="cpu")
    except RuntimeError:
        with Contained('cannot report a check inside a jit unless JAX_PLATFORMS also names "cpu"'):
            private("xla_bridge._backends")["cpu"] = private("lib.xla_client").make_cpu_client()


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
    return mlir.lower_fun(functools.partial(compute, of_lowering(context) == "cpu"))(
        context, *operands
    )


def of_lowering(context: mlir.LoweringRuleContext) -> str:
    return context.module_context.platforms[0]


_primitive = Primitive("by_platform")
_primitive.multiple_results = True
_primitive.def_abstract_eval(lambda *_, compute, types: types)
mlir.register_lowering(_primitive, _lower, cacheable=False)
