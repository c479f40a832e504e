"""A watched function called inside someone else's trace: `jit`, `scan`, `grad` or `vmap`.

There is no call to look at afterwards. So a check goes into that program, and on failure it sends
the host all that a `Failure` needs.
"""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from nanguard._arrays import in_place, naming, screening, sizes
from nanguard._arrays.predicates import is_key, raw, read_refs
from nanguard._compat import jits
from nanguard._errors import CannotReplay, Inputs
from nanguard._failure import Failure, Replay
from nanguard._inline import primitive
from nanguard._inline.check import Check, Received, join
from nanguard._inline.enclosure import Enclosure, Staged
from nanguard._options import Options
from nanguard._program import capture, ir, probes
from nanguard._program.trace import holds
from nanguard._roles import Roles
from nanguard._runners import fitting, retracing, staged
from nanguard._runners.call import LeafTypes


class Listener(Protocol):
    """The guard, as the callbacks of a program see it."""

    def start(self, checked: LeafTypes, roles: Roles) -> None: ...
    def note_healthy(self) -> None: ...
    def record(self, step: int | None, checked: LeafTypes, sizes: Any) -> None: ...
    def respond(self, failure: Failure, options: Options) -> None: ...
    def warn_once(self, kind: str, message: str) -> None: ...


def call(fn: Callable[..., Any], options: Options, listener: Listener, arguments: Inputs) -> Any:
    leaves, tree = naming.flatten(arguments)
    inputs = read_refs(naming.argument_leaves(fn, *arguments))
    before = [leaf for _, leaf in read_refs(enumerate(leaves))]
    step = options.ask_step(arguments)
    with primitive.route(options.via):
        with Enclosure(stops=options.stops, trace=jits.current_trace()) as inside:
            probed = staged.run(fn, arguments, options, _holds_checks(fn, arguments))
        outputs = capture.outputs_of(fn, probed.result, leaves, arguments)
        roles = Roles(inputs, outputs, options.state)
        fitting.refuse_misfits(options, roles)
        options = fitting.fitted(options, roles)
        step = dict(inputs)[options.step] if isinstance(options.step, str) else step
        _say_what_differs(options, listener, inside, is_lifted=bool(probed.boundaries))
        checked = dict(options.selection.select(outputs))
        flags = [probed.first != probes.NONE_FAILED, *(x.operands[0].any() for x in inside.staged)]
        flags.append(screening.is_tripped(options.selection.screen(checked.items())))
        failed = jnp.stack(flags).any()
        get_trace = functools.partial(capture.capture, fn, tree.unflatten(leaves))
        extras = {
            "step": step if isinstance(step, jax.core.Tracer) else None,
            "sizes": sizes.measure(list(checked.values())) if options.history else None,
            "boundary": probed.first,
            "inner": [list(inner.operands) for inner in inside.staged],
            "leaves": [raw(x) if isinstance(x, jax.Array) else None for x in before],
        }
        sender = _Sender(
            fn=fn,
            options=options,
            listener=listener,
            arguments=tree,
            leaves=[_Sent(jax.typeof(x)) if isinstance(x, jax.Array) else x for x in before],
            extras=jax.tree.structure(extras),
            fixed_step=None if extras["step"] is not None else step,
            checked=[(path, jnp.result_type(leaf)) for path, leaf in checked.items()],
            boundaries=probed.boundaries,
            inner=[inner._replace(operands=()) for inner in inside.staged],
            held_back=roles.held_back(get_trace) if options.restores else frozenset(),
        )
        listener.start(sender.checked, roles)
        if options.history:
            recording = Check("history", (), sender.on_healthy, options.selection, fatal=False)
            primitive.emit(
                recording, ~failed, (), jax.tree.leaves([extras["sizes"], extras["step"]])
            )
        check = Check(
            f"in {options.name}", list(checked), sender.on_failure, options.selection, options.stops
        )
        primitive.emit(check, failed, list(checked.values()), jax.tree.leaves(extras))
    if not options.restores:
        return probed.result
    old = roles.restored(dict(inputs), new := dict(outputs), get_trace)
    chosen = {path: jnp.where(failed, value, new[path]) for path, value in old.items()}
    return in_place.with_outputs(fn, probed.result, arguments, chosen)


def _holds_checks(fn: Any, arguments: Inputs) -> bool:
    """A jit's trace is cached, so asking does not run its Python a second time."""
    if not (jits.is_jitted(fn) and hasattr(fn, "_fun")):
        return False
    jaxpr = fn.trace(*arguments[0], **arguments[1]).jaxpr
    return bool(jaxpr.effects) and holds(jaxpr, ir.is_fatal_check)


