"""Runs a program and finds the first of its boundaries to fail, with no callback."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from nanguard._arrays import reductions, screening
from nanguard._arrays.predicates import is_inexact
from nanguard._program.boundaries import Boundary
from nanguard._program.interpreter import Interpreter, Progress, Tagged
from nanguard._program.ir import Const, Loop, Op, Program, Var

NONE_FAILED = np.int32(2**31 - 1)

# These can turn a written Inf into a finite value, after which a new Inf is a failure again.
_ABSORBING = {"exp", "exp2", "expm1", "logistic", "tanh", "max", "min", "clamp", "div"}


def run(
    program: Program,
    boundaries: Sequence[Boundary],
    inputs: Sequence[Any],
    input_paths: Sequence[str],
    selection: screening.Selection,
    capture: Boundary | None = None,
) -> tuple[list[Any], Any, list[Any]]:
    """Return the outputs, the first failed boundary's position, and `capture`'s values then."""
    prober = _Prober(program, boundaries, selection, capture)
    tagged = [
        Tagged(x, jnp.isinf(x).any() if prober.is_legal_source(path, var) else None)
        for x, path, var in zip(inputs, input_paths, program.inputs, strict=False)
    ]
    outputs = [x.value for x in prober.run(program, tagged)]
    first, captured = prober.state
    return outputs, first, captured


class _Prober(Interpreter):
    """A tag is true if the value may hold an Inf that was written, not computed."""

    def __init__(
        self,
        program: Program,
        boundaries: Sequence[Boundary],
        selection: screening.Selection,
        capture: Boundary | None,
    ) -> None:
        self.selection = selection
        self.positions = {b.check or b.atoms[0]: i for i, b in enumerate(boundaries)}
        self.capture = None if capture is None else boundaries.index(capture)
        screens_values = any(boundary.check is None for boundary in boundaries)
        self.screens_values = screens_values
        self.follows_written = screens_values and selection.allow_inf is not True
        consts = (a for op in program.walk() for a in op.inputs if isinstance(a, Const))
        self.has_written = self.follows_written and (
            bool(selection.allow_inf) or any(map(_holds_inf, consts))
        )
        atoms = capture.atoms if capture else []
        self.verdicts: dict[int, Any] = {}  # by position, since the last control flow
        self.state = NONE_FAILED, [_blank(atom.aval) for atom in atoms]

    def is_legal_source(self, path: str, var: Var) -> bool:
        is_float = is_inexact(var.aval) and not var.is_ref
        return self.follows_written and is_float and self.selection.allows_inf(path)

    def constant(self, const: Const) -> Tagged:
        return Tagged(const.value, True if self.has_written and _holds_inf(const) else None)

    def primitive(self, op: Op, inputs: list[Tagged]) -> list[Tagged]:
        if op in self.positions:
            self.record(self.positions[op], jnp.any(inputs[0].value), [x.value for x in inputs])
        results = super().primitive(op, inputs)
        flags = [jnp.any(x.tag) for x in inputs if x.tag is not None]
        if not flags:
            return results
        flag = functools.reduce(jnp.logical_or, flags)
        return [
            Tagged(x.value, flag & jnp.isinf(x.value).any() if op.name in _ABSORBING else flag)
            if is_inexact(var.aval) and not var.is_ref
            else x
            for x, var in zip(results, op.outputs, strict=True)
        ]

    def observe(self, var: Var, x: Tagged) -> Tagged:
        if var not in self.positions:
            return x
        if x.tag is None:
            failed = reductions.fails(x.value, self.selection.allow_inf is True)
        else:
            severity = 2 * jnp.isnan(x.value).astype(jnp.int32) + jnp.isinf(x.value)
            worst, written = severity.max(initial=0), jnp.any(x.tag)
            failed = (worst > 1) | ((worst == 1) & ~written)
            # Any other Inf has failed here, and what comes after a failure does not matter.
            x = Tagged(x.value, worst == 1)
        self.record(self.positions[var], failed, [x.value])
        return x

    def record(self, position: int, failed: Any, values: Sequence[Any]) -> None:
        self.verdicts[position] = failed
        if position == self.capture:
            was_clean = self.state[0] == NONE_FAILED
            self.fold_verdicts()
            first, captured = self.state
            pairs = zip(values, captured, strict=False)
            self.state = first, [jnp.where(was_clean & (first == position), *x) for x in pairs]

    def fold_verdicts(self) -> None:
        """Many at once: XLA would copy a chain of single ones into each kernel that reads it."""
        if verdicts := self.verdicts:
            self.verdicts, (first, captured) = {}, self.state
            failed = jnp.stack(list(verdicts.values()))
            position = jnp.where(failed, np.array([*verdicts], np.int32), NONE_FAILED).min()
            self.state = jnp.where(first == NONE_FAILED, position, first), captured

    def run(self, program: Program, inputs: Sequence[Tagged]) -> list[Tagged]:
        outputs = super().run(program, inputs)
        self.fold_verdicts()
        return outputs

    def full_tag(self, x: Tagged) -> Any:
        if not (self.has_written and is_inexact(x.value)) or isinstance(x.value, jax.Ref):
            return None
        return jnp.isinf(x.value) & (False if x.tag is None else jnp.any(x.tag))

    def step(self, op: Op, inputs: list[Tagged]) -> list[Tagged]:
        """Leave control flow that holds no boundary just as the user wrote it."""
        if op.programs:
            self.fold_verdicts()
        inner = [inner for program in op.programs for inner in program.walk()]
        watched = any(x in self.positions for o in inner for x in (o, *o.outputs))
        retyped = bool(jax.sharding.get_abstract_mesh().manual_axes)  # see `build._untyped`
        loops = (x for x in (op, *inner) if isinstance(x, Loop))
        watched = watched or (self.screens_values and any(x.may_never_end for x in loops))
        if not op.programs or watched or retyped or self.has_written:
            return super().step(op, inputs)
        return [Tagged(value) for value in op.apply([x.value for x in inputs])]

    def is_stuck(self, op: Loop, inputs: list[Tagged], progress: Progress) -> Any:
        values = [x.value for x in inputs[: op.test_consts + op.body_consts] + progress.carry]
        floats = (x for x in values if is_inexact(x) and not isinstance(x, jax.Ref))
        holds_bad = jnp.array([~jnp.isfinite(x).all() for x in floats], bool).any()
        return (self.state[0] != NONE_FAILED) & holds_bad if self.screens_values else False

    def merge_states(self, stacked: Any) -> None:
        firsts, captured = stacked
        first = firsts.min()
        devices = jnp.where(firsts == first, jnp.arange(len(firsts)), len(firsts))
        chosen = devices == devices.min()
        self.state = first, [_pick(chosen, values) for values in captured]


def _pick(chosen: Any, stacked: Any) -> Any:
    mask = chosen.reshape(-1, *[1] * (stacked.ndim - 1))
    return jnp.where(mask, stacked, jnp.zeros((), stacked.dtype)).sum(0, dtype=stacked.dtype)


def _blank(aval: Any) -> Any:
    if aval.sharding.mesh.manual_axes:
        return jnp.zeros(aval.shape, aval.dtype)
    return ad.zeros_like_aval(aval)


def _holds_inf(const: Const) -> bool:
    if not is_inexact(const.aval) or isinstance(const.value, jax.core.Tracer | jax.Ref):
        return False
    return bool(np.isinf(np.asarray(const.value)).any())
