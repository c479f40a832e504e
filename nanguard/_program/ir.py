"""The data of a program: straight-line operations, and three kinds that hold programs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from numbers import Integral
from typing import Any, TypeVar

import jax
from jax.extend.core import JaxprEqn

from nanguard._arrays.predicates import is_inexact
from nanguard._compat import jaxprs
from nanguard._program import primitives
from nanguard._program.source_lines import Site

_T = TypeVar("_T")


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
    def only_moves_or_casts(self) -> bool:
        return self.record.only_moves_data or self.name == "convert_element_type"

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

    def sliced(self, needed: Collection[Atom]) -> Op:
        """The operation without the parts that the `needed` values, inside or out, do not need."""
        return self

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
        return self.test is not None and any(is_inexact(x.aval) for x in self.sliced(()).inputs)

    def sliced(self, needed: Collection[Atom]) -> Loop:
        consts, rows = self.body_consts, self.body_consts + self.carried
        test = self.test.slice(needed, self.test.outputs) if self.test else None
        tested = _read(test, needed) if test else []
        kept = {i for i, var in enumerate(self.outputs) if var in needed}
        kept |= {i - self.test_consts for i in tested if i >= self.test_consts}
        while True:  # a carry that the body reads must be computed for the next iteration
            body = self.body.slice(needed, _at(self.body.outputs, kept))
            read = _read(body, needed)
            if kept >= (carries := {i - consts for i in read if consts <= i < rows}):
                break
            kept |= carries
        carries = {i for i in kept if i < self.carried}
        given = {*read, *(consts + i for i in carries)}
        test_consts = [i for i in tested if i < self.test_consts]
        return dataclasses.replace(
            self,
            inputs=_at(self.inputs, [*test_consts, *(self.test_consts + i for i in given)]),
            outputs=_at(self.outputs, kept),
            body=_taking(body, given),
            test=test and _taking(test, [*test_consts, *(self.test_consts + i for i in carries)]),
            test_consts=len(test_consts),
            body_consts=sum(i < consts for i in given),
            carried=len(carries),
        )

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

    def sliced(self, needed: Collection[Atom]) -> Branch:
        kept = [i for i, var in enumerate(self.outputs) if var in needed]
        arms = [arm.slice(needed, _at(arm.outputs, kept)) for arm in self.branches]
        given = {i for arm in arms for i in _read(arm, needed)}
        return dataclasses.replace(
            self,
            inputs=[self.inputs[0], *_at(self.inputs[1:], given)],
            outputs=_at(self.outputs, kept),
            branches=[_taking(arm, given) for arm in arms],
        )


@dataclasses.dataclass(eq=False, kw_only=True)
class Mapped(Op):
    """A `shard_map`."""

    body: Program
    in_specs: Sequence[Any]
    out_specs: Sequence[Any]

    @property
    def programs(self) -> Sequence[Program]:
        return [self.body]

    def sliced(self, needed: Collection[Atom]) -> Mapped:
        kept = [i for i, var in enumerate(self.outputs) if var in needed]
        body = self.body.slice(needed, _at(self.body.outputs, kept))
        given = _read(body, needed)
        return dataclasses.replace(
            self,
            inputs=_at(self.inputs, given),
            outputs=_at(self.outputs, kept),
            body=_taking(body, given),
            in_specs=_at(self.in_specs, given),
            out_specs=_at(self.out_specs, kept),
        )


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

    def slice(self, wanted: Collection[Atom], outputs: Sequence[Atom] = ()) -> Program:
        """A program with the same inputs, that computes only these outputs and the wanted values.

        Those may stand inside control flow, which is cut down too. Variables stay what they are.
        """
        needed, kept = {*wanted, *outputs}, []
        for op in reversed(self.ops):
            if not needed.isdisjoint(op.defined()):
                kept.append(op.sliced(needed))
                needed.update(kept[-1].inputs)
        return Program(self.inputs, kept[::-1], list(outputs))

    @functools.cached_property
    def used(self) -> set[Atom]:
        """The values that an operation reads, or that are returned."""
        return {*self.outputs, *(atom for op in self.ops for atom in op.inputs)}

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


def _at(items: Sequence[_T], positions: Collection[int]) -> list[_T]:
    return [items[i] for i in sorted(positions)]


def _read(program: Program, needed: Collection[Atom]) -> list[int]:
    return [i for i, var in enumerate(program.inputs) if var in program.used or var in needed]


def _taking(program: Program, positions: Collection[int]) -> Program:
    return Program(_at(program.inputs, positions), program.ops, program.outputs)
