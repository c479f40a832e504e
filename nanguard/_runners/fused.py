"""Runs a jitted function with the screen compiled into it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nanguard import _compat
from nanguard._arrays import naming, screening, statistics
from nanguard._diagnosis.blame import NotReproducible
from nanguard._errors import CannotReplay, Inputs
from nanguard._frameworks import adapters
from nanguard._options import Options
from nanguard._program import boundaries, build, ir, probes
from nanguard._program.interpreter import evaluate
from nanguard._program.trace import Trace
from nanguard._runners import dump, saved
from nanguard._runners.call import Call
from nanguard._runners.signature import Signature
from nanguard._runners.tape import Entry, Tape
from nanguard._watch import history


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class Plan:
    """What the guard knows of one signature.

    It leaves the compiled step as part of the result's structure, so `jax.jit` does the look-up.
    """

    trace: Trace
    result_tree: Any
    boundaries: list[str]
    screened: list[tuple[str, Any]]  # paths and dtypes
    exact: bool  # whether the screen is
    has_effects: bool
    can_rerun: bool


class FusedRunner:
    def __init__(
        self,
        jitted: Any,
        function: Callable[..., Any],
        options: Options,
        on_trace: Callable[[naming.NamedLeaves, naming.NamedLeaves], None],
    ) -> None:
        self.jitted = jitted
        self.function = function
        self.on_trace = on_trace
        self.signature = Signature(_compat.jit_settings(jitted))
        loses_inputs = self.signature.donates or options.lag > 0
        self.keeps = loses_inputs and options.keep_inputs is not False
        self.inputs_outlive_call = self.keeps or not loses_inputs
        self.tape: Tape | None = None
        self.read = screening.Reader()
        self.unproven = False  # the user's function has traced, and the guarded one has not yet run
        self.dumper = dump.dumper(options)
        self.configure(options)

    def configure(self, options: Options) -> None:
        """Compile with these options from now on."""
        self.options = options

        @functools.wraps(self.function, updated=())
        def guarded(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
            return self._stage(options, args, kwargs)

        self.compiled = _compat.jit_with_extra_result(self.jitted, guarded)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "FusedCall":
        if self.dumper is not None:
            self.dumper(self, args, kwargs)
        if not self.keeps:
            return FusedCall(self, args, kwargs, None, *self.compiled(*args, **kwargs))
        if self.tape is None:
            self.tape = Tape(on_device=self.options.keep_inputs is True)
        leaves, tree = jax.tree.flatten(self.signature.traced(args, kwargs))
        donated = self.signature.donated(tree, args, kwargs)
        if not (self.options.lag or any(donated)):  # `filter_jit` always donates an empty argument
            return FusedCall(self, args, kwargs, None, *self.compiled(*args, **kwargs))
        entry = self.tape.record(leaves, donated)
        try:
            call = FusedCall(self, args, kwargs, entry, *self.compiled(*args, **kwargs))
        except BaseException:
            self.tape.cut()
            raise
        if self.signature.donates and call.plan.can_rerun:
            statics = self.signature.statics(args, kwargs)
            rerun = functools.partial(self.rerun, self.compiled, call.plan, tree, statics)
            self.tape.link(entry, jax.tree.leaves(call.result), call.screens, rerun)
        else:
            self.tape.cut()
        return call

    def rerun(
        self, compiled: Any, plan: Plan, tree: Any, statics: Any, leaves: list[Any]
    ) -> tuple[list[Any], Sequence[Any]]:
        if plan.has_effects:  # the user's prints must not fire again
            results, screen = _without_effects(plan, self.options.selection, leaves)
            return results[: plan.result_tree.num_leaves], [screen]
        args, kwargs = Signature.join(tree.unflatten(leaves), statics)
        result, (_, screen, _) = compiled(*args, **kwargs)
        return jax.tree.leaves(result), [screen]

    def _stage(self, options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        trace, result_tree, run = self._trace(args, kwargs)
        self.unproven = True
        leaves = jax.tree.leaves(self.signature.traced(args, kwargs))
        refs = trace.refs(leaves)
        extras: dict[str, Any] = {}
        if refs and options.keep_inputs is not False:
            extras["refs_before"] = [ref[...] for ref in refs]
        found: list[boundaries.Boundary] = []
        if options.at or (trace.jaxpr.effects and trace.holds(ir.is_fatal_check)):
            program = build.for_execution(trace.jaxpr)
            found = boundaries.find(program, options.at, trace.input_paths, options.selection)
            results, extras["boundary"], _ = probes.run(
                program, found, leaves, trace.input_paths, options.selection
            )
            result = result_tree.unflatten(results)
        else:
            result = run(*args, **kwargs)
        outputs = _visible(trace, jax.tree.leaves(result) + refs)
        self.on_trace(
            list(zip(trace.input_paths, leaves + trace.captured_refs, strict=True)), outputs
        )
        # By the time it is read, there may be nothing left to confirm a trip on.
        exact = options.lag > 0 and bool(self.signature.donates or refs)
        screen = options.selection.screen(outputs, exact=exact)
        if found:
            screen = jnp.where(extras["boundary"] == probes.NONE_FAILED, screen, math.nan)
        screened = options.selection.select(outputs)
        if options.history:
            extras["sizes"] = history.measure([leaf for _, leaf in screened])
        plan = Plan(
            trace,
            result_tree,
            boundaries=[boundary.name for boundary in found],
            screened=[(path, jnp.result_type(leaf)) for path, leaf in screened],
            exact=exact,
            has_effects=bool(trace.jaxpr.effects) and trace.holds(build.acts_outside),
            can_rerun=_compat.has_only_debug_effects(trace.jaxpr.effects),
        )
        return result, (plan, screen, extras)

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Trace, Any, Any]:
        """Run the user's Python once: gives its trace, its result's structure, and a jit of it."""
        paths: list[Any] = []
        name = adapters.namer(self.function)

        @functools.wraps(self.function, updated=())
        def named(*args: Any, **kwargs: Any) -> Any:
            result, *paths[:] = name(
                self.function, (args, kwargs), self.signature.traced(args, kwargs)
            )
            return result

        run = _compat.jit_with_same_statics(self.jitted, named)
        traced = run.trace(*args, **kwargs)
        trace = Trace(_compat.traced_jaxpr(traced), paths[0], paths[1], compiled=True)
        return trace, traced.out_tree, run


def _visible(trace: Trace, outputs: list[Any]) -> naming.NamedLeaves:
    named = zip(trace.output_paths, outputs, strict=True)
    return statistics.read_refs(leaf for leaf in named if leaf[0] is not None)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _without_effects(
    plan: Plan, selection: screening.Selection, leaves: list[Any]
) -> tuple[list[Any], Any]:
    results = evaluate(plan.trace.for_replay, leaves)
    outputs = zip(plan.trace.output_paths, results, strict=True)
    return results, selection.screen(outputs, exact=plan.exact)


class FusedCall(Call):
    _inputs: list[Any] | None = None

    def __init__(
        self,
        runner: FusedRunner,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        entry: Entry | None,
        result: Any,
        extra: tuple[Plan, Any, dict[str, Any]],
    ) -> None:
        self.runner, self.args, self.kwargs, self.entry = runner, args, kwargs, entry
        self.result = result
        self.plan, screen, self.extras = extra
        runner.unproven = False
        self.screens = (screen,)

    @property
    def selection(self) -> screening.Selection:
        return self.runner.options.selection

    def is_healthy(self) -> bool:
        if math.isfinite(self.runner.read(self.screens[0])):
            return True
        is_gone = any(map(statistics.is_deleted, jax.tree.leaves(self.result)))
        if self.plan.exact or is_gone or self.boundary_failure():
            return False
        checked = sorted(self.selection.select(self.outputs()), key=lambda leaf: leaf[1].size)
        return not self.selection.confirm(checked[:1]) and self.selection.passes(
            checked
        )  # the loss first

    def sizes(self) -> tuple[Sequence[tuple[str, Any]], Any]:
        return self.plan.screened, self.extras["sizes"]

    def trace(self) -> Trace:
        return self.plan.trace

    def boundary_failure(self) -> str | None:
        if not self.plan.boundaries:
            return None
        position = screening.read(self.extras["boundary"])
        return None if position == probes.NONE_FAILED else self.plan.boundaries[position]

    def outputs(self) -> naming.NamedLeaves:
        results = jax.tree.leaves(self.result)
        if any(map(statistics.is_deleted, results)) and self.entry and self.plan.can_rerun:
            results = self._rerun({})[0]  # read late, they have been donated in their turn
            self.was_rerun = True
        return _visible(self.plan.trace, results + self.plan.trace.refs(self._given()))

    def inputs(self) -> naming.NamedLeaves:
        trace = self.plan.trace
        if self._inputs is None:
            leaves = (self.entry.leaves() if self.entry else self._given()) + trace.captured_refs
            before = self.extras.get("refs_before", ())
            if any(map(statistics.is_deleted, leaves)) or len(before) < len(trace.ref_positions):
                raise CannotReplay(saved.GONE)
            for position, contents in zip(trace.ref_positions, before, strict=True):
                leaves[position] = contents
            self._inputs = leaves
            self.inputs_are_exact = self.entry is None or self.entry.exact
        return list(zip(trace.input_paths, self._inputs, strict=True))

    def surviving_inputs(self) -> naming.NamedLeaves:
        leaves = zip(self.plan.trace.input_paths, self._given(), strict=False)
        return [(path, leaf) for path, leaf in leaves if not isinstance(leaf, jax.Ref)]

    def arguments(self) -> Inputs | None:
        inputs = self.inputs()
        refs = {inputs[i][0]: jax.new_ref(inputs[i][1]) for i in self.plan.trace.ref_positions}
        if self.outer is not None:
            fn, (args, kwargs) = self.outer
            return naming.with_argument_leaves(fn, args, kwargs, dict(inputs) | refs)
        if adapters.is_internal(self.runner.function):
            return None
        if self.entry is None and not refs:
            return self.args, self.kwargs
        tree: Any = jax.tree.structure(self.runner.signature.traced(self.args, self.kwargs))
        traced = tree.unflatten([refs.get(path, x) for path, x in inputs[: tree.num_leaves]])
        return Signature.join(traced, self.runner.signature.statics(self.args, self.kwargs))

    def result_with(self, replacements: Mapping[str, Any]) -> Any:
        trace = self.plan.trace
        for position, ref in zip(trace.ref_positions, trace.refs(self._given()), strict=True):
            if trace.input_paths[position] in replacements:
                ref[...] = replacements[trace.input_paths[position]]
        leaves = zip(trace.result_paths, jax.tree.leaves(self.result), strict=True)
        return self.plan.result_tree.unflatten([replacements.get(p or "", x) for p, x in leaves])

    def confirm_repeatable(self) -> None:
        if not (self.plan.can_rerun and self.is_finite_with({})):
            return
        if not self.inputs_are_exact:
            raise CannotReplay(
                "the donated inputs could not be rebuilt exactly, and the step is finite on the "
                "rebuilt ones. Pass keep_inputs=True"
            )
        if not self.plan.has_effects:  # otherwise it was another program that ran
            devices = ", ".join(sorted(map(statistics.device_name, self.screens[0].devices())))
            raise NotReproducible(
                f"the same step on the same inputs was finite when run again on {devices}"
            )

    def is_finite_with(self, replacements: Mapping[str, Any]) -> bool:
        if not self.plan.can_rerun:
            return super().is_finite_with(replacements)
        results, screens = self._rerun(replacements)
        if self.plan.exact or self.boundary_failure():
            return math.isfinite(screening.total(screens))
        return self.selection.passes(_visible(self.plan.trace, results))

    def _given(self) -> list[Any]:
        return jax.tree.leaves(self.runner.signature.traced(self.args, self.kwargs))

    def _rerun(self, replacements: Mapping[str, Any]) -> tuple[list[Any], Sequence[Any]]:
        runner = self.runner
        paths = [path for path, _ in self.inputs()]
        leaves = self.entry.leaves() if self.entry else self._given()  # a copy, to donate
        leaves = [replacements.get(path, leaf) for path, leaf in zip(paths, leaves, strict=True)]
        tree = jax.tree.structure(runner.signature.traced(self.args, self.kwargs))
        statics = runner.signature.statics(self.args, self.kwargs)
        return runner.rerun(runner.compiled, self.plan, tree, statics, leaves)
