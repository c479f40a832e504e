"""Checks inside a compiled program.

A check is traced as a primitive with no results. An enclosing `watch` takes it out of the program
again and makes it part of its screen. Otherwise it becomes a callback that runs only on failure.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from nanguard import _compat
from nanguard._arrays import statistics
from nanguard._arrays.screening import Selection
from nanguard._errors import UsageError
from nanguard._inline import pending
from nanguard.report import ArraySummary

_WAIT_FOR_DEVICES = 2.0  # seconds

Lanes = tuple[tuple[bool, ...], ...]  # per operand and `vmap`, outermost first: is it batched?


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What reached the host. `complete` is false if each device saw only its own part."""

    arrays: tuple[ArraySummary, ...]
    values: list[Any]
    extras: list[Any]
    note: str = ""
    complete: bool = True


@dataclasses.dataclass(eq=False, repr=False)
class Check:
    """`on_failure` reports, and raises if the run should stop."""

    context: str
    paths: Sequence[str]
    on_failure: Callable[[Evidence], None]
    selection: Selection | None  # None for an assertion, whose values need not be bad
    fatal: bool = True
    describe: Callable[[Evidence], str] | None = None  # an assertion's values, as text

    def __repr__(self) -> str:
        return repr(self.context)

    def evidence(self, lanes: Lanes, operands: Sequence[Any]) -> Evidence:
        """Keep the first `vmap` lane that failed."""
        failed = np.asarray(operands[0])
        lane = statistics.unravel(int(failed.argmax()), failed.shape)
        values = [
            x[tuple(i for i, batched in zip(lane, levels, strict=True) if batched)] if lane else x
            for x, levels in zip(operands[1:], lanes[1:], strict=False)
        ]
        named = list(zip(self.paths, values, strict=False))
        if self.selection is None:
            arrays = tuple(statistics.summarize_leaf(path, value) for path, value in named)
        else:
            arrays = self.selection.confirm(named)
        note = f"vmap index {', '.join(map(str, lane))}" if lane else ""
        return Evidence(arrays, values[: len(named)], values[len(named) :], note)


def emit(check: Check, failed: Any, values: Sequence[Any], extras: Sequence[Any] = ()) -> None:
    """Trace a check. `values` go with `check.paths`; `extras` are for `on_failure`."""
    operands = lax.stop_gradient([jnp.asarray(x) for x in (failed, *values, *extras)])
    primitive = _callback_p
    if check.fatal and _route_is_checkify():
        primitive = _checkify_p
        _emit_checkify(check, operands[0], operands[1:])
    pending.watch_exit()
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


def _emit_checkify(check: Check, failed: Any, values: Sequence[Any]) -> None:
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


# The primitives


def _run_eagerly(failed: Any, *operands: Any, check: Check, lanes: Lanes) -> list[Any]:
    if np.asarray(failed).any():
        check.on_failure(check.evidence(lanes, [failed, *operands]))
    return []


def _batch(
    primitive: Primitive, size: int, operands: Any, axes: Any, *, check: Check, lanes: Lanes
) -> Any:
    moved = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(operands, axes, strict=True)]
    if axes[0] is None:
        moved[0] = jnp.broadcast_to(moved[0], (size, *moved[0].shape))
    batched = [True, *(axis is not None for axis in axes[1:])]
    lanes = tuple((outer, *inner) for outer, inner in zip(batched, lanes, strict=True))
    return primitive.bind(*moved, check=check, lanes=lanes)


def _lower_to_callback(context: Any, *operands: Any, check: Check, lanes: Lanes) -> Any:
    devices, manual = _compat.lowering_devices(context)
    if devices == 1:
        receiver: _Receiver = _Receiver(check, lanes)
    elif manual:
        receiver = _OneShard(check, lanes)
    else:
        receiver = _AllShards(check, lanes, min(devices, jax.local_device_count()))

    def call_host_on_failure(*operands: Any) -> list[Any]:
        # On several devices each sends its own shards, so that nothing is gathered.
        call = functools.partial(jax.debug.callback, receiver, *operands, partitioned=devices > 1)
        lax.cond(operands[0].any(), call, lambda: None)
        return []

    return mlir.lower_fun(call_host_on_failure)(context, *operands)


