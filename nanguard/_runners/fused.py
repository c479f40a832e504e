"""Runs a jitted function, or a framework's wrapper of one, with the screen compiled into it."""

import contextvars
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from nanguard import _frameworks
from nanguard._arrays import naming, screening, statistics
from nanguard._arrays.predicates import is_deleted
from nanguard._compat import jits
from nanguard._errors import CannotReplay, Inputs, UsageError
from nanguard._failure import Failure, Replay
from nanguard._options import Options
from nanguard._program import probes
from nanguard._runners import dump, fusing, saved
from nanguard._runners.call import Call, Settle
from nanguard._runners.signature import Signature, Statics
from nanguard._runners.tape import Entry, Tape
from nanguard._trouble import Contained, brief
from nanguard.report import ArraySummary

# While a framework's wrapper runs: the arguments that the user gave it, and who gets the call.
_outer: contextvars.ContextVar[tuple[Inputs, Settle]] = contextvars.ContextVar("outer")


class CannotFuse(Exception):
    """The guarded program could not be built, which may be nanguard's fault. Nothing has run."""


class FusedRunner:
    """A `Runner` that calls the guarded program in place of the user's jit."""

    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        self.fn, self.options, self._wrapper = fn, options, None
        jitted, adapter = fn, None if jits.is_jitted(fn) else _frameworks.adapter_for(fn)
        if adapter is not None:
            jitted = getattr(fn, adapter.jit_attribute)
            jitted = getattr(jitted, "__nanguard_bare__", jitted)
        self.function = jits.function_of(jitted)
        if adapter is not None:
            self._wrapper = copy.copy(fn)
            self.function = adapter.function_for(self._wrapper, self.function)
            object.__setattr__(self._wrapper, adapter.jit_attribute, self._in_place_of_jit())
        self.signature = Signature(jits.settings_of(jitted))
        self.fusion = fusing.fusion_of(self.function, self.signature, options)
        self.compiled = jits.with_extra_result(jitted, self.fusion.guarded)
        loses_inputs = self.signature.donates or options.lag > 0
        self.keeps = loses_inputs and options.keep_inputs is not False
        self.inputs_outlive_call = self.keeps or not loses_inputs
        self.tape = Tape(on_device=options.keep_inputs is True)
        self.reader = screening.Reader()
        self._dumps = dump.is_wanted(options)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], settle: Settle) -> Any:
        if self._wrapper is None:
            return settle(self._call(args, kwargs, None))
        token = _outer.set(((args, kwargs), settle))
        try:
            return self._wrapper(*args, **kwargs)
        finally:
            _outer.reset(token)

    def _in_place_of_jit(self) -> Callable[..., Any]:
        return lambda *args, **kwargs: _outer.get()[1](self._call(args, kwargs, _outer.get()[0]))

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], outer: Inputs | None) -> Call:
        entry, tree = self._record(args, kwargs) if self.keeps else (None, None)
        try:
            if self._dumps:
                dump.if_new(self.compiled, self.fusion, self.signature, (args, kwargs))
            call = FusedCall(self, (args, kwargs), outer, entry, *self.compiled(*args, **kwargs))
        except BaseException as error:
            self.tape.cut()
            suspect, self.fusion.may_be_at_fault = self.fusion.may_be_at_fault, False
            is_users = isinstance(
                error, UsageError | FloatingPointError | jax.errors.JaxRuntimeError
            )
            if suspect and isinstance(error, Exception) and not is_users:
                raise CannotFuse(brief(error)) from error
            raise
        self.fusion.may_be_at_fault = False
        if entry and tree and self.signature.donates and call.plan.can_rerun:
            statics = self.signature.statics(args, kwargs)
            rerun = functools.partial(_rerun, self.compiled, call.plan, tree, statics)
            self.tape.link(entry, jax.tree.leaves(call.result), call.screens, rerun)
        elif self.keeps:
            self.tape.cut()
        return call

    def _record(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Entry | None, PyTreeDef | None]:
        with Contained("could not keep a step's inputs"):
            leaves, tree = jax.tree.flatten(self.signature.traced(args, kwargs))
            donated = self.signature.donated(tree, args, kwargs)
            if self.options.lag or any(donated):  # `filter_jit` always donates an empty argument
                return self.tape.record(leaves, donated), tree
        return None, None


def _rerun(
    compiled: jits.Jitted, plan: fusing.Plan, tree: PyTreeDef, statics: Statics, leaves: list[Any]
) -> tuple[list[Any], Sequence[Any]]:
    if plan.acts_outside:
        results, screen = plan.silently(leaves)
        return results[: plan.result_tree.num_leaves], [screen]
    args, kwargs = Signature.join(tree.unflatten(leaves), statics)
    result, (_, screen, _) = compiled(*args, **kwargs)
    return jax.tree.leaves(result), [screen]


