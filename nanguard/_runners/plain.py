"""Runs any callable as it is, and screens what it returns or changes afterwards."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from nanguard._arrays import naming, screening, sizes
from nanguard._arrays.predicates import as_array, hides_arrays, is_deleted, read_refs
from nanguard._compat import jits
from nanguard._errors import CannotReplay, Inputs
from nanguard._failure import Failure, Replay
from nanguard._inline import pending
from nanguard._inline.check import Received
from nanguard._inline.enclosure import Enclosure
from nanguard._options import Options
from nanguard._program import capture, leaks, probes
from nanguard._program.trace import Trace
from nanguard._runners import saved, staged
from nanguard._runners.call import Call, Settle, refuse_misfits
from nanguard._runners.tape import Entry, Tape
from nanguard._trouble import Contained

# Until so many calls have shown which leaves are donated, all are kept. One call is not enough: a
# first state that has to move to other devices is copied, not donated.
_CALLS_TO_LEARN = 2

WATCH_OUTSIDE = "Put watch outside the outermost jit"


class PlainRunner:
    """A `Runner` that knows nothing of the function. It learns by watching what gets donated."""

    inputs_outlive_call = False

    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        self.fn, self.options = fn, options
        self.tape = Tape(on_device=options.keep_inputs is True)
        self._calls: collections.Counter[int] = collections.Counter()  # both by number of leaves
        self._donated: dict[int, list[bool]] = {}

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], settle: Settle) -> Any:
        leaves, tree = naming.flatten((args, kwargs))
        calls, entry = self._calls[len(leaves)], None
        with Contained("could not keep a step's inputs"):
            entry = self._keep(
                leaves, self._donated[len(leaves)] if calls >= _CALLS_TO_LEARN else None
            )
        call = PlainCall(self, (args, kwargs), leaves, tree, entry, *self._enclosed((args, kwargs)))
        if not (self._calls or (call.failed_check and self.options.stops)):
            refuse_misfits(self.options, call.given(), call.outputs())
            self._say_what_is_hidden(call.outputs())
        if calls < _CALLS_TO_LEARN:
            self._learn_donation(leaves)
        if entry is not None and jits.is_pmapped(self.fn):
            rerun = functools.partial(_rerun, self.fn, self.options, tree)
            self.tape.link(entry, jax.tree.leaves(call.result), call.screens, rerun)
        return settle(call)

    def _enclosed(self, arguments: Inputs) -> tuple[Any, Received | None]:
        """Call the function. Gives its result, and its first check or boundary that failed."""
        _wait_for_callbacks()  # those of earlier programs are not this call's
        with Enclosure(stops=self.options.stops) as inside:
            try:
                result, first, names = staged.run(self.fn, arguments, self.options, False)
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

    def _say_what_is_hidden(self, outputs: naming.NamedLeaves) -> None:
        hidden = [path for path, leaf in outputs if hides_arrays(leaf)]
        if hidden := [path for path in hidden if not naming.matches(path, self.options.ignore)]:
            message = f"{hidden[0]} of {self.options.name} is not a pytree, so the arrays in it "
            message += "are not checked. Return a pytree, or register its class with JAX."
            self.options.emit("nanguard.warning", message, kind="unchecked", leaves=hidden)

    def _keep(self, leaves: list[Any], donated: list[bool] | None) -> Entry | None:
        changes = donated is None or any(donated) or any(type(x) is jax.Ref for x in leaves)
        if self.options.keep_inputs is False or not (changes or self.options.lag):
            return None
        if donated is None:
            self.tape.cut()
        return self.tape.record(leaves, donated or [True] * len(leaves))

    def _learn_donation(self, leaves: list[Any]) -> None:
        donated = self._donated[len(leaves)] = list(map(is_deleted, leaves))
        self._calls[len(leaves)] += 1
        is_news = self.options.keep_inputs == "auto" and not capture.is_compiled(self.fn)
        if any(donated) and is_news and self._calls[len(leaves)] == _CALLS_TO_LEARN:
            self.options.emit(
                "nanguard.warning",
                f"{self.options.name} is not jitted but donates its arguments, so they are copied "
                "to the host before every call. Watch the jitted function to avoid that cost.",
                kind="copying",
            )


def _wait_for_callbacks() -> None:
    if pending.callbacks_exist:
        pending.wait_for_programs()


def _rerun(
    fn: Callable[..., Any], options: Options, tree: PyTreeDef, leaves: list[Any]
) -> tuple[list[Any], Sequence[Any]]:
    args, kwargs = tree.unflatten(leaves)
    result = fn(*args, **kwargs)
    screens = options.selection.screen_in_place(naming.named_leaves("return", result))
    return jax.tree.leaves(result), screens


class PlainCall(Call):
    """A call that has returned.

    Attributes:
        arguments: The caller's own objects, which the call may have changed.
        leaves: Their leaves before the call; `tree` is their structure then.
        entry: The tape's record of those, if the call may have donated or written them.
        failed_check: The first check or boundary inside the call that failed.
    """

    def __init__(
        self,
        runner: PlainRunner,
        arguments: Inputs,
        leaves: list[Any],
        tree: PyTreeDef,
        entry: Entry | None,
        result: Any,
        failed_check: Received | None,
    ) -> None:
        self.fn, self.options, self.arguments = runner.fn, runner.options, arguments
        self.leaves, self.tree, self.entry = leaves, tree, entry
        self.result, self.failed_check = result, failed_check
        self._outputs = capture.outputs_of(self.fn, result, leaves, arguments)
        checked = self.options.selection.select(self._outputs)
        self.checked = [(path, as_array(leaf).dtype) for path, leaf in checked]
        screened = self._outputs if jits.is_pmapped(self.fn) else checked  # for the checksum
        self.screens = [screening.TRIPPED]
        if not failed_check:
            self.screens = self.options.selection.screen_in_place(screened)
        if self.options.history:
            self.sizes = sizes.measure_in_place([leaf for _, leaf in checked])

    def failure(self) -> Failure | None:
        if check := self.failed_check:
            facts = {"boundary": check.context, "lane": check.lane, "assertion": check.assertion}
            return self._failure(self._replay, arrays=check.arrays, **facts)
        arrays = self.options.selection.confirm(self._outputs)
        is_gone = any(is_deleted(leaf) for _, leaf in self._outputs)
        return self._failure(self._replay, arrays=arrays) if arrays or is_gone else None

    def outputs(self) -> naming.NamedLeaves:
        return self._outputs

    def given(self) -> naming.NamedLeaves:
        return naming.argument_leaves(self.fn, *self.tree.unflatten(self.leaves))

    def result_with(self, replacements: Mapping[str, Any]) -> Any:
        return naming.with_outputs(self.fn, self.result, *self.arguments, replacements)

    def release_result(self) -> None:
        self.result, self._outputs = None, []

    def _replay(self) -> Replay:
        leaves = self.entry.leaves() if self.entry else self.leaves
        if any(type(leaf) is jax.Ref or is_deleted(leaf) for leaf in leaves):
            raise CannotReplay(saved.GONE)
        pairs = zip(self.leaves, leaves, strict=True)
        before = self.tree.unflatten(
            jax.new_ref(x) if type(old) is jax.Ref else x for old, x in pairs
        )
        return replay_of(self.fn, before, self.entry is None or self.entry.is_exact)


def replay_of(fn: Callable[..., Any], arguments: Inputs, inputs_are_exact: bool = True) -> Replay:
    """A plain function has no program until it is traced, which runs its Python once more."""

    @functools.cache
    def outcome() -> Trace | str:
        with Contained() as tracing:
            if not capture.is_compiled(fn) and leaks.reads_an_iterator([fn, arguments]):
                reason = "the function reads an iterator, so a replay would see the next item"
                return f"{reason}. Pass the batch as an argument"
            trace = capture.capture(fn, arguments)
            if trace.captured_refs:
                return "the function has changed a Ref that is not one of its arguments"
            if any(isinstance(const, jax.core.Tracer) for const in trace.jaxpr.consts):
                return (
                    "the function reads traced values that are not its arguments. " + WATCH_OUTSIDE
                )
            return trace
        return str(tracing.reason)

    def trace() -> Trace:
        if isinstance(found := outcome(), str):
            raise CannotReplay(found)
        return found

    inputs = read_refs(capture.traced_inputs(fn, arguments))
    return Replay(
        fn=fn, inputs=inputs, arguments=arguments, trace=trace, inputs_are_exact=inputs_are_exact
    )