def _say_what_differs(
    options: Options, listener: Listener, inside: Enclosure, *, is_lifted: bool
) -> None:
    escaped = set(inside.emitted) - {inner.check for inner in inside.staged}
    if escaped and not (is_lifted or options.stops):
        listener.warn_once(
            "check_raises",
            f"{options.name} runs inside another trace, and has a check in a jit or loop of its "
            f"own. That check raises, whatever on_error says. {retracing.WATCH_OUTSIDE}.",
        )
    if options.spikes or options.keeps_stable:
        listener.warn_once(
            "no_history",
            f"{options.name} runs inside another trace, so it has no earlier steps to go by. It "
            "sees no spike, keeps no stable state, and skips in place of a rollback. "
            f"{retracing.WATCH_OUTSIDE}.",
        )
    if options.via == "checkify" and (options.history or not options.stops):
        listener.warn_once(
            "needs_callback",
            f'{options.name} uses a callback in spite of via="checkify", which can carry neither '
            "history= nor a failure that the run survives.",
        )


@dataclasses.dataclass(frozen=True)
class _Sent:
    """Stands for an argument that the program sends, and gives its type back."""

    aval: Any

    def retyped(self, value: jax.Array) -> jax.Array:
        if is_key(self.aval):
            return jax.random.wrap_key_data(value, dtype=self.aval.dtype)
        return jnp.asarray(value.item()) if self.aval.weak_type and not self.aval.shape else value


@dataclasses.dataclass(kw_only=True)
class _Sender:
    """What the host needs to turn a callback's operands back into the call that failed.

    Attributes:
        arguments: The structure of the call's arguments; `leaves` are theirs.
        extras: The structure of what the check sends after the checked values.
        fixed_step: What `step=` gave while tracing, if that was no traced value.
        inner: The checks inside the function, which this one stands for.
        held_back: The inputs that a skip passes on unchanged.
    """

    fn: Callable[..., Any]
    options: Options
    listener: Listener
    arguments: PyTreeDef
    leaves: list[Any]
    extras: PyTreeDef
    fixed_step: object
    checked: LeafTypes
    boundaries: Sequence[str]
    inner: Sequence[Staged]
    held_back: frozenset[str]
    last_state: int | None = None

    def on_healthy(self, received: Received) -> None:
        self._record(received, *received.extras)

    def on_failure(self, received: Received) -> None:
        extras = self.extras.unflatten(received.extras)
        pairs = zip(self.leaves, extras["leaves"], strict=True)
        arguments = self.arguments.unflatten(
            leaf if x is None else leaf.retyped(x) if received.is_whole else x for leaf, x in pairs
        )
        inputs = naming.argument_leaves(self.fn, *arguments)
        if self.held_back:
            self._count_skips(inputs)
        if self.options.history:
            self._record(received, extras["sizes"], extras["step"])
        failure = Failure(
            function=self.options.name,
            arrays=received.arrays,
            recover=functools.cache(functools.partial(self._replay, arguments, received.is_whole)),
            step=self._step(extras["step"], arguments),
            lane=received.lane,
            bad_inputs=tuple(array.path for array in self.options.selection.confirm(inputs)),
        )
        self.listener.respond(
            dataclasses.replace(failure, **self._inner_failure(extras)), self.options
        )

    def _inner_failure(self, extras: dict[str, Any]) -> dict[str, Any]:
        if (position := int(np.min(extras["boundary"]))) != probes.NONE_FAILED:
            return {"boundary": self.boundaries[position]}
        for (check, lanes, _), operands in zip(self.inner, extras["inner"], strict=True):
            if np.any(operands[0]):
                seen = check.receive(lanes, operands)
                boundary = join(seen.context, seen.lane)
                return {"boundary": boundary, "arrays": seen.arrays, "assertion": seen.assertion}
        return {}

    def _replay(self, arguments: Inputs, is_whole: bool) -> Replay:
        if not is_whole:
            reason = "the check ran inside a program on several devices"
            raise CannotReplay(f"{reason}. {retracing.WATCH_OUTSIDE}")
        return retracing.replay_of(self.fn, arguments)

    def _step(self, sent: jax.Array | None, arguments: Inputs) -> int | None:
        if sent is not None or not callable(self.options.step):
            return self.options.as_step(self.fixed_step if sent is None else sent)
        # A number from the host, such as a loop's counter, was read only once, while tracing.
        step = self.options.as_step(self.fixed_step)
        is_constant = step is None or step == self.options.as_step(self.options.ask_step(arguments))
        return step if is_constant else None

    def _record(self, received: Received, sizes: jax.Array, step: jax.Array | None = None) -> None:
        if received.is_whole and not received.lane:
            self.listener.record(self.options.as_step(step), self.checked, sizes)
        else:
            self.listener.warn_once(
                "no_history",
                f"history= is not kept for {self.options.name} under vmap, or inside a program on "
                f"several devices. {retracing.WATCH_OUTSIDE}.",
            )

    def _count_skips(self, inputs: naming.NamedLeaves) -> None:
        """Healthy calls never reach the host; but skips in a row all start from the same state."""
        held = (np.asarray(leaf).tobytes() for path, leaf in inputs if path in self.held_back)
        checksum = functools.reduce(lambda crc, data: zlib.crc32(data, crc), held, 0)
        if checksum != self.last_state:
            self.listener.note_healthy()
        self.last_state = checksum
