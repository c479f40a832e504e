"""Which of a model's layers an operation belongs to, where all of them share one line of code.

Layers show as names that differ only in a number: `layers[2]['w']`, or the scope `block_2/mlp`. Or
they are the iterations of a `scan` over stacked weights.
"""

import bisect
import collections
import functools
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nanguard._arrays import naming
from nanguard._program.ir import Atom, Loop, Op, Program, Var

_NUMBER = re.compile(r"\d+")


class Layers:
    """The layers of one program. It also answers for the operations of that program's slices."""

    def __init__(self, program: Program, input_paths: Sequence[str]) -> None:
        self._arguments: dict[Atom, str] = {}  # the values that are only an argument, moved or cast
        self._renumbered: set[Atom] = set()  # those whose rows are no longer the argument's
        self._places: dict[Var, tuple[Program, Op]] = {}
        self._repeats = functools.cache(self._find_repeats)
        self.scanned_by = functools.cache(self._scanned_by)
        self._follow(program, dict(zip(program.inputs, input_paths, strict=True)))
        numbered = _numbered({path: naming.prefixes(path) for path in input_paths})
        self._of_path = {path: x for path, x in numbered.items() if not x.isidentifier()}
        stacks = self._feeding_each_other(program)
        self._of_path = {path: x for path, x in self._of_path.items() if _family(x) in stacks}
        scopes = {op.site.scopes for op in program.walk()}
        self._of_scope = _numbered(
            {"/".join(x): list(itertools.accumulate(x, "{}/{}".format)) for x in scopes}
        )

    def of(self, path: Sequence[Op | Var | int]) -> str | None:
        """`path` leads to the operation: each loop around it, followed by its iteration."""
        for step, count in itertools.pairwise(path):
            if isinstance(step, Loop) and (weights := self.scanned_by(step)):
                rows = step.inputs[step.body_consts + step.carried :]
                is_sure = self._renumbered.isdisjoint(rows)
                return f"{weights}[{step.position(count)}]" if is_sure else None
        ops = [step for step in reversed(path) if isinstance(step, Op)]
        by_weights = (self._by_weights(*place) for op in ops if (place := self._place_of(op)))
        by_scope = self._of_scope.get(ops[0].site.scope) if ops else None
        return by_scope or next(filter(None, by_weights), None)

    def _scanned_by(self, loop: Loop) -> str | None:
        """The stacked weights that a scan multiplies its carry by, if it does: their subtree.

        A scan that takes a gradient does that too, but with batches.
        """
        if not (place := self._place_of(loop)) or not isinstance(whole := place[1], Loop):
            return None
        first_row, body = whole.body_consts + whole.carried, whole.body
        if any(op.site.on_cotangents for op in body.walk()) and not whole.site.on_cotangents:
            return None
        rows = {self._arguments[var] for var in body.inputs[first_row:] if var in self._arguments}
        carried, weights = set[Atom](body.inputs[whole.body_consts : first_row]), []
        for op in body.ops:
            if not carried.isdisjoint(op.inputs):
                carried.update(op.outputs)
                if op.record.family == "contraction":
                    weights += [x for x in map(self._arguments.get, op.inputs) if x in rows]
        levels = zip(*(naming.prefixes(path) for path in weights if path), strict=False)
        shared = [level[0] for level in levels if len(set(level)) == 1]
        return shared[-1] if shared else next(iter(weights), None)

    def _place_of(self, op: Op) -> tuple[Program, Op] | None:
        return next(filter(None, map(self._places.get, op.outputs)), None)

    def _follow(self, program: Program, given: Mapping[Var, str]) -> None:
        self._arguments.update(given.items())
        for op in program.ops:
            self._places |= dict.fromkeys(op.outputs, (program, op))
            is_copy = op.record.family in ("copy", "move") or op.name == "convert_element_type"
            if is_copy and len(op.inputs) == 1 and op.inputs[0] in self._arguments:
                self._arguments |= dict.fromkeys(op.outputs, self._arguments[op.inputs[0]])
                if op.inputs[0] in self._renumbered or _renumbers(op):
                    self._renumbered.update(op.outputs)
            for inner in [op.body] if isinstance(op, Loop) else op.programs:
                pairs = list(zip(reversed(inner.inputs), reversed(op.inputs), strict=False))
                self._renumbered.update(x for x, y in pairs if y in self._renumbered)
                if isinstance(op, Loop):  # a scan inside would number the rows of one row
                    self._renumbered.update(inner.inputs[op.body_consts + op.carried :])
                given = {x: self._arguments[y] for x, y in pairs if y in self._arguments}
                self._follow(inner, given)

    def _feeding_each_other(self, program: Program) -> set[str]:
        """The families in which one member works on another's result. Batches in a list do not."""
        found: set[str] = set()
        upstream: dict[Atom, frozenset[str]] = {}
        for op in program.ops:
            found.update(*map(self._feeding_each_other, op.programs))
            before = frozenset[str]().union(*(upstream.get(atom, ()) for atom in op.inputs))
            if layer := self._layer_read_by(op):
                found |= {_family(layer)} & set(map(_family, before - {layer}))
                before |= {layer}
            upstream |= dict.fromkeys(op.outputs, before)
        return found

    def _layer_read_by(self, op: Op) -> str | None:
        layers = {self._of_path.get(self._arguments.get(atom, "")) for atom in op.inputs} - {None}
        return layers.pop() if len(layers) == 1 else None

    def _by_weights(self, program: Program, op: Op) -> str | None:
        """A Python loop repeats its call stacks. Find one that reads each layer's weights."""
        if op.record.family == "contraction" and (layer := self._layer_read_by(op)):
            return layer
        repeats, candidates = self._repeats(program, op.site.on_cotangents, op.site.recomputed)
        own = repeats[op.site.calls, op.name]
        for calls, readers in sorted(candidates, key=lambda x: -_shared(x[0], op.site.calls)):
            places, here = list(readers), next(i for i in own if program.ops[i] is op)
            if here in readers:
                return readers[here]
            if len({bisect.bisect(places, position) for position in own}) > 1:  # they take turns
                # Which comes first within a layer shows where their call stacks part.
                depth = _shared(calls, op.site.calls) + 1
                if depth > min(len(calls), len(op.site.calls)):
                    continue
                (code, theirs), (same, ours) = calls[-depth], op.site.calls[-depth]
                i = bisect.bisect(places, here) - ((ours > theirs) != op.site.on_cotangents)
                return readers[places[i]] if code is same and 0 <= i < len(places) else None
        return None

    def _find_repeats(
        self, program: Program, *phase: bool
    ) -> tuple[Mapping[Any, list[int]], list[tuple[Any, dict[int, str]]]]:
        """Where each call stack recurs in one pass; and the stacks that read several layers."""
        repeats = collections.defaultdict(list)
        for position, x in enumerate(program.ops):
            if (x.site.on_cotangents, x.site.recomputed) == phase:
                repeats[x.site.calls, x.name].append(position)
        return repeats, [
            (calls, readers)
            for (calls, _), positions in repeats.items()
            if len(set((readers := self._readers(program.ops, positions)).values())) > 1
        ]

    def _readers(self, ops: Sequence[Op], positions: Iterable[int]) -> dict[int, str]:
        return {i: layer for i in positions if (layer := self._layer_read_by(ops[i]))}


@functools.lru_cache(maxsize=4096)
def _family(name: str) -> str:
    return _NUMBER.sub("", name)


def _renumbers(op: Op) -> bool:
    """A transpose does not: it brings the layers' axis to the front."""
    rows = {atom.aval.shape[:1] for atom in (*op.inputs, *op.outputs)}
    return op.name == "rev" or (op.name != "transpose" and len(rows) > 1)


def _shared(calls: Sequence[object], others: Sequence[object]) -> int:
    """How many outer frames two call stacks have in common."""
    pairs = zip(reversed(calls), reversed(others), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _numbered(prefixes: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """For the names that differ only in numbers: the first prefix in which each differs."""
    families = collections.defaultdict(list)
    for name in prefixes:
        families[_family(name)].append(name)
    layers: dict[str, str] = {}
    for names in families.values():
        levels = zip(*(prefixes[name] for name in names), strict=False)
        layers.update(zip(names, next((x for x in levels if len(set(x)) > 1), ()), strict=False))
    return layers
