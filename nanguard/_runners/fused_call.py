"""One call of the guarded program, and the way back to its inputs and outputs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from nanguard import _frameworks
from nanguard._arrays import in_place, naming, screening, statistics
from nanguard._arrays.picking import Leaves
from nanguard._arrays.predicates import is_deleted
from nanguard._arrays.scalars import Limits
from nanguard._compat import jits
from nanguard._errors import CannotReplay, Inputs
from nanguard._failure import Failure, Replay
from nanguard._program import probes
from nanguard._program.trace import Trace
from nanguard._runners import fusing, saved
from nanguard._runners.call import Call, Reading, Rerunnable
from nanguard._runners.signature import Flat
from nanguard._runners.tape import Entry, Rerun
from nanguard._trouble import Contained
from nanguard.report import ArraySummary

if TYPE_CHECKING:
    from nanguard._runners.fused import FusedRunner


_DEVICE = jax.memory.Space.Device


class FusedCall(Call):
    """A call of the guarded program. It flattens nothing until that is needed.

    Attributes:
        arguments: What the jit was given. None under `lag`, since the caller may edit them.
        outer: What the user passed, if a framework stands in between.
        entry: The tape's record of the arguments, if they may be gone when they are needed.
    """

    _results: list[Any] | None = None
    _screen_bytes = b""

    def __init__(
        self,
        runner: FusedRunner,
        arguments: Inputs,
        outer: Inputs | None,
        flat: Flat | None,
        entry: Entry | None,
        result: Any,
        extra: tuple[fusing.PlanNumber, jax.Array, dict[str, Any]],
    ) -> None:
        self.runner, self.outer, self._flat, self.entry = runner, outer, flat, entry
        self.arguments: Inputs | None = arguments
        (number,), self.screen, self.extras = extra
        self.plan = runner.fusion.plans[number]
        self.options = runner.options_for(self.plan.roles)
        self.result, self.screens = result, (self.screen,)
        self.checked, self.sizes = self.plan.checked, self.extras.get("sizes")
        self.scalars, self.roles = self.plan.scalars, self.plan.roles
        self.skips_itself, self.lag = self.plan.held_back is not None, runner.lag

    @property
    def is_first_of_its_signature(self) -> bool:
        """Holds until `prepare`."""
        return self.plan not in self.runner.reruns

    def prepare(self) -> None:
        runner, plan = self.runner, self.plan
        if plan not in runner.reruns and self.arguments:
            runner.learn_to_rerun(plan, self.arguments, self.limits)
        if self.entry is not None:
            runner.tape.link(self.entry, self.results(), self.screens, self._rerun())
        if self.lag:
            self._flat, self._results, self.arguments = self.flat(), self.results(), None
            self.outer = self.outer and _with_own_containers(self.outer)
            if plan.held_back is not None:
                self._let_go_of_state(plan.held_back)

    def _rerun(self) -> Rerun | None:
        rerun = self.runner.reruns[self.plan]
        return rerun and functools.partial(rerun, self.limits)

    def _let_go_of_state(self, held_back: Mapping[int, int]) -> None:
        """So that unread calls keep no more states on the device than the bare loop does."""
        self._results = results = self.results().copy()
        for i in held_back:
            if i < len(results):
                results[i] = None
        if self.entry is not None and self.entry.stands_alone:
            given, tree, statics, donated = self.flat()
            leaves: list[Any] = [None] * len(given)
            for i in self.plan.trace.ref_positions:
                leaves[i : i + 1] = given[i : i + 1]
            self._flat = Flat(leaves, tree, statics, donated)

    def passes_screen(self) -> bool:
        self._screen_bytes = self._screen_bytes or self.runner.poller.read(self.screen)
        return self._screen_bytes.startswith(screening.NO_FLAGS)

    def scalar_values(self) -> list[float]:
        return self.scalars.values(self._screen_bytes or self.runner.poller.read(self.screen))

    def has_donated(self) -> bool:
        return bool(self.plan.donated)

    def flat(self) -> Flat:
        if self._flat is None:
            assert self.arguments is not None
            self._flat = self.runner.signature.flatten(*self.arguments)
        return self._flat

    def results(self) -> list[Any]:
        if self._results is None:
            self._results = jax.tree_util.tree_leaves(self.result)
        return self._results

    def _not_finite(self) -> Failure | None:
        arrays: tuple[ArraySummary, ...] = ()
        is_partial = True
        with Contained():  # diagnosis meets the same obstacle, and reports it
            outputs = self.outputs()
            alive = [(path, x) for path, x in outputs if x is not None and not is_deleted(x)]
            arrays, is_partial = self.options.selection.confirm(alive), len(alive) < len(outputs)
        boundary = self._failed_boundary()
        return self._failure(self.replay, arrays=arrays, boundary=boundary, is_partial=is_partial)

    def outputs(self, *, of_refs: bool = False) -> naming.NamedLeaves:
        """None stands for what a skip has replaced, and for a Ref that later calls have written."""
        refs = [None if self.lag and not of_refs else ref[...] for ref in self._refs()]
        outputs, replaced = enumerate(self.results() + refs), self.plan.held_back or ()
        return self.plan.trace.visible([None if i in replaced else x for i, x in outputs])

    def trace(self, recover: Callable[[], Replay]) -> Trace:
        return self.plan.trace

    def outputs_again(self, recover: Callable[[], Replay]) -> naming.NamedLeaves:
        trace, rerun = self.plan.trace, self._rerun()
        if rerun is not None and self.plan.held_back is None:
            return trace.visible(rerun(self._inputs(to_donate=True))[0])
        inputs = dict(enumerate(self._with_refs(self._inputs(to_donate=True))))
        donated = {i for i, is_donated in enumerate(self.flat().donated) if is_donated}
        donated &= {*(self.plan.held_back or {}).values()}
        state = {i: inputs.pop(i) for i in donated if jax.typeof(inputs[i]).memory_space == _DEVICE}

        def run(state: dict[int, Any], rest: dict[int, Any]) -> list[Any]:
            return trace.run(jax.tree.leaves(state | rest))

        return trace.visible(jits.plain_jit(run, donate_argnums=0)(state, inputs))

    def skip(self, recover: Callable[[], Replay]) -> None:
        if self.plan.held_back is None:
            super().skip(recover)
        elif not self.lag:
            outputs = self.results() + [ref[...] for ref in self._refs()]
            paths = self.plan.trace.output_paths
            self._refuse_bad_state([(paths[i], outputs[i]) for i in self.plan.held_back])

    def output_leaves(self) -> Sequence[Any]:
        if self.entry is None and not self.lag:
            return Leaves(self.result, self.plan.routes[1])
        return self.results()

    def program(self) -> Rerunnable:
        plan, runner, selection = self.plan, self.runner, self.options.selection

        def run(values: Mapping[str, Any]) -> Reading:
            inputs = [values[path] for path in plan.trace.input_paths]
            if (rerun := runner.reruns[plan]) is None:
                return Reading.of_outputs(plan.trace.visible(plan.trace.run(inputs)), selection)
            return Reading.of_screen(plan.scalars, screening.read(rerun(Limits(), inputs)[1][0]))

        return Rerunnable(run, plan.donated)

    def rerunnable(self, recover: Callable[[], Replay]) -> Rerunnable:
        return self.program()

    def given(self) -> naming.NamedLeaves:
        leaves = zip(self.plan.trace.input_paths, self.flat().leaves, strict=False)
        return [(path, leaf) for path, leaf in leaves if not isinstance(leaf, jax.Ref)]

    def result_with(self, replacements: Mapping[str, Any]) -> Any:
        self._set_refs(replacements)
        leaves = zip(self.plan.trace.result_paths, self.results(), strict=True)
        return self.plan.result_tree.unflatten([replacements.get(p or "", x) for p, x in leaves])

    def put_back(self, replay: Replay) -> None:
        self._set_refs(inputs := dict(replay.inputs))
        if self.outer is not None:
            in_place.set_variables(self.runner.fn, self.outer, inputs)
        if adapter := _frameworks.adapter_for(self.runner.function):
            adapter.put_back(self.runner.function, inputs)

    def release_result(self) -> None:
        super().release_result()
        self._results = []

    def _refs(self) -> list[Any]:
        return self.plan.trace.refs(self.flat().leaves)

    def _set_refs(self, values: Mapping[str, Any]) -> None:
        trace = self.plan.trace
        for position, ref in zip(trace.ref_positions, self._refs(), strict=True):
            if trace.input_paths[position] in values:
                ref[...] = values[trace.input_paths[position]]

    def _failed_boundary(self) -> str | None:
        position = screening.read(self.extras.get("boundary", probes.NONE_FAILED)).item()
        return None if position == probes.NONE_FAILED else self.plan.boundaries[position]

    def _inputs(self, *, to_donate: bool = False) -> list[Any]:
        """The arguments' leaves as they were."""
        leaves, donated = list(self.flat().leaves), self.flat().donated
        if self.entry is not None:
            return self.entry.leaves(leaves)
        if "donated" in self.extras:  # the skip has handed them back
            results = enumerate(self.results())
            held_back = self.plan.held_back or {}
            back = {held_back[i]: x for i, x in results if i in held_back} | self.extras["donated"]
            leaves = [back.get(i, x) if is_deleted(x) else x for i, x in enumerate(leaves)]
        if self.lag or any(map(is_deleted, leaves)):
            raise CannotReplay(saved.GONE)
        for i in itertools.compress(range(len(leaves)), donated) if to_donate else ():
            leaves[i] = saved.Saved(leaves[i]).restore(may_share=False)
        return leaves

    def _with_refs(self, leaves: list[Any]) -> list[Any]:
        """All the inputs, with what each Ref held in its place."""
        trace, before = self.plan.trace, self.extras.get("refs_before", ())
        if len(before) < len(trace.ref_positions):
            raise CannotReplay(saved.OVERWRITTEN)
        contents = dict(zip(trace.ref_positions, before, strict=True))
        return [contents.get(i, x) for i, x in enumerate(leaves + trace.captured_refs)]

    def replay(self) -> Replay:
        trace = self.plan.trace

        @functools.cache
        def load() -> tuple[naming.NamedLeaves, Inputs | None]:
            inputs = list(zip(trace.input_paths, self._with_refs(self._inputs()), strict=True))
            return inputs, self._as_arguments(inputs)

        def rerun(replacements: Mapping[str, Any]) -> np.ndarray:
            if not (self.has_donated() or trace.ref_positions):
                return self._screen_of([replacements.get(path, x) for path, x in load()[0]])
            load.cache_clear()  # the rerun needs a state to donate, and two might not fit
            named = zip(trace.argument_paths, self._inputs(to_donate=True), strict=True)
            return self._screen_of([replacements.get(path, x) for path, x in named])

        load()
        is_same_program = self.runner.reruns[self.plan] and not self.plan.acts_outside
        return Replay(
            fn=self.runner.fn,
            load=load,
            trace=lambda: trace,
            inputs_are_exact=self.entry is None or self.entry.is_exact,
            rerun=rerun if is_same_program else None,
            devices=", ".join(sorted(map(statistics.device_name, self.screen.devices()))),
            known_roles=self.roles,
        )

    def _as_arguments(self, inputs: naming.NamedLeaves) -> Inputs | None:
        refs = {inputs[i][0]: jax.new_ref(inputs[i][1]) for i in self.plan.trace.ref_positions}
        if self.outer is not None:
            return naming.with_argument_leaves(self.runner.fn, *self.outer, dict(inputs) | refs)
        if _frameworks.adapter_for(self.runner.function):
            return None
        if self.arguments and not (refs or self.runner.signature.donates):
            return self.arguments
        flat = self.flat()
        return flat.arguments([refs.get(path, x) for path, x in inputs[: flat.tree.num_leaves]])

    def _screen_of(self, leaves: list[Any]) -> np.ndarray:
        rerun = self._rerun()
        assert rerun is not None
        return screening.read(rerun(leaves)[1][0])


def _with_own_containers(arguments: Inputs) -> Inputs:
    """New dicts and lists around the same objects, which a failure must be able to put back."""
    kinds = dict, list, tuple
    return jax.tree.map(lambda x: x, arguments, is_leaf=lambda x: type(x) not in kinds)
