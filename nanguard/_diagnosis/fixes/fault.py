"""What the rules ask about a failure."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable

import jax.numpy as jnp

from nanguard._diagnosis.explain import calls, saturation, zeros
from nanguard._diagnosis.explain.evidence import Evidence
from nanguard._diagnosis.explain.lineage import Chain
from nanguard._diagnosis.fixes import terms
from nanguard._diagnosis.fixes.terms import Term
from nanguard._program import source_lines
from nanguard._program.ir import Atom, Const, Op, Program, Var

_NEAR = 10  # operations
_DEEPEST = 8
_ROUNDING_ERRORS = 64  # units in the last place
_REDUCTIONS = {
    "reduce_sum": "sum",
    "reduce_prod": "prod",
    "reduce_max": "max",
    "dot_general": "matmul",
}
_EDGES = {"acos": 1, "asin": 1, "acosh": 1, "atanh": 1, "erf_inv": 1}


@dataclasses.dataclass(eq=False)
class Fault:
    """The origin's evidence. `cause` ignores whether only the compiled step fails."""

    evidence: Evidence
    cause: str

    def __post_init__(self) -> None:
        self.is_in_custom_rule = self.cause == "singular_derivative" and not self.evidence.function
        if self.is_in_custom_rule:  # its own code divides, as any other code may
            self.cause = "pole"

    @functools.cached_property
    def origin(self) -> list[Op]:
        """The operation that failed, or whose derivative did. There is none for an argument."""
        evidence = self.evidence
        return [] if evidence.is_input else self._forward([evidence.function or evidence.op])

    @functools.cached_property
    def onward(self) -> list[Op]:
        """The origin, and the first operations that the bad value went through."""
        later = [op for op, _ in self.evidence.passage() if not op.only_moves_or_casts]
        return self._forward([*self.origin, *later[:_NEAR]])

    @functools.cached_property
    def downstream(self) -> list[Op]:
        """`onward`, and the origin's next readers. They may have made it finite, as 1 / inf is."""
        reached, readers = {x for op in self.origin for x in op.outputs}, dict[object, Op]()
        for op in self.program.walk():
            if not op.backward and any(isinstance(x, Var) and x in reached for x in op.inputs):
                reached.update(op.outputs)
                if not op.only_moves_or_casts:
                    readers.setdefault(op.site.own_calls, op)
        return self._forward([*self.onward, *[*readers.values()][: _NEAR * self.is_differentiated]])

    @functools.cached_property
    def upstream(self) -> list[Op]:
        """The operations that a 0 or a negative operand came through, nearest first."""
        if self.evidence.is_input or self.cause == "overflow":
            return []
        chains = (self.evidence.chain(self._position, last=last) for last in (False, True))
        return self._forward(step.op for chain in chains for step in chain.steps[: 2 * _NEAR])

    @property
    def _position(self) -> int:
        return self.evidence.op.record.pole_operand

    @property
    def is_differentiated(self) -> bool:
        return any(op.site.differentiated or op.backward for op in self.onward[:1])

    @property
    def is_zero_by_zero(self) -> bool:
        return (
            self.cause == "pole"
            and self.evidence.function is None
            and self.evidence.values == [0, 0]
        )

    @functools.cached_property
    def how(self) -> str:
        """How the operand came to its pole or left its domain: see `zeros.Story`."""
        evidence = self.evidence
        if (
            self.cause not in ("pole", "outside_domain", "singular_derivative")
            or not evidence.values
        ):
            return ""
        if (edge := _EDGES.get(evidence.op.name)) and self.cause == "outside_domain":
            room = min(_ROUNDING_ERRORS * float(jnp.finfo(evidence.dtype).eps), 0.02)
            return "cancellation" if abs(abs(evidence.values[0]) - edge) <= room else "exact"
        if self.cause == "outside_domain":
            return zeros.of_negative(evidence, 0).how
        if evidence.is_zero(value := evidence.values[self._position]):
            return "underflow" if value else zeros.of_zero(evidence, self._position).how
        return "cancellation" if saturation.behind(evidence, self._position) else ""

    @property
    def lost_digits(self) -> bool:
        """Whether it would not have failed in real arithmetic."""
        return self.cause == "overflow" or self.how in ("underflow", "cancellation", "lost epsilon")

    @property
    def is_from_a_setting(self) -> bool:
        """Whether a scalar argument makes the pole, as a temperature or an epsilon of 0 does."""
        chain = self.evidence.chain(self._position)
        near = itertools.takewhile(lambda step: step.op.record.is_elementwise, chain.steps)
        added = (step.inputs[1] for step in near if step.op.name == "add")
        epsilons = [self.evidence.lineage.follow(x) for x in added if x.value == 0]
        return any(map(_passes_on_a_scalar, [chain, *epsilons]))

    @functools.cached_property
    def program(self) -> Program:
        return self.evidence.trace.for_replay

    @functools.cached_property
    def _makers(self) -> dict[Atom, Op]:
        return {var: op for op in self.program.walk() for var in op.outputs}

    @functools.cached_property
    def _first_at(self) -> dict[object, Op]:
        return {op.site.calls: op for op in list(self.program.walk())[::-1] if not op.backward}

    def _forward(self, ops: Iterable[Op]) -> list[Op]:
        """A derivative's operations stand for the one that they differentiate."""
        found = (self._first_at.get(op.site.calls, op) if op.backward else op for op in ops)
        return [op for op in dict.fromkeys(found) if not op.programs]

    def term_of(self, op: Op, depth: int = _DEEPEST) -> Term:
        """What the operation computes, as far as the program shows it. A hint needs no source."""
        head = _REDUCTIONS.get(op.name) or terms.head_of(op.name, ".lax")
        if (called := _called(op)) in (None, head):
            parts = [self._term_for(atom, depth) for atom in op.inputs]
            parts += [terms.number(op.params["y"])] if op.name == "integer_pow" else []
            return Term(
                head, dict(enumerate(parts)), value=tuple(op.params.get("axes", ())) or None
            )
        given = self._arguments(op)
        only = {0: self._term_for(given[0], depth)} if len(given) == 1 else None
        return Term(str(called), only, value=None if only else id(op))  # type: ignore[arg-type]

    def _term_for(self, atom: Atom, depth: int) -> Term:
        while (op := self._makers.get(atom)) and op.only_moves_or_casts and len(op.inputs) == 1:
            atom = op.inputs[0]
        if isinstance(atom, Const) and not atom.aval.shape:
            return terms.number(atom.value.item() if hasattr(atom.value, "item") else atom.value)
        return (
            self.term_of(op, depth - 1)
            if op and depth and not op.programs
            else Term(value=id(atom))
        )

    def _arguments(self, op: Op) -> list[Atom]:
        """What goes into the library call that the operation is part of."""
        inside, given = [op], dict[Atom, None]()
        for reader in inside:  # it grows meanwhile
            for atom in (x for x in reader.inputs if isinstance(x, Var) or x.aval.shape):
                if (maker := self._makers.get(atom)) is None or not calls.is_in_same_call(
                    maker, op
                ):
                    given[atom] = None
                elif maker not in inside:
                    inside.append(maker)
        return list(given)


def _passes_on_a_scalar(chain: Chain) -> bool:
    ops = [step.op for step in chain.steps]
    is_passed_on = all(x.record.is_elementwise or x.only_moves_or_casts for x in ops)
    is_chosen = any(
        x.name == "select_n" or (x.record.chooses and not x.only_moves_or_casts) for x in ops
    )
    return bool(chain.given and not chain.given.atom.aval.shape and is_passed_on and not is_chosen)


def _called(op: Op) -> str | None:
    """The function of JAX's that was called, which may be more than this operation."""
    frames = op.site.calls[: len(op.site.calls) - len(op.site.outside_jax)]
    code = calls.public_function(frames)
    if code is None or not source_lines.is_jax_file(code.co_filename):
        return None
    return terms.head_of(code.co_name, code.co_filename.removesuffix(".py").replace(os.sep, "."))
