"""Runs any callable as it is, and screens what it returns or changes afterwards."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from nanguard._arrays import in_place, naming, scalars, screening, sizes, statistics
from nanguard._arrays.predicates import (
    as_array,
    copy_of,
    hides_arrays,
    is_deleted,
    is_on_device,
)
from nanguard._arrays.scalars import Limits, Scalars
from nanguard._compat import jits
from nanguard._errors import CannotReplay, Inputs
from nanguard._failure import Failure, Replay
from nanguard._inline import pending
from nanguard._inline.check import Received
from nanguard._inline.enclosure import Enclosure
from nanguard._options import Options
from nanguard._program import capture, leaks, probes
from nanguard._program.trace import Trace
from nanguard._roles import Roles
from nanguard._runners import fitting, saved, staged
from nanguard._runners.call import Call, Caller, Reading, Rerunnable
from nanguard._runners.precompiled import Precompiled
from nanguard._runners.retracing import replay_of
from nanguard._runners.tape import Entry, Tape
from nanguard._trouble import Contained

# Until so many calls have shown which leaves get used up, all are kept. One call is not enough: a
# first state that has to move to other devices is copied, not donated.
_CALLS_TO_LEARN = 2
_MOST_SIGNATURES = 64

Signatures = dict[Hashable, tuple[Roles, Options]]  # what `learn_signature` has worked out


class PlainRunner:
    """A `Runner` that knows nothing of the function.

    It learns which leaves a call *uses up*, by donating or overwriting them, and keeps those.
    """

    def __init__(self, fn: Callable[..., Any], options: Options, signatures: Signatures) -> None:
        self.fn, self.options, self.signatures = fn, options, signatures
        self.can_rerun = jits.is_pmapped(fn) or (isinstance(fn, Precompiled) and fn.is_pure)
        self.lag = 0 if options.on_error == "skip" else options.lag  # the host has to decide
        on_device = options.keep_inputs is True
        self.tape = Tape(lag=self.lag, rewinds=self.can_rerun, on_device=on_device)
        self._calls: collections.Counter[int] = collections.Counter()  # both by number of leaves
        self._used_up: dict[int, set[int]] = collections.defaultdict(set)
        self._has_warned = False
        # Any other function may be a whole training loop, which a signal must be able to stop.
        self._is_one_program = isinstance(fn, Precompiled) or capture.is_compiled(fn)

    def run(self, arguments: Inputs, caller: Caller) -> Any:
        if caller.is_audited:
            caller.preview(functools.partial(self._program_of, arguments))
        leaves, tree = naming.flatten(arguments)
        entry = None
        with Contained("could not keep a step's inputs"):
            entry = self._keep(leaves)
        may_donate = entry is not None and any(entry.donated)
        limits = caller.enter(leaves, donates=may_donate and self._is_one_program)
        result, failed_check = self._enclosed(arguments, caller if may_donate else None)
        call = PlainCall(self, arguments, leaves, tree, entry, limits, result, failed_check)
        if not (self._calls or (call.failed_check and self.options.stops)):
            fitting.refuse_misfits(self.options, call.roles)
            self._say_what_is_hidden(call)
        self._learn(leaves, call.overwritten)
        return caller.take(call)

    def _program_of(self, arguments: Inputs) -> tuple[Trace, list[Any]]:
        if not self._is_one_program:
            raise CannotReplay("it is not jitted, so tracing it would run its Python twice")
        inputs = capture.traced_inputs(self.fn, arguments)
        return capture.capture(self.fn, arguments), [leaf for _, leaf in inputs]

    def learn_signature(self, call: "PlainCall") -> tuple[Roles, Options]:
        """The roles of the call's leaves, and the options as they fit those."""
        outputs = call.outputs()
        signature = len(call.leaves), *call.arguments[1], *(path for path, _ in outputs)
        if (known := self.signatures.get(signature)) is None:
            if len(self.signatures) >= _MOST_SIGNATURES:  # as when a result grows with each call
                self.signatures.clear()
            roles = Roles(call.given(), outputs, self.options.state, self.replicas(outputs))
            known = self.signatures[signature] = roles, fitting.fitted(self.options, roles)
        return known

    def screen(
        self, options: Options, outputs: naming.NamedLeaves, limits: Limits
    ) -> tuple[list[Any], Scalars]:
        selection, spikes = options.selection, options.spikes
        if not self.can_rerun:  # else the checksum must cover them all
            outputs = [x for x in outputs if selection.checks(*x) or naming.matches(x[0], spikes)]
        return scalars.screen_in_place(selection, outputs, spikes, limits, self.replicas(outputs))

    def _enclosed(self, arguments: Inputs, at_risk: Caller | None) -> tuple[Any, Received | None]:
        """Call the function. Gives its result, and its first check or boundary that failed."""
        _wait_for_callbacks()  # those of earlier programs are not this call's
        with Enclosure(stops=self.options.stops) as inside:
            try:
                result, first, names = staged.run(self.fn, arguments, self.options, False)
                if at_risk:
                    at_risk.hold_signals()
                _wait_for_callbacks()
            except Exception as error:
                if (own := pending.unwrapped(error)) is inside.stop:
                    return None, inside.failed
                if own is error:
                    raise
                raise own from None
        if names and first != probes.NONE_FAILED:
            return result, Received(names[int(first)], ())
        return result, None if inside.stops else inside.failed  # or the function has caught it

    def replicas(self, outputs: naming.NamedLeaves) -> int:
        """How many times `pmap` gives each scalar; 0 for any other function."""
        return len(outputs[0][1]) if outputs and jits.is_pmapped(self.fn) else 0

    def say_if_refs_are_hidden(self, arguments: Inputs) -> None:
        with Contained(expected=Exception):  # it looks into objects of any kind
            if leaks.captures_a_ref(self.fn, naming.flatten(arguments)[0]):
                message = f"{self.options.name} may capture a Ref and is not jitted, so what it "
                message += "writes there is not checked. Jit it, or pass the Ref as an argument."
                self.options.emit("nanguard.warning", message, kind="unchecked", leaves=[])

    def _say_what_is_hidden(self, call: "PlainCall") -> None:
        hidden = [path for path, leaf in call.outputs() if hides_arrays(leaf)]
        if hidden := [path for path in hidden if not naming.matches(path, call.options.ignore)]:
            message = f"{hidden[0]} of {self.options.name} is not a pytree, so the arrays in it "
            message += "are not checked. Return a pytree, or register its class with JAX."
            self.options.emit("nanguard.warning", message, kind="unchecked", leaves=hidden)

    def _keep(self, leaves: list[Any]) -> Entry | None:
        is_learning = self._calls[len(leaves)] < _CALLS_TO_LEARN
        known = self._used_up[len(leaves)]
        always = (jax.Ref, np.ndarray) if self.options.restores else (jax.Ref,)
        used_up = [is_learning or i in known or type(x) in always for i, x in enumerate(leaves)]
        if self.options.keep_inputs is False or not (any(used_up) or self.lag):
            return None
        return self.tape.record(leaves, used_up)

    def _learn(self, leaves: list[Any], overwritten: set[int]) -> None:
        donated = {i for i, leaf in enumerate(leaves) if is_deleted(leaf)}
        self._used_up[len(leaves)] |= donated | overwritten
        self._calls[len(leaves)] += 1
        if donated and not self._has_warned and self._calls[len(leaves)] >= _CALLS_TO_LEARN:
            self._has_warned = True
            if self.options.keep_inputs == "auto" and not (
                self.can_rerun or capture.is_compiled(self.fn)
            ):
                message = f"{self.options.name} is not jitted but donates its arguments, so they "
                message += "are copied to the host before every call. Watch the jitted function "
                self.options.emit("nanguard.warning", f"{message}to avoid that.", kind="copying")


