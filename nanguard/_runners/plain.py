"""Runs any callable as it is, and screens what it returns or changes afterwards."""

import collections
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from nanguard import _compat
from nanguard._arrays import naming, screening, statistics
from nanguard._diagnosis.blame import brief
from nanguard._errors import CannotReplay, Inputs, UsageError
from nanguard._events import emitting
from nanguard._frameworks import adapters
from nanguard._options import Options
from nanguard._program import boundaries, leaks, probes
from nanguard._program.trace import Trace
from nanguard._runners import saved
from nanguard._runners.call import Call
from nanguard._runners.tape import Entry, Tape
from nanguard._watch import history

# Until so many calls have shown which leaves are donated, all are kept. One call is not enough: a
# first state that has to move to other devices is copied, not donated.
_CALLS_TO_LEARN = 2


class PlainRunner:
    inputs_outlive_call = False

    def __init__(
        self,
        fn: Callable[..., Any],
        options: Options,
        on_trace: Callable[[naming.NamedLeaves, naming.NamedLeaves], None],
    ) -> None:
        self.fn = fn
        self.options = options
        self.on_trace = on_trace
        self.tape: Tape | None = None
        self.calls: collections.Counter[int] = collections.Counter()  # both by number of leaves
        self.donated: dict[int, list[bool]] = {}

    def configure(self, options: Options) -> None:
        self.options = options

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "PlainCall":
        leaves, tree = _flatten_arguments(args, kwargs)
        calls = self.calls[len(leaves)]
        entry = self._keep(leaves, None if calls < _CALLS_TO_LEARN else self.donated[len(leaves)])
        call = PlainCall(self.fn, self.options, leaves, tree, entry)
        call.finish(self.fn(*args, **kwargs), args, kwargs)
        if not calls:
            self.on_trace(call.surviving_inputs(), call.outputs())
        if calls < _CALLS_TO_LEARN:
            self._learn_donation(leaves)
        if entry is not None and self.tape is not None and _compat.is_pmapped(self.fn):
            rerun = functools.partial(self._rerun, tree)
            self.tape.link(entry, jax.tree.leaves(call.result), call.screens, rerun)
        if self.options.at:
            call.probe()
        return call

    def _keep(self, leaves: list[Any], donated: list[bool] | None) -> Entry | None:
        changes = donated is None or any(donated) or any(type(x) is jax.Ref for x in leaves)
        if self.options.keep_inputs is False or not (changes or self.options.lag):
            return None
        if self.tape is None:
            self.tape = Tape(on_device=self.options.keep_inputs is True)
        if donated is None:
            self.tape.cut()
        return self.tape.record(leaves, donated or [True] * len(leaves))

    def _learn_donation(self, leaves: list[Any]) -> None:
        donated = self.donated[len(leaves)] = list(map(statistics.is_deleted, leaves))
        self.calls[len(leaves)] += 1
        is_slow = self.options.keep_inputs == "auto" and not _compat.is_pmapped(self.fn)
        if any(donated) and is_slow and self.calls[len(leaves)] == _CALLS_TO_LEARN:
            emitting.emit(
                "nanguard.warning",
                f"{self.options.name} is not jitted but donates its arguments, so they are copied "
                "to the host before every call. Watch the jitted function to avoid that cost.",
                function=str(self.options.name),
                step=None,
                logger=self.options.logger,
                kind="copying",
            )

    def _rerun(self, tree: Any, leaves: list[Any]) -> tuple[list[Any], Sequence[Any]]:
        args, kwargs = tree.unflatten(leaves)
        result = self.fn(*args, **kwargs)
        screens = self.options.selection.screen_in_place(naming.named_leaves("return", result))
        return jax.tree.leaves(result), screens


def _flatten_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
    try:
        return jax.tree.flatten((args, kwargs))
    except (TypeError, ValueError):  # say, a dict whose keys cannot be sorted: keep each whole
        given = {id(arg) for arg in (*args, *kwargs.values())}
        return jax.tree.flatten((args, kwargs), is_leaf=lambda node: id(node) in given)


