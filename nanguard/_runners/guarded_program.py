"""What goes into the guarded program: the user's step, the screen, and perhaps a skip."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from nanguard._arrays import naming, reductions, scalars, screening
from nanguard._options import Options
from nanguard._program import boundaries, build, ir, probes, tails
from nanguard._program.trace import Trace, holds
from nanguard._roles import Roles
from nanguard._runners import fitting, skipping
from nanguard._runners.signature import Flat
from nanguard._runners.step_screen import StepScreen


class GuardedProgram:
    """The guarded program while it is being traced. Call `run`, and then `screen_and_skip`.

    Attributes:
        outputs: The results' leaves, and then what each Ref holds.
        extras: What the program returns for the host's use, by name.
        boundaries: The names of its checks and `at=` boundaries, in program order.
        scalars: Those that the screen carries.
        held_back: If it skips by itself, its `Skip.held_back`.
    """

    def __init__(self, trace: Trace, given: Flat, options: Options) -> None:
        self.trace, self._given, self._options = trace, given, options
        self._inputs = trace.input_values(given.leaves)
        self.outputs: list[Any] = []
        self.extras: dict[str, Any] = {}
        self.boundaries: list[str] = []
        self.held_back: Mapping[int, int] | None = None
        self.scalars = scalars.Scalars()
        self._donates = any(given.donated)
        # Otherwise the host still has the old state when it reads the screen.
        self._skips = options.on_error == "skip" and (self._donates or options.lag > 0)
        self._program: ir.Program | None = None
        self._tail_values: dict[ir.Var, Any] = {}
        if trace.ref_positions and options.keep_inputs is not False:
            self.extras["refs_before"] = [self._inputs[i] for i in trace.ref_positions]

    def inputs(self) -> naming.NamedLeaves:
        return list(zip(self.trace.input_paths, self._inputs, strict=True))

    def visible_outputs(self) -> naming.NamedLeaves:
        return self.trace.visible(self.outputs)

    def run(self, call: Callable[[], Any], result_tree: PyTreeDef) -> None:
        jaxpr = self.trace.jaxpr
        has_boundaries = self._options.at or (jaxpr.effects and holds(jaxpr, ir.is_fatal_check))
        if has_boundaries or (self._skips and self._donates):
            result = result_tree.unflatten(self._run_opened())
        else:
            result = call()
        if not self.trace.result_paths:
            paths = [path for path, _ in naming.named_leaves("return", result)]
            self.trace = dataclasses.replace(self.trace, result_paths=paths)
        refs = self.trace.refs(self._given.leaves)
        self.outputs = jax.tree.leaves(result) + [ref[...] for ref in refs]
        outputs = list(zip(self.trace.output_paths, self.outputs, strict=True))
        self.roles = Roles(self.inputs(), outputs, self._options.state)
        self._options = fitting.fitted(self._options, self.roles)

    def _run_opened(self) -> list[Any]:
        """Operation by operation, to get at values inside."""
        paths = self.trace.input_paths
        selection = fitting.fitted(self._options, Roles(self.inputs(), [])).selection
        program = self._program = build.for_execution(self.trace.jaxpr)
        found = boundaries.find(
            program, self._options.at, paths, selection, self._options.on_no_match
        )
        count = len(program.outputs)
        inside = tails.tail_of(program, range(count))[0].inputs if self._skips else []
        wider = dataclasses.replace(program, outputs=[*program.outputs, *inside])
        values, first, _ = probes.run(wider, found, self._given.leaves, paths, selection)
        if found:
            self.extras["boundary"], self.boundaries = first, [x.name for x in found]
        self._tail_values = dict(zip(inside, values[count:], strict=True))
        return values[:count]

    def screen_and_skip(self, limits: jax.Array | None) -> jax.Array:
        if (skip := self._find_skip()) is None:
            return self._screen(limits, unstored=[])
        tail, in_tail = ir.Program([], [], []), list[int]()
        if self._program is not None and self._donates:
            results = [i for i in skip.held_back if i < len(self._program.outputs)]
            tail, in_tail = tails.tail_of(self._program, results)
        screen = self._screen(limits, unstored=tails.updates(tail, in_tail))
        failed = screening.is_tripped(screen)
        chosen = {}
        if in_tail:
            operands = [self._tail_values[var] for var in tail.inputs]
            new = skipping.run_unless(failed, tail, operands, [skip.old[i] for i in in_tail])
            chosen = dict(zip(in_tail, new, strict=True))
        elif not self._donates:
            new = [self.outputs[i] for i in skip.old]
            new = skipping.overwrite_if(failed, list(skip.old.values()), new)
            chosen = dict(zip(skip.old, new, strict=True))
        for i, old in skip.old.items():
            self.outputs[i] = (
                chosen[i] if i in chosen else skipping.choose(failed, old, self.outputs[i])
            )
        for i, ref in enumerate(self.trace.refs(self._given.leaves), len(self.trace.result_paths)):
            ref[...] = self.outputs[i]
        self.held_back = skip.held_back
        if not self._options.lag:
            self.extras["donated"] = self._other_donated_inputs(skip)
        return screen

    def _find_skip(self) -> skipping.Skip | None:
        if not self._skips or self.roles.doubt:  # without a state, it raises when it fails
            return None
        return skipping.find(self.trace, self.roles, self._inputs, self.outputs)

    def _screen(self, limits: jax.Array | None, unstored: reductions.Updates) -> jax.Array:
        selection, named = self._options.selection, self.visible_outputs()
        may_rewind = self._options.lag or self._donates  # then the checksum must cover all
        checks = {
            i: selection.check_for(path, x)
            for i, (path, x) in enumerate(zip(self.trace.output_paths, self.outputs, strict=True))
            if path is not None and not screening.is_unreduced(x)
            if may_rewind or selection.checks(path, x)
        }
        named = [(path, jnp.asarray(x) if isinstance(x, float) else x) for path, x in named]
        self.scalars, _ = scalars.choose(named, selection, self._options.spikes)
        carried_at = list(map(self.trace.output_paths.index, self.scalars.paths))
        own = StepScreen(self.trace.jaxpr, checks, self.scalars, carried_at, unstored)
        screen = own.of(self.outputs, limits)
        if self.boundaries:
            tripped = np.pad(screening.TRIPPED, (0, self.scalars.words))
            screen |= jnp.where(self.extras["boundary"] == probes.NONE_FAILED, 0, tripped)
        return screen

    def _other_donated_inputs(self, skip: skipping.Skip) -> dict[int, Any]:
        """Those that a skip does not hand back, such as a PRNG key. Diagnosis needs them too."""
        ins, outs = list(map(jax.typeof, self._inputs)), list(map(jax.typeof, self.outputs))
        back = {j for i, j in skip.held_back.items() if outs[i].dtype == ins[j].dtype}
        # JAX takes a donated array only if a result has its size. Returning others would lose them.
        sizes = {x.size for i, x in enumerate(outs) if skip.held_back.get(i) not in back}
        donated = (j for j, is_donated in enumerate(self._given.donated) if is_donated)
        return {j: self._inputs[j] for j in donated if j not in back and ins[j].size in sizes}