def _traces_alike(leaf: Any, other: Any) -> bool:
    if isinstance(leaf, int | float | np.generic):
        return bool(np.array_equal(leaf, other))
    return getattr(leaf, "shape", None) == getattr(other, "shape", None)


def _wait_for_callbacks() -> None:
    if pending.callbacks_exist:
        pending.wait_for_programs()


def _rerun(
    runner: PlainRunner, options: Options, limits: Limits, tree: PyTreeDef, leaves: list[Any]
) -> tuple[list[Any], Sequence[Any]]:
    args, kwargs = tree.unflatten(leaves)
    result = runner.fn(*args, **kwargs)
    screens, _ = runner.screen(options, naming.named_leaves("return", result), limits)
    return jax.tree.leaves(result), screens


class PlainCall(Call):
    """A call that has returned.

    Attributes:
        arguments: The caller's own objects, which the call may have changed.
        leaves: Their leaves before the call; `tree` is their structure then.
        entry: The tape's record of those, if the call may have donated or written them.
        failed_check: The first check or boundary inside the call that failed.
        overwritten: The positions of the numpy arrays that it changed in place.
    """

    def __init__(
        self,
        runner: PlainRunner,
        arguments: Inputs,
        leaves: list[Any],
        tree: PyTreeDef,
        entry: Entry | None,
        limits: Limits,
        result: Any,
        failed_check: Received | None,
    ) -> None:
        self.runner, self.fn = runner, runner.fn
        self.arguments, self.lag = arguments, runner.lag
        self.leaves, self.tree, self.entry = leaves, tree, entry
        self.result, self.failed_check = result, failed_check
        self.overwritten = entry.overwritten(leaves) if entry else set()
        unchanged = [None if i in self.overwritten else leaf for i, leaf in enumerate(leaves)]
        self._outputs = capture.outputs_of(self.fn, result, unchanged, arguments)
        self.roles, self.options = runner.learn_signature(self)
        checked = self.options.selection.select(self._outputs)
        self.checked = [(path, as_array(leaf).dtype) for path, leaf in checked]
        self.screens, self.scalars, self.limits = [screening.TRIPPED], Scalars(), limits
        if not failed_check:
            self.screens, self.scalars = runner.screen(self.options, self._outputs, limits)
        if self.options.history:
            self.sizes = sizes.measure_in_place([leaf for _, leaf in checked])

    def prepare(self) -> None:
        if self.lag:  # a numpy array may be written to before the screen is read
            self._outputs = [
                (p, x.copy() if type(x) is np.ndarray else x) for p, x in self._outputs
            ]
        if self.entry is not None:
            rerun = functools.partial(_rerun, self.runner, self.options, self.limits, self.tree)
            results = [leaf for _, leaf in self._outputs if is_on_device(leaf)]
            is_linked = self.runner.can_rerun
            self.runner.tape.link(self.entry, results, self.screens, rerun if is_linked else None)

    def has_donated(self) -> bool:
        return any(map(is_deleted, self.leaves))

    def _not_finite(self) -> Failure | None:
        if check := self.failed_check:
            return self._failure(
                self.replay,
                arrays=check.arrays,
                boundary=check.context,
                lane=check.lane,
                assertion=check.assertion,
            )
        alive = [leaf for leaf in self._outputs if not is_deleted(leaf[1])]
        arrays, is_partial = self.options.selection.confirm(alive), len(alive) < len(self._outputs)
        return self._failure(self.replay, arrays=arrays, is_partial=is_partial)

    def outputs(self, *, of_refs: bool = False) -> naming.NamedLeaves:
        return self._outputs

    def output_leaves(self) -> list[Any]:
        return [leaf for _, leaf in self._outputs]

    def rerunnable(self, recover: Callable[[], Replay]) -> Rerunnable:
        def run(values: Mapping[str, Any]) -> Reading:
            replay, given = recover(), dict(self.given())
            assert replay.arguments is not None
            if (
                odd := {path for path, _ in replay.inputs} - values.keys()
                or values.keys() - given.keys()
            ):
                raise CannotReplay(f"only some of its calls have an argument {min(odd)}")
            if replay.rerun is not None:
                return Reading.of_screen(self.scalars, replay.rerun(values))
            # The trace holds this call's shapes and Python numbers.
            if other := {p: x for p, x in values.items() if not _traces_alike(x, given[p])}:
                replay = replay_of(
                    self.fn, naming.with_argument_leaves(self.fn, *replay.arguments, other)
                )
            outputs = replay.trace().run([values.get(path, x) for path, x in replay.inputs])
            return Reading.of_outputs(replay.trace().visible(outputs), self.options.selection)

        return Rerunnable(run)

    def given(self) -> naming.NamedLeaves:
        return naming.argument_leaves(self.fn, *self.tree.unflatten(self.leaves))

    def result_with(self, replacements: Mapping[str, Any]) -> Any:
        return in_place.with_outputs(self.fn, self.result, self.arguments, replacements)

    def put_back(self, replay: Replay) -> None:
        in_place.set_variables(self.fn, self.arguments, dict(replay.inputs))

    def release_result(self) -> None:
        super().release_result()
        self._outputs = []

    def replay(self) -> Replay:
        leaves = self.entry.leaves(self.leaves) if self.entry else self.leaves
        if any(type(leaf) is jax.Ref for leaf in leaves):
            raise CannotReplay(saved.OVERWRITTEN)
        if any(map(is_deleted, leaves)) or (self.lag and self.entry is None):
            raise CannotReplay(saved.GONE)
        pairs = zip(self.leaves, leaves, strict=True)
        before = self.tree.unflatten(
            jax.new_ref(x) if type(old) is jax.Ref else x for old, x in pairs
        )
        replay = replay_of(self.fn, before, self.entry is None or self.entry.is_exact)
        if not self.runner.can_rerun:
            return replay
        devices = (device for x in leaves if is_on_device(x) for device in x.sharding.device_set)
        names = ", ".join(sorted(set(map(statistics.device_name, devices))))
        rerun = functools.partial(self._screen_with, before)
        return dataclasses.replace(replay, rerun=rerun, devices=names)

    def _screen_with(self, arguments: Inputs, replacements: Mapping[str, Any]) -> np.ndarray:
        named = naming.argument_leaves(self.fn, *arguments)
        leaves = [copy_of(replacements.get(path, leaf)) for path, leaf in named]  # to be donated
        return screening.joined(
            _rerun(self.runner, self.options, self.limits, self.tree, leaves)[1]
        )