def outputs_of(
    fn: Any, result: Any, before: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> naming.NamedLeaves:
    """The result's leaves, then those of the arguments that are new or may have been written."""
    old = {id(leaf) for leaf in before if not isinstance(leaf, jax.Ref)}
    outputs = naming.named_leaves("return", result)
    if any(id(leaf) not in old for leaf in _flatten_arguments(tuple(args), dict(kwargs))[0]):
        outputs += [
            leaf for leaf in naming.argument_leaves(fn, args, kwargs) if id(leaf[1]) not in old
        ]
    return statistics.read_refs(outputs)


def replace_outputs(
    fn: Any,
    result: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    replacements: Mapping[str, Any],
) -> Any:
    for name, argument in naming.named_arguments(fn, args, kwargs):
        naming.assign_in_place(name, argument, replacements)
    return naming.with_leaves("return", result, replacements)


def is_traced_argument(leaf: Any) -> bool:
    """Python numbers stay as they are, since the function may branch on them; unless bad."""
    if isinstance(leaf, float):
        return not math.isfinite(leaf)
    is_numpy = isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUMm"
    return is_numpy or isinstance(leaf, jax.Array | jax.Ref)


def trace_plain(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Trace, list[Any]]:
    """Trace any callable. Returns the trace, and the argument leaves that are its inputs."""
    inputs = dict(
        leaf for leaf in naming.argument_leaves(fn, args, kwargs) if is_traced_argument(leaf[1])
    )
    paths: list[str] = []

    def flat(*values: Any) -> list[Any]:
        traced = naming.with_argument_leaves(
            fn, args, kwargs, dict(zip(inputs, values, strict=True))
        )
        before = jax.tree.leaves(traced)
        outputs = outputs_of(fn, fn(*traced[0], **traced[1]), before, *traced)
        written = {path for path, leaf in inputs.items() if isinstance(leaf, jax.Ref)}
        arrays = {p: x for p, x in outputs if is_traced_argument(x) and p not in written}
        paths[:] = arrays
        return list(arrays.values())

    with leaks.undone(fn, jax.tree.leaves((args, kwargs))), jax.disable_jit(False):
        try:
            traced = _compat.plain_jit(flat).trace(*inputs.values())
        except Exception as error:
            raise CannotReplay(f"JAX cannot trace the function ({brief(error)})") from error
    compiled = _compat.is_jitted(fn) or _compat.is_pmapped(fn) or bool(adapters.inner_jit(fn))
    return Trace(_compat.traced_jaxpr(traced), list(inputs), paths, compiled), list(inputs.values())


class PlainCall(Call):
    failed_boundary: str | None = None
    _sizes: Any = None

    def __init__(
        self, fn: Any, options: Options, leaves: list[Any], tree: Any, entry: Entry | None
    ) -> None:
        self.fn, self.options, self.leaves, self.tree, self.entry = fn, options, leaves, tree, entry
        self.given: Inputs = (), {}
        self._outputs: naming.NamedLeaves = []

    def finish(self, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.result, self.given = result, (args, kwargs)
        self._outputs = outputs_of(self.fn, result, self.leaves, args, kwargs)
        self.screens = self.selection.screen_in_place(self._outputs)
        if self.options.history:
            checked = self.selection.select(self._outputs)
            types = [(path, statistics.as_array(leaf).dtype) for path, leaf in checked]
            self._sizes = types, history.measure_in_place([leaf for _, leaf in checked])

    def probe(self) -> None:
        """Check the boundaries on a second run, op by op."""
        try:
            trace, inputs = self.trace(), [leaf for _, leaf in self.inputs()]
        except CannotReplay as error:
            raise UsageError(f"at= needs to trace {self.options.name}, but {error}.") from error
        found = boundaries.find(
            trace.for_replay, self.options.at, trace.input_paths, self.selection
        )
        _, first, _ = probes.run(trace.for_replay, found, inputs, trace.input_paths, self.selection)
        if first != probes.NONE_FAILED:
            self.failed_boundary, self.screens = found[int(first)].name, [math.nan]

    @property
    def selection(self) -> screening.Selection:
        return self.options.selection

    def sizes(self) -> tuple[Sequence[tuple[str, Any]], Any]:
        return self._sizes

    def outputs(self) -> naming.NamedLeaves:
        return self._outputs

    def boundary_failure(self) -> str | None:
        return self.failed_boundary

    @functools.cached_property
    def _before(self) -> Inputs:
        leaves = self.entry.leaves() if self.entry else self.leaves
        if any(type(leaf) is jax.Ref or statistics.is_deleted(leaf) for leaf in leaves):
            raise CannotReplay(saved.GONE)
        self.inputs_are_exact = self.entry is None or self.entry.exact
        pairs = zip(self.leaves, leaves, strict=True)
        return self.tree.unflatten(
            jax.new_ref(x) if type(old) is jax.Ref else x for old, x in pairs
        )

    @functools.cached_property
    def _trace(self) -> Trace:
        trace = trace_plain(self.fn, *self._before)[0]
        if trace.captured_refs:
            raise CannotReplay("the function has changed a Ref that is not one of its arguments")
        return trace

    def trace(self) -> Trace:
        return self._trace

    def inputs(self) -> naming.NamedLeaves:
        leaves = naming.argument_leaves(self.fn, *self._before)
        return statistics.read_refs(leaf for leaf in leaves if is_traced_argument(leaf[1]))

    def surviving_inputs(self) -> naming.NamedLeaves:
        try:
            return naming.argument_leaves(self.fn, *self.tree.unflatten(self.leaves))
        except (TypeError, ValueError):
            return []

    def arguments(self) -> Inputs | None:
        return self._before

    def result_with(self, replacements: Mapping[str, Any]) -> Any:
        return replace_outputs(self.fn, self.result, *self.given, replacements)

    def release_result(self) -> None:
        self.result, self._outputs = None, []
