"""The data of a program: straight-line operations, and three kinds that hold programs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from nanguard._compat import jaxprs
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
    """A literal, or an array that the function closed over."""

    aval: Any
    value: Any


Atom = Var | Const


def is_check(eqn: JaxprEqn) -> bool:
    """Whether `check_finite`, `check` or an inner `watch` made the equation."""
    return eqn.primitive.name.startswith("nanguard_")


def is_fatal_check(eqn: JaxprEqn) -> bool:
    """An enclosing `watch` takes over these; checks that only log stay where they are."""
    return is_check(eqn) and eqn.params["check"].fatal


@dataclasses.dataclass(eq=False, kw_only=True)
class Op:
    """One equation of a jaxpr, and the `site` in the user's code that it came from."""

    eqn: JaxprEqn
    inputs: list[Atom]
    outputs: list[Var]
    site: Site
    backward: bool = False
    in_kernel: bool = False  # part of an opened Pallas call, whose padding is NaN
    # Computes the outputs in place of the equation: `substitute(eqn, operands)`.
    substitute: Callable[[JaxprEqn, Sequence[Any]], list[Any]] | None = None

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def is_fatal_check(self) -> bool:
        return is_fatal_check(self.eqn)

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
