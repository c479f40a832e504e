"""Checks inside a program that is being traced.

A check is traced as a primitive with no results. An enclosing `watch` takes it out of the program
again and makes it part of its screen. Otherwise it becomes a callback that runs only on failure.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from nanguard._compat import effects, platforms
from nanguard._errors import UsageError
from nanguard._inline import enclosure, host, pending
from nanguard._inline.check import Check, Lanes
from nanguard._trouble import Contained


def emit(check: Check, failed: Any, values: Sequence[Any], extras: Sequence[Any] = ()) -> None:
    """Trace a check. `values` go with `check.paths`; `extras` are for `on_failure`."""
    operands = lax.stop_gradient([jnp.asarray(x) for x in (failed, *values, *extras)])
    primitive = _callback_primitive()
    if check.fatal and _route_is_checkify() and (marker := _checkify_primitive()):
        primitive = marker
        _emit_checkify(check, operands[0], operands[1:])
    if check.fatal and (around := enclosure.innermost()):
        around.emitted.append(check)
    primitive.bind(*operands, check=check, lanes=((),) * len(operands))


def route(via: str) -> contextlib.AbstractContextManager[Any]:
    """Have the checks traced in this block travel by `via`."""
    if via == "callback" and not _route_is_checkify():
        return contextlib.nullcontext()
    return _route()(via)


@functools.cache
def _route() -> Any:
    return jax.make_user_context("callback")  # part of jit's cache key, so made only on demand


def _route_is_checkify() -> bool:
    return bool(_route.cache_info().currsize) and _route().value == "checkify"


def _emit_checkify(check: Check, failed: jax.Array, values: Sequence[jax.Array]) -> None:
    def text(words: str) -> str:
        return words.replace("{", "{{").replace("}", "}}")

    title = text(f"nanguard ({check.context})" if check.context else "nanguard")
    named = list(zip(check.paths, values, strict=False))
    if check.selection is None:
        shown = ", ".join(f"{text(path)} = {{}}" for path, _ in named)
        checkify.debug_check(~failed, f"{title}: check failed; {shown}", *(x for _, x in named))
        return
    for path, value in named:
        bad = jnp.isnan(value) if check.selection.allows_inf(path) else ~jnp.isfinite(value)
        checkify.debug_check(~bad.any(), f"{title}: {{}} NaN or Inf in {text(path)}", bad.sum())
    checkify.debug_check(~failed, f"{title}: NaN or Inf at a boundary inside the function")


class _CheckPrimitive(Primitive):
    """Runs a `Check`: at once if nothing is tracing, and otherwise as `lowering` says."""

    multiple_results = True

    def __init__(self, name: str, lowering: Callable[..., Any]) -> None:
        super().__init__(name)
        self.def_impl(_run_eagerly)
        effect = effects.debug_effect()
        self.def_effectful_abstract_eval(lambda *_, **__: ([], {effect}))
        ad.primitive_jvps[self] = lambda xs, _, **params: (self.bind(*xs, **params), [])
        mlir.register_lowering(self, lowering, cacheable=False)
        effects.register_rules(self, self._batch)

    def bind_with_trace(self, trace: Any, operands: Sequence[Any], *rest: Any) -> Any:
        """`grad` and `vmap` hand a primitive on to the trace around them, and so to a `watch`."""
        around, params = enclosure.innermost(), rest[-1]
        if around is None or around.trace is not trace or not params["check"].fatal:
            return super().bind_with_trace(trace, operands, *rest)
        around.staged.append(enclosure.Staged(params["check"], params["lanes"], operands))
        return []

    def _batch(self, size: int, operands: Any, axes: Any, *, check: Check, lanes: Lanes) -> Any:
        pairs = zip(operands, axes, strict=True)
        moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
        if axes[0] is None:
            moved[0] = jnp.broadcast_to(moved[0], (size, *moved[0].shape))
        batched = [True, *(axis is not None for axis in axes[1:])]
        lanes = tuple((outer, *inner) for outer, inner in zip(batched, lanes, strict=True))
        return self.bind(*moved, check=check, lanes=lanes)


def _run_eagerly(*operands: Any, check: Check, lanes: Lanes) -> list[Any]:
    if np.asarray(operands[0]).any():
        check.on_failure(check.receive(lanes, operands))
    return []


def _lower_to_callback(
    context: mlir.LoweringRuleContext, *operands: Any, check: Check, lanes: Lanes
) -> Any:
    devices, in_shard_map = effects.lowering_devices(context)
    platform = platforms.of_lowering(context)
    # On several devices each sends its own shards, so that nothing is gathered. A TPU cannot.
    partitioned = devices > 1 and platform != "tpu"
    receiver = host.receiver(check, lanes, platform, devices, in_shard_map, partitioned)
    platforms.make_sure_of_a_cpu()
    pending.expect_callbacks()

    def call_host_on_failure(*operands: jax.Array) -> list[Any]:
        call = functools.partial(jax.debug.callback, receiver, *operands, partitioned=partitioned)
        lax.cond(operands[0].any(), call, lambda: None)
        return []

    return mlir.lower_fun(call_host_on_failure)(context, *operands)


def _refuse_without_checkify(*operands: Any, **params: Any) -> Any:
    raise UsageError(
        'via="checkify" needs an enclosing `checkify.checkify` or `nanguard.watch`, and this '
        'check is being compiled without one. Use via="callback".'
    )


@functools.cache
def _callback_primitive() -> Primitive:
    return _CheckPrimitive("nanguard_callback", _lower_to_callback)


@functools.cache
def _checkify_primitive() -> Primitive | None:
    """Stands beside `checkify`'s own check, for an enclosing `watch` to find."""
    with Contained('uses a callback in place of via="checkify"'):
        effects.drop_under_checkify(
            marker := _CheckPrimitive("nanguard_checkify", _refuse_without_checkify)
        )
        return marker
    return None