def _refuse_without_checkify(context: Any, *operands: Any, **params: Any) -> Any:
    raise UsageError(
        'via="checkify" needs an enclosing `checkify.checkify` or `nanguard.watch`, and this '
        'check is being compiled without one. Use via="callback".'
    )


def _primitive(name: str, lowering: Callable[..., Any]) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(_run_eagerly)
    primitive.def_effectful_abstract_eval(lambda *_, **__: ([], {_compat.debug_effect}))
    ad.primitive_jvps[primitive] = lambda xs, _, **params: (primitive.bind(*xs, **params), [])
    mlir.register_lowering(primitive, lowering, cacheable=False)
    _compat.register_batching(primitive, functools.partial(_batch, primitive))
    _compat.register_like_debug_callback(primitive)
    return primitive


_callback_p = _primitive("nanguard_callback", _lower_to_callback)
_checkify_p = _primitive("nanguard_checkify", _refuse_without_checkify)
_compat.drop_under_checkify(_checkify_p)


# The host's end of a callback


@dataclasses.dataclass(eq=False)
class _Receiver:
    """For a program on one device: report, and stop the program."""

    check: Check
    lanes: Lanes

    def __call__(self, *operands: Any) -> None:
        self.stop(self.report(self.evidence(operands), stops=True))

    def evidence(self, operands: Sequence[Any]) -> Evidence:
        # The program's own buffers are gone once the callback returns.
        return self.check.evidence(self.lanes, [jnp.asarray(np.array(x)) for x in operands])

    def report(self, evidence: Evidence, *, stops: bool) -> pending.Failure | None:
        try:
            self.check.on_failure(evidence)
        except Exception as error:
            pending.failures.append(failure := pending.Failure(error, self.check, stops))
            return failure
        return None

    def stop(self, failure: pending.Failure | None) -> None:
        if failure is not None:
            raise FloatingPointError(f"{failure.error}\n\n{pending.marker(failure)}")


_one_at_a_time = threading.Lock()


class _OneShard(_Receiver):
    """Inside `shard_map`: a device that stopped alone would hang the rest, so only record."""

    def __call__(self, *operands: Any) -> None:
        with _one_at_a_time:
            if not any(failure.source is self.check for failure in pending.failures):
                self.report(_of_one_device(self.evidence(operands)), stops=False)


@dataclasses.dataclass(eq=False)
class _AllShards(_Receiver):
    """For a sharded program: every device calls, one reports, and all stop together."""

    devices: int

    def __post_init__(self) -> None:
        self.arrived: list[Evidence] = []
        self.failure: pending.Failure | None = None
        self.barrier = threading.Barrier(self.devices, self.report_once)

    def __call__(self, *operands: Any) -> None:
        self.arrived.append(self.evidence(operands))
        try:
            self.barrier.wait(_WAIT_FOR_DEVICES)
        except threading.BrokenBarrierError:
            self.report_once()
        self.stop(self.failure)

    def report_once(self) -> None:
        with _one_at_a_time:
            arrived, self.arrived = self.arrived, []
            if arrived:
                worst = max(arrived, key=lambda evidence: len(evidence.arrays))
                self.failure = self.report(_of_one_device(worst), stops=True)


def _of_one_device(evidence: Evidence) -> Evidence:
    arrays = tuple(dataclasses.replace(a, residency="one device's shard") for a in evidence.arrays)
    return dataclasses.replace(evidence, arrays=arrays, note="", complete=False)


def join_context(*parts: str) -> str:
    return "; ".join(filter(None, parts))
