"""A watched function called inside someone else's trace: `jit`, `scan`, `grad` or `vmap`."""

import dataclasses
import functools
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nanguard._arrays import naming, state, statistics
from nanguard._errors import CannotReplay, Inputs, UsageError
from nanguard._inline import staging
from nanguard._inline.staging import Check, Evidence
from nanguard._options import Options
from nanguard._program import boundaries, probes
from nanguard._program.trace import Trace
from nanguard._runners import plain
from nanguard._watch.policy import Policy


def call(fn: Any, policy: Policy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    options = policy.options
    tree: Any
    leaves, tree = jax.tree.flatten((args, kwargs))
    inputs = statistics.read_refs(naming.argument_leaves(fn, args, kwargs))
    step = options.step(*args, **kwargs) if options.step else None
    with staging.route(options.via):
        boundary, names = _probe(fn, options, tree.unflatten(leaves))
        result = fn(*args, **kwargs)
        outputs = plain.outputs_of(fn, result, leaves, args, kwargs)
        options.check_globs([path for path, _ in inputs], [path for path, _ in outputs])
        checked = options.selection.select(outputs)
        failed = ~jnp.isfinite(options.selection.screen(checked)) | (boundary != probes.NONE_FAILED)
        pairs = state.match(inputs, outputs, options.state) if options.on_error == "skip" else {}
        sent = {i: leaf for i, (_, leaf) in enumerate(inputs) if isinstance(leaf, jax.Array)}
        site = _Site(
            fn=fn,
            policy=policy,
            tree=tree,
            leaves=[None if i in sent else leaf for i, leaf in enumerate(leaves)],
            types={i: jax.typeof(leaf) for i, leaf in sent.items()},
            boundaries=names,
            held_back=state.held_back(pairs, dict(outputs)),
        )
        paths, values = [path for path, _ in checked], [leaf for _, leaf in checked]
        check = Check(
            f"in {options.name}", paths, site.on_failure, options.selection, options.stops
        )
        extras = [-1 if step is None else step, boundary, *map(statistics.raw, sent.values())]
        staging.emit(check, failed, values, extras)
    if not pairs:
        return result
    new = dict(outputs)
    old = state.restored(pairs, dict(inputs), new)
    chosen = {path: jnp.where(failed, value, new[path]) for path, value in old.items()}
    return plain.replace_outputs(fn, result, args, kwargs, chosen)


def _probe(fn: Any, options: Options, arguments: Inputs) -> tuple[Any, list[str]]:
    """Check the boundaries on a copy of the program, so that derivatives are left as they are."""
    if not options.at:
        return probes.NONE_FAILED, []
    try:
        trace, inputs = plain.trace_plain(fn, *arguments)
    except CannotReplay as error:
        raise UsageError(f"at= needs to trace {options.name}, but {error}.") from error
    found = boundaries.find(trace.for_replay, options.at, trace.input_paths, options.selection)
    values = lax.stop_gradient(trace.input_values(inputs))
    first = probes.run(trace.for_replay, found, values, trace.input_paths, options.selection)[1]
    return first, [boundary.name for boundary in found]


@dataclasses.dataclass(kw_only=True)
class _Site:
    """What the host needs to turn a callback's operands back into the call that failed."""

    fn: Any
    policy: Policy
    tree: Any
    leaves: list[Any]  # the arguments that are not sent
    types: dict[int, Any]  # and the types of those that are
    boundaries: Sequence[str]
    held_back: frozenset[str]  # the inputs that a skip passes on unchanged
    last_state: int | None = None

    def on_failure(self, evidence: Evidence) -> None:
        step, boundary, *sent = evidence.extras
        leaves = list(self.leaves)
        for (position, aval), value in zip(self.types.items(), sent, strict=True):
            leaves[position] = _retyped(value, aval) if evidence.complete else value
        failed = _FailedCall(self.fn, self.policy.options, leaves, self.tree, None)
        failed.complete, failed.note = evidence.complete, evidence.note
        if (position := int(np.min(boundary))) != probes.NONE_FAILED:
            failed.failed_boundary = self.boundaries[position]
        if self.held_back:
            self._count_skips(failed)
        number = self.policy.options.as_step(step) if self.policy.options.step else None
        self.policy.act(self.fn, failed, evidence.arrays, lambda: number, {})

    def _count_skips(self, failed: plain.PlainCall) -> None:
        """Healthy calls never reach the host; but skips in a row all start from the same state."""
        held = (leaf for path, leaf in failed.surviving_inputs() if path in self.held_back)
        checksum = functools.reduce(
            lambda crc, x: zlib.crc32(np.asarray(x).tobytes(), crc), held, 0
        )
        if checksum != self.last_state:
            self.policy.skips_in_a_row = 0
        self.last_state = checksum


def _retyped(value: Any, aval: Any) -> Any:
    if statistics.is_key(aval):
        return jax.random.wrap_key_data(value, dtype=aval.dtype)
    return jnp.asarray(value.item()) if aval.weak_type and not aval.shape else value


class _FailedCall(plain.PlainCall):
    complete = True

    def inputs(self) -> naming.NamedLeaves:
        self.arguments()
        return super().inputs()

    def arguments(self) -> Inputs | None:
        if not self.complete:
            raise CannotReplay(
                "the check ran inside a program on several devices. Put watch outside the jit"
            )
        return super().arguments()

    def trace(self) -> Trace:
        try:
            trace = super().trace()
        except CannotReplay as error:
            raise CannotReplay(f"{error}. Put watch outside the outermost jit") from error
        if any(isinstance(const, jax.core.Tracer) for const in trace.jaxpr.consts):
            raise CannotReplay(
                "the function reads traced values that are not its arguments. Put watch outside "
                "the outermost jit"
            )
        return trace

    def why_not_restorable(self) -> str | None:
        return None  # the program has restored the state itself
