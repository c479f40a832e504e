"""The data of a program: straight-line operations, and three kinds that hold programs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from numbers import Integral
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from nanguard._arrays.predicates import is_inexact
from nanguard._compat import jaxprs
from nanguard._program import primitives
from nanguard._program.source_lines import Site


@dataclasses.dataclass(eq=False)
class Var:
    """A value that the program takes or computes. `aval` is its shape and dtype."""

    aval: Any
    residual: bool = False  # made by the forward pass only for the backward pass

    @property
    def is_ref(self) -> bool:
        return isinstance(self.aval, jax.ref.AbstractRef)


@dataclasses.dataclass(eq=False)
class Const:
    """A literal, or an array that the function closed over. `site` is where it is first read."""

    aval: Any
    value: Any
    site: Site = dataclasses.field(default_factory=Site)
    is_librarys: bool = False  # a NaN or Inf that library code wrote, not the user


Atom = Var | Const


def is_check(eqn: JaxprEqn) -> bool:
    """Whether `check_finite`, `check` or an inner `watch` made the equation."""
    return eqn.primitive.name.startswith("nanguard_")


def is_fatal_check(eqn: JaxprEqn) -> bool:
    """An enclosing `watch` takes over these; checks that only log stay where they are."""
    return is_check(eqn) and eqn.params["check"].fatal


def unchanged(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    return list(operands)


@dataclasses.dataclass(eq=False, kw_only=True)
class Op:
    """One equation of a jaxpr, and the `site` in the user's code that it came from."""

    eqn: JaxprEqn
    inputs: list[Atom]
    outputs: list[Var]
    site: Site
    backward: bool = False
    in_kernel: bool = False  # part of an opened primitive, such as a Pallas call
    is_alarm: bool = False  # gives a NaN constant where `equinox.error_if` would have raised
    is_fill: bool = False  # only shapes a NaN or Inf constant for another operation on its line
    tests_own_difference: bool = False  # `isnan(a - b)`, by which `logaddexp` spots two equal Infs
    # Computes the outputs in place of the equation: `substitute(eqn, operands)`.
    substitute: Callable[[JaxprEqn, Sequence[Any]], list[Any]] | None = None

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @functools.cached_property
    def record(self) -> primitives.Record:
        name = "copy" if self.hands_over else self.name
        return primitives.RECORDS.get(name, primitives.UNKNOWN)

    @functools.cached_property
    def is_fatal_check(self) -> bool:
        return is_fatal_check(self.eqn)

    @property
    def is_collective(self) -> bool:
        is_named = any(not isinstance(axis, Integral) for axis in self.params.get("axes") or ())
        is_local = self.name in ("pvary", "axis_index")
        return not is_local and (is_named or "axis_name" in self.params)

    @property
    def hands_over(self) -> bool:
        """Whether it stands for an opened primitive, and only passes on what that computed."""
        return self.substitute is unchanged

    @property
    def programs(self) -> Sequence[Program]:
        return ()

    def defined(self) -> Iterator[Var]:
        """Its outputs, and every value of the programs that it holds."""
        yield from self.outputs
        for program in self.programs:
            yield from program.inputs
            for inner in program.ops:
                yield from inner.defined()

    def apply(self, operands: Sequence[Any]) -> list[Any]:
        return (self.substitute or jaxprs.bind)(self.eqn, operands)


@dataclasses.dataclass(eq=False, kw_only=True)
class Loop(Op):
    """A `scan`, or a `while` (which has a `test` and no `length`).

    The inputs are the test's constants, the body's constants, the carry, and the scanned arrays.
    """

    body: Program
    test: Program | None = None
    test_consts: int = 0
    body_consts: int
    carried: int
    length: int | None = None
    reverse: bool = False
    grid: tuple[Any, ...] | None = None  # set if this loop stands for a Pallas kernel's grid

    @property
    def programs(self) -> Sequence[Program]:
        return [self.body] if self.test is None else [self.test, self.body]

    @property
    def initial_carry(self) -> list[Atom]:
        return self.inputs[self.test_consts + self.body_consts :][: self.carried]

    @property
    def has_lanes(self) -> bool:
        """Whether it is a `while` under `vmap`, whose lanes each end in their own time."""
        return self.test is not None and bool(self.test.outputs[0].aval.shape)

    @functools.cached_property
    def may_never_end(self) -> bool:
        """Whether it is a `while` whose test depends on floats, so that a NaN can keep it going."""
        if self.test is None:
            return False
        tested = self.test.inputs_behind(self.test.outputs)
        read = {i for i, var in enumerate(self.test.inputs[self.test_consts :]) if var in tested}
        carry = self.body.inputs[self.body_consts :]
        for _ in carry:  # enough rounds to follow any chain through the carry
            behind = self.body.inputs_behind([self.body.outputs[i] for i in read])
            if any(is_inexact(atom.aval) for atom in tested | behind):
                return True
            if read >= (wider := {i for i, var in enumerate(carry) if var in behind}):
                break
            read |= wider
        return False

    def position(self, count: Any) -> Any:
        """The index into the scanned arrays after `count` iterations."""
        return self.length - 1 - count if self.reverse and self.length else count


@dataclasses.dataclass(eq=False, kw_only=True)
class Branch(Op):
    """A `cond` or `switch`; the first input picks the branch."""

    branches: list[Program]

    @property
    def programs(self) -> Sequence[Program]:
        return self.branches


@dataclasses.dataclass(eq=False, kw_only=True)
class Mapped(Op):
    """A `shard_map`."""

    body: Program

    @property
    def programs(self) -> Sequence[Program]:
        return [self.body]


@dataclasses.dataclass(eq=False)
class Program:
    """Operations in the order that they run. Inner jits are written out among them."""

    inputs: list[Var]
    ops: list[Op]
    outputs: list[Atom]

    def walk(self) -> Iterator[Op]:
        """Every operation, each after those that it holds."""
        for op in self.ops:
            for program in op.programs:
                yield from program.walk()
            yield op

    def needed_for(self, wanted: Collection[Var]) -> Program:
        """A program with no outputs, and only the operations that the wanted values need."""
        needed: set[Atom] = set(wanted)
        kept = []
        for op in reversed(self.ops):
            if not needed.isdisjoint(op.defined()):
                kept.append(op)
                needed.update(op.inputs)
        return Program(self.inputs, kept[::-1], [])

    def inputs_behind(self, atoms: Collection[Atom]) -> set[Var]:
        """The inputs that some values depend on."""
        wanted = {atom for atom in atoms if isinstance(atom, Var)}
        read = {atom for op in self.needed_for(wanted).ops for atom in op.inputs}
        return {var for var in self.inputs if var in read or var in wanted}

    @functools.cached_property
    def size(self) -> int:
        return sum(1 for _ in self.walk())

    @functools.cached_property
    def makers(self) -> dict[Atom, Op]:
        return {var: op for op in self.ops for var in op.outputs}

    @functools.cached_property
    def dead_after(self) -> list[list[Var]]:
        """For each operation, the values that nothing after it reads."""
        seen: set[Atom] = set(self.outputs)
        dead = []
        for op in reversed(self.ops):
            atoms = {*op.inputs, *op.outputs}
            dead.append([atom for atom in atoms - seen if isinstance(atom, Var)])
            seen |= atoms
        return dead[::-1]
