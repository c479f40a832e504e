"""The function's program, compiled twice: to judge any arguments, and for a hazard's gradient."""

import enum
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nanguard._arrays.predicates import is_inexact, is_traced_float
from nanguard._arrays.screening import Selection
from nanguard._compat import jits, platforms
from nanguard._execution import kernels
from nanguard._program.interpreter import Interpreter, Progress, Tagged
from nanguard._program.ir import Loop, Op
from nanguard._program.trace import Trace
from nanguard._search.hazards import Sites

_DIFFERENTIATED_ITERATIONS = 64  # of a `while`, which has no reverse derivative of its own
_SMALL = 1 << 14  # elements; up to here, compiling well takes longer than running badly


class Level(enum.IntEnum):
    """The worst that a site's results have been."""

    FINITE = 0
    PASSED_ON = 1
    BORN = 2


class Reading(NamedTuple):
    """Of one call. `iterations` are those of all its `while`s, and `distances` are by hazard."""

    fails: Any
    iterations: Any
    levels: Any
    distances: Any


class _Meter(Interpreter):
    """`state` is a `Reading` of lists. It leaves every `while` after `settings` iterations."""

    def __init__(self, sites: Sites, most_iterations: Any, *, may_fuse: bool = True) -> None:
        self.sites, self.settings, self._may_fuse = sites, most_iterations, may_fuse
        self.state = self.local_state()

    def local_state(self) -> Reading:
        levels, distances = [np.int32(0)], [np.float32(np.inf)]
        return Reading(
            None, np.int32(0), levels * self.sites.count, distances * len(self.sites.hazards)
        )

    def primitive(self, op: Op, inputs: list[Tagged]) -> list[Tagged]:
        results = super().primitive(op, inputs)
        if (site := self.sites.of.get(op)) is not None:
            operands = [x.value for x in inputs]
            levels, distances = list(self.state.levels), list(self.state.distances)
            levels[site] = jnp.maximum(
                levels[site], _level(op, operands, [x.value for x in results])
            )
            for i in self.sites.hazards_at[op]:
                distance = self.sites.hazards[i].distance(operands, results[0].value)
                distances[i] = jnp.minimum(distances[i], distance)
            self.state = self.state._replace(levels=levels, distances=distances)
        return results

    def compute(self, op: Op, operands: Sequence[Any]) -> list[Any]:
        """A function that is not jitted rounds after each operation, so its probe must too."""
        results = super().compute(op, operands)
        is_apart = not self._may_fuse and op.record.family == "arithmetic"
        return lax.optimization_barrier(results) if is_apart else results

    def halts(self, op: Loop) -> Any:
        return self.state.iterations >= self.settings if op.length is None else False

    def iterate(self, op: Loop, inputs: list[Tagged], progress: Progress) -> Progress:
        if op.length is None:
            self.state = self.state._replace(iterations=self.state.iterations + 1)
        return super().iterate(op, inputs, progress)

    def merge_states(self, stacked: Reading) -> None:
        self.state = Reading(
            None,
            self.state.iterations + stacked.iterations.max(),
            [x.max(initial=y) for x, y in zip(stacked.levels, self.state.levels, strict=True)],
            [
                jnp.minimum(x.min(), y)
                for x, y in zip(stacked.distances, self.state.distances, strict=True)
            ],
        )


def _level(op: Op, operands: list[Any], results: list[Any]) -> Any:
    def are_finite(values: list[Any]) -> Any:
        flags = [jnp.isfinite(x) for x in values if is_inexact(x)]
        flags = flags if op.record.is_elementwise else [x.all() for x in flags]
        return functools.reduce(operator.and_, flags, np.True_)

    bad = jnp.where(are_finite(operands), np.int32(Level.BORN), np.int32(Level.PASSED_ON))
    return jnp.where(are_finite(results), 0, bad).max(initial=0)


class _DifferentiableMeter(_Meter):
    """Its gradient is only a guide. So it ignores custom rules, and drops what is not finite."""

    def primitive(self, op: Op, inputs: list[Tagged]) -> list[Tagged]:
        if op.name == "stop_gradient":
            return inputs
        if op in self.sites.of:
            inputs = [
                Tagged(_finite_cotangent(x.value)) if is_traced_float(x.value) else x
                for x in inputs
            ]
        return super().primitive(op, inputs)

    def advance(self, op: Loop, inputs: list[Tagged], progress: Progress, stop: Any) -> Progress:
        iterate = self.with_state(functools.partial(self.iterate, op, inputs))

        def step(loop: Any, _: None) -> tuple[Any, None]:
            if op.length is not None:
                return iterate(*loop), None
            return lax.cond(self.goes_on(op, inputs, loop[1]), iterate, lambda *x: x, *loop), None

        if op.length != 0:
            length = op.length or _DIFFERENTIATED_ITERATIONS
            (self.state, progress), _ = lax.scan(step, (self.state, progress), length=length)
        return progress


@jax.custom_vjp
def _finite_cotangent(x: Any) -> Any:
    return x


_finite_cotangent.defvjp(lambda x: (x, None), lambda _, g: (jnp.where(jnp.isfinite(g), g, 0),))


class Probe:
    def __init__(self, trace: Trace, selection: Selection) -> None:
        self.trace, self.selection, self.sites = trace, selection, Sites(trace.for_replay)
        sizes = (getattr(x.aval, "size", 0) for op in trace.for_replay.walk() for x in op.outputs)
        is_hasty = max(sizes, default=0) <= _SMALL and platforms.of_replay() == "cpu"
        options = kernels.HASTY if is_hasty else None
        self.read = jits.plain_jit(self._read)
        self.slope = jits.plain_jit(jax.grad(self._log_distance), compiler_options=options)

    def _read(self, inputs: Sequence[Any], most_iterations: Any) -> Reading:
        meter = _Meter(self.sites, most_iterations, may_fuse=self.trace.compiled)
        outputs = [x.value for x in meter.run(self.trace.for_replay, list(map(Tagged, inputs)))]
        bad = [
            jnp.isnan(x).any() if self.selection.allows_inf(path) else ~jnp.isfinite(x).all()
            for path, x in self.selection.select(self.trace.visible(outputs))
        ]
        _, iterations, levels, distances = meter.state
        return Reading(
            jnp.array(bad, bool).any(), iterations, jnp.array(levels), jnp.array(distances)
        )

    def _log_distance(self, free: Mapping[int, Any], inputs: Sequence[Any], hazard: Any) -> Any:
        """A log, since the distance to an underflow goes down to 1e-38."""
        meter = _DifferentiableMeter(self.sites, None)
        meter.run(self.trace.for_replay, [Tagged(free.get(i, x)) for i, x in enumerate(inputs)])
        distance: Any = np.float32(1)
        scale = distance
        for i, own in enumerate(meter.state.distances):
            distance = jnp.where(hazard == i, own, distance)
            scale = jnp.where(hazard == i, self.sites.hazards[i].loss_scale, scale)
        return scale * jnp.log(distance)