class FusedCall(Call):
    """A call of the guarded program.

    Attributes:
        arguments: What the jit was given.
        outer: What the user passed, if a framework stands in between.
        entry: The tape's record of the arguments, if they may be gone when they are needed.
    """

    def __init__(
        self,
        runner: FusedRunner,
        arguments: Inputs,
        outer: Inputs | None,
        entry: Entry | None,
        result: Any,
        extra: tuple[fusing.PlanNumber, jax.Array, dict[str, Any]],
    ) -> None:
        self.runner, self.arguments, self.outer, self.entry = runner, arguments, outer, entry
        number, screen, self.extras = extra
        self.plan = runner.fusion.plans[number.index]
        self.options, self.result, self.screens = runner.options, result, (screen,)
        self.checked, self.sizes = self.plan.checked, self.extras.get("sizes")

    def passes_screen(self) -> bool:
        return self.runner.reader.passes(self.screens[0])

    def failure(self) -> Failure | None:
        selection, boundary = self.options.selection, self._failed_boundary()
        is_gone = any(map(is_deleted, jax.tree.leaves(self.result)))
        arrays: tuple[ArraySummary, ...] = ()
        with Contained() as looking:  # diagnosis meets the same obstacle, and reports it
            outputs = sorted(selection.select(self.outputs()), key=lambda leaf: leaf[1].size)
            is_gone = is_gone or any(is_deleted(leaf) for _, leaf in outputs)
            if selection.confirm(outputs[:1]) or not selection.passes(outputs):  # the loss first
                arrays = selection.confirm(self.outputs())
        if arrays or is_gone or looking.reason or boundary is not None:
            return self._failure(self._replay, arrays=arrays, boundary=boundary)
        return None

    def outputs(self) -> naming.NamedLeaves:
        results = jax.tree.leaves(self.result)
        if any(map(is_deleted, results)) and self.entry and self.plan.can_rerun:
            results = self._rerun({})[0]  # read late, they have been donated in their turn
            self.result = self.plan.result_tree.unflatten(results)
        return fusing.visible(self.plan.trace, results + self.plan.trace.refs(self._leaves()))

    def given(self) -> naming.NamedLeaves:
        leaves = zip(self.plan.trace.input_paths, self._leaves(), strict=False)
        return [(path, leaf) for path, leaf in leaves if not isinstance(leaf, jax.Ref)]

    def result_with(self, replacements: Mapping[str, Any]) -> Any:
        trace = self.plan.trace
        for position, ref in zip(trace.ref_positions, trace.refs(self._leaves()), strict=True):
            if trace.input_paths[position] in replacements:
                ref[...] = replacements[trace.input_paths[position]]
        leaves = zip(trace.result_paths, jax.tree.leaves(self.result), strict=True)
        return self.plan.result_tree.unflatten([replacements.get(p or "", x) for p, x in leaves])

    def _failed_boundary(self) -> str | None:
        position = screening.read(self.extras.get("boundary", probes.NONE_FAILED)).item()
        return None if position == probes.NONE_FAILED else self.plan.boundaries[position]

    def _replay(self) -> Replay:
        trace, before = self.plan.trace, self.extras.get("refs_before", ())
        leaves = (self.entry.leaves() if self.entry else self._leaves()) + trace.captured_refs
        if any(map(is_deleted, leaves)) or len(before) < len(trace.ref_positions):
            raise CannotReplay(saved.GONE)
        for position, contents in zip(trace.ref_positions, before, strict=True):
            leaves[position] = contents
        inputs = list(zip(trace.input_paths, leaves, strict=True))
        return Replay(
            fn=self.runner.fn,
            inputs=inputs,
            arguments=self._as_arguments(inputs),
            trace=lambda: trace,
            inputs_are_exact=self.entry is None or self.entry.is_exact,
            rerun=self._is_finite if self.plan.can_rerun and not self.plan.acts_outside else None,
            devices=", ".join(sorted(map(statistics.device_name, self.screens[0].devices()))),
        )

    def _as_arguments(self, inputs: naming.NamedLeaves) -> Inputs | None:
        refs = {inputs[i][0]: jax.new_ref(inputs[i][1]) for i in self.plan.trace.ref_positions}
        if self.outer is not None:
            return naming.with_argument_leaves(self.runner.fn, *self.outer, dict(inputs) | refs)
        if _frameworks.adapter_for(self.runner.function):
            return None
        if self.entry is None and not refs:
            return self.arguments
        tree: Any = jax.tree.structure(self.runner.signature.traced(*self.arguments))
        traced = tree.unflatten([refs.get(path, x) for path, x in inputs[: tree.num_leaves]])
        return Signature.join(traced, self.runner.signature.statics(*self.arguments))

    def _is_finite(self, replacements: Mapping[str, Any]) -> bool:
        return screening.passes(self._rerun(replacements)[1])

    def _leaves(self) -> list[Any]:
        return jax.tree.leaves(self.runner.signature.traced(*self.arguments))

    def _rerun(self, replacements: Mapping[str, Any]) -> tuple[list[Any], Sequence[Any]]:
        signature = self.runner.signature
        leaves = self.entry.leaves() if self.entry else self._leaves()  # a copy, to donate
        named = zip(self.plan.trace.argument_paths, leaves, strict=True)
        leaves = [replacements.get(path, leaf) for path, leaf in named]
        tree = jax.tree.structure(signature.traced(*self.arguments))
        statics = signature.statics(*self.arguments)
        return _rerun(self.runner.compiled, self.plan, tree, statics, leaves)
