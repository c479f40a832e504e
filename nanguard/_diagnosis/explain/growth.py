"""For an overflow: follows the largest value back to where values were first large."""

import dataclasses
import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from nanguard._arrays import naming
from nanguard._diagnosis.explain import calls, describe, facts
from nanguard._diagnosis.explain.evidence import Evidence
from nanguard._diagnosis.explain.facts import Fact, fact
from nanguard._diagnosis.explain.lineage import Element, ElementOp, End, Lineage
from nanguard._diagnosis.origin.recall import Recall
from nanguard._program.ir import Loop, Op, Var
from nanguard._render import text
from nanguard._trouble import Contained
from nanguard.report import Frame, GrowthStage

_MOST_STEPS = 600
_MOST_REPLAYS = 8
_LEAPS_SHOWN = 3
_LEAST_LEAP = 4.0
_OUTLIER = 1000.0  # times the median of its leaf


@dataclasses.dataclass(frozen=True)
class Growth:
    """The stages, oldest first, and what they show. `loops` are those on the way."""

    stages: tuple[GrowthStage, ...] = ()
    facts: tuple[Fact, ...] = ()
    loops: tuple[tuple[Element, Loop], ...] = ()

    @property
    def is_from_outlier(self) -> bool:
        return any(x.kind == "outlier" for x in self.facts)


class _Link(NamedTuple):
    """An element on the way, and the operation that made it; None for an argument or a constant."""

    element: Element
    op: Op | None

    @property
    def size(self) -> float:
        return float(abs(self.element.value))


def follow(evidence: Evidence) -> Growth:
    links, start = _walk(evidence)
    if not links:
        return Growth()
    sizes = [start or links[0].size, *(link.size for link in links)]
    leaps = [after / before if before else 1.0 for before, after in itertools.pairwise(sizes)]
    largest = sorted(range(len(links)), key=lambda i: -leaps[i])[:_LEAPS_SHOWN]
    shown = sorted({0, len(links) - 1, *(i for i in largest if leaps[i] >= _LEAST_LEAP)})
    if len(shown) > 1 and links[shown[-1]].size == links[shown[-2]].size:
        shown.pop()
    stages = tuple(_stage(evidence, links[i]) for i in shown)
    loops = tuple((x.element, x.op) for x in links if isinstance(x.op, Loop))
    if start is None:
        sentence = f"The values were large already at {_place(links[0])}."
        return Growth(stages, (fact("leap", sentence, links[0].op, size=links[0].size),), loops)
    said = []
    if stages[0].input is not None and links[0].size >= _large(evidence):
        said.append(_of_argument(evidence, links[0].element, stages[0].input))
    if leaps[largest[0]] >= max(_LEAST_LEAP, links[0].size if stages[0].input else 0):
        said.append(_of_leap(links[largest[0]], sizes[largest[0]]))
    return Growth(stages, tuple(said), loops)


def _of_leap(link: _Link, before: float) -> Fact:
    old, new = text.number(before), text.number(link.size)
    sentence = f"{link.op and link.op.name} at {_place(link)} took {old} to {new}."
    if isinstance(link.op, Loop):  # the largest thing that went in need not be what it started from
        sentence = (
            f"The loop at {_place(link)} reached {new}, and its body took in nothing above {old}."
        )
    return fact("leap", sentence, link.op, size=link.size)


def _walk(evidence: Evidence) -> tuple[list[_Link], float | None]:
    """The links, oldest first; and the size that fed the oldest. None if it was not reached."""
    lineage = Lineage(Recall(evidence.search, evidence.birth, _MOST_REPLAYS), evidence.birth)
    links, start = list[_Link](), 0.0

    is_named = calls.name_of(evidence) is not None

    def is_inside(op: Op | None) -> bool:
        """The hint speaks of the user's call as a whole, so what happens in it is passed over."""
        return is_named and op is not None and calls.is_in_same_call(op, evidence.op)

    def while_large(step: ElementOp) -> list[Element]:
        nonlocal start
        feeder = None if step.op.record.mixes_bits else lineage.largest_into(step)
        if feeder and (abs(feeder.value) >= _large(evidence) or is_inside(step.op)):
            return [feeder]
        start = float(abs(feeder.value)) if feeder else 0.0
        return []

    with Contained():
        first = lineage.feeder(lineage.of_birth(), "finite")
        walk = (
            lineage.walk(first, while_large, enters_loops=False, most=_MOST_STEPS) if first else ()
        )
        for found in walk:
            if isinstance(found, End) and not found.is_given:
                return links[::-1], None
            if not is_inside(op := None if isinstance(found, End) else found.op):
                links.append(_Link(found.element, op))
    return links[::-1], start


def _large(evidence: Evidence) -> float:
    return 100.0 if float(jnp.finfo(evidence.dtype).max) > 1e5 else 16.0


def _stage(evidence: Evidence, link: _Link) -> GrowthStage:
    atom = link.element.atom
    if link.op is None and isinstance(atom, Var):
        return GrowthStage(input=evidence.path_of(atom), absmax=link.size)
    site = link.op.site if link.op else atom.site  # type: ignore[union-attr]
    frame = site.user_frame or Frame()
    return GrowthStage(
        primitive=link.op.name if link.op else None,
        file=frame.file or None,
        line=frame.line or None,
        scope=site.scope,
        absmax=link.size,
    )


def _place(link: _Link) -> str:
    return describe.place(link.op or link.element.atom)  # type: ignore[arg-type]


def _of_argument(evidence: Evidence, element: Element, path: str) -> Fact:
    """What the argument held, and whether that is an outlier in the data."""
    held = f"{path} came in holding {text.number(element.value)}{facts.at_index(element)}"
    plain = facts.in_argument(f"{held}.", path, element)
    if naming.prefixes(path)[0] not in evidence.replay.roles.batch:
        return plain
    sizes = np.abs(np.asarray(dict(evidence.replay.inputs)[path]).astype(np.complex128))
    usual = float(np.median(sizes[np.isfinite(sizes) & (sizes > 0)]))
    if abs(element.value) < _OUTLIER * usual:
        return plain
    sentence = f"{held}: an outlier, as half of its values are within {text.number(usual)}."
    return fact("outlier", sentence, **plain.claims, usual=usual)
