"""What a rule of the catalogue consists of."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from nanguard._diagnosis.fixes import editing, reading, terms
from nanguard._diagnosis.fixes.editing import Candidate
from nanguard._diagnosis.fixes.fault import Fault
from nanguard._diagnosis.fixes.reading import Place
from nanguard._diagnosis.fixes.running import Run
from nanguard._diagnosis.fixes.terms import Bindings, Term
from nanguard._program.ir import Const, Op

_OPTIONAL = re.compile(r", \w+=([a-z]\w*)(?=[,)])")


class Form:
    """One formula and what takes its place, with arguments on which the first fails.

    Args:
        gives: For a rule that chooses a value: what `after` gives for the first element.
        holds: A condition on what the variables stand for.
        under_grad: Whether the form is only for a step that differentiates it, or only for others.
        then: For the example, a function of the result in which the failure shows.
        example: A list for each array, which is float32; a number; or an expression of those.
    """

    def __init__(
        self,
        before: str,
        after: str,
        gives: float | None = None,
        holds: Callable[[Bindings], object] = lambda _: True,
        under_grad: bool | None = None,
        then: str = "",
        **example: Any,
    ) -> None:
        self.before, self.after = " ".join(before.split()), " ".join(after.split())
        self.gives = gives
        self.holds, self.under_grad, self.then, self.example = holds, under_grad, then, example

    def matches(self, term: Term) -> Iterator[Bindings]:
        if "stats." in self.before and not any("." in x.head for x in term.walk()):
            return iter(())  # reading the formula would import `jax.scipy.stats`, which is slow
        return filter(self.holds, terms.matches(self.before, term))

    def __str__(self) -> str:
        """Without the optional arguments that it only passes on."""
        names = _OPTIONAL.findall(self.before)
        is_passed_on = all(len(re.findall(rf"\b{name}\b(?!=)", self.after)) <= 1 for name in names)
        before, after = (
            _OPTIONAL.sub(lambda x: "" if is_passed_on and x[1] in names else x[0], text)
            for text in (self.before, self.after)
        )
        return f"`{before}` as `{after}`"


class Context(NamedTuple):
    """A fault, and the source that it is to be mended in."""

    fault: Fault
    run: Run

    def stack(self, op: Op | Const) -> list[Place]:
        return reading.places_of(op.site, self.run)

    def places(self, ops: Iterable[Op]) -> list[Place]:
        """The user's innermost expression for each operation, once."""
        found = (x for op in ops for x in (*self.stack(op)[:1], *self._in_custom_rules(op)))
        return list({place.node: place for place in found}.values())

    def _in_custom_rules(self, op: Op) -> Iterator[Place]:
        """JAX gives a backward rule's operations the line of its call. So this takes each such
        operation in the functions that ran, and that no operation is said to come from."""
        if op is not self.fault.evidence.birth.path[-1] or not self.fault.is_in_custom_rule:
            return
        known = {code.co_name for x in self.fault.program.walk() for code, _ in x.site.own_calls}
        for file in self.run.files.values():
            for node in (
                x
                for x in file.parents
                if isinstance(x, ast.BinOp | ast.Call) and x in self.run.seen
            ):
                place = Place(
                    reading.Scope(self.run, file, function := file.function_of(node)), node
                )
                if getattr(
                    function, "name", "<lambda>"
                ) not in known and place.term.head == terms.head_of(op.name, ".lax"):
                    yield place


@dataclasses.dataclass(eq=False, kw_only=True)
class Rule:
    """One way to mend a kind of fault.

    Attributes:
        explanation: For a rule that is not exact, it says which value the edit chooses.
        is_exact: Whether the edit keeps the function as it is in real arithmetic.
        fits: Whether the rule is worth trying on a fault.
        is_advised: Whether the evidence is strong enough for a hint, which nothing has tried.
        looks_at: The operations whose expressions it may replace.
        forms: What it replaces. For a rule with `edits` of its own, they are examples.
        overrules: Whether it stands even if wider floats give another value.
        needs_proof: Whether it holds only for some programs, so that a comparison must confirm it.
        needs_limit: Whether only wider floats, at the failing point or beside it, can do so.
    """

    name: str
    explanation: str
    is_exact: bool
    fits: Callable[[Fault], object]
    is_advised: Callable[[Fault], object] = lambda _: True
    looks_at: Callable[[Fault], Sequence[Op]] = lambda fault: fault.origin
    forms: Sequence[Form]
    rewrite: Callable[[Term], Iterable[tuple[Term, Form]]] | None = None
    edits: Callable[[Context], Iterable[Candidate]] | None = None
    overrules: bool = False
    needs_proof: bool = False
    needs_limit: bool = False

    def __post_init__(self) -> None:
        self.explanation = " ".join(self.explanation.split())

    def rewrites(self, term: Term, fault: Fault) -> Iterator[tuple[Term, Form]]:
        if self.rewrite is not None:
            yield from self.rewrite(term)
            return
        for form in self.forms:
            if form.under_grad in (None, fault.is_differentiated):
                yield from ((terms.filled(form.after, **x), form) for x in form.matches(term))

    def candidates(self, context: Context) -> Iterable[Candidate]:
        if self.edits is not None:
            return self.edits(context)
        places = context.places(self.looks_at(context.fault))
        rewritten = ((x, new) for x in places for new, _ in self.rewrites(x.term, context.fault))
        return (editing.edited({place: new}) for place, new in rewritten)

    def advised_form(self, fault: Fault) -> Form | None:
        """The form that the program shows. Rules with `edits` show their example."""
        if not (self.fits(fault) and self.is_advised(fault)):
            return None
        if self.edits is not None and self.rewrite is None:
            return next(x for x in self.forms if x.under_grad in (None, fault.is_differentiated))
        shown = map(fault.term_of, self.looks_at(fault))
        return next((form for term in shown for _, form in self.rewrites(term, fault)), None)


def never(fault: Fault) -> bool:
    return False


def ndim(term: Term) -> int | None:
    return term.seen.ndim if terms.is_array(term.seen) else None


def is_positive_number(term: Term) -> bool:
    return isinstance(term.seen, int | float) and term.seen > 0
