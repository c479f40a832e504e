"""Pairs a step's results with the arguments that they replace, by their structure."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from nanguard._arrays import naming
from nanguard._arrays.naming import prefixes
from nanguard._arrays.predicates import as_array, is_discrete, is_inexact
from nanguard._errors import nearest

Structure = tuple[tuple[str, tuple[int, ...], str], ...]  # each leaf's subpath, shape and dtype
Structures = dict[str, Structure]  # by the path of each subtree

_ONE_FLOAT = (("", (), "float"),)


class Match(NamedTuple):
    """For each output leaf of the state, its input leaf; and why that is only a guess, if it is."""

    pairs: dict[str, str]
    doubt: str | None


def match(
    inputs: naming.NamedLeaves,
    outputs: naming.NamedLeaves,
    ins: Structures,
    outs: Structures,
    given: Mapping[str, str] | None,
) -> Match:
    """`ins` and `outs` are the `structures` of the leaves, and `given` is the user's `state=`."""
    in_place = {path: path for path, _ in outputs if path in ins and not path.startswith("return")}
    if given is None:
        changed = {prefixes(path)[0] for path in in_place}  # such an argument is not returned too
        others = {path: x for path, x in ins.items() if prefixes(path)[0] not in changed}
        # A weakly typed scalar is a setting, such as a learning rate, unless one comes back too.
        comes_back = any(_is_weak(leaf) and path not in in_place for path, leaf in outputs)
        settings = set() if comes_back else {path for path, leaf in inputs if _is_weak(leaf)}
        subtrees, doubt = _infer(others, outs, settings, bool(in_place))
    else:
        doubt = _mistake_in(given, ins, outs)
        subtrees = [] if doubt else list(given.items())
    changed_leaves = {_identity(*leaf): leaf[0] for leaf in outputs if leaf[0] in in_place}
    returned_too = {p: same for p, x in outputs if (same := changed_leaves.get(_identity(p, x)))}
    returned = {out + sub: arg + sub for arg, out in subtrees for sub, _, _ in outs[out]}
    return Match(returned_too | in_place | returned, doubt)


def structures(leaves: Iterable[tuple[Any, Any]]) -> Structures:
    found = collections.defaultdict(list)
    for path, leaf in leaves:
        if as_array(leaf) is None:
            continue
        shape = tuple(np.shape(leaf))
        for prefix in prefixes(path):
            found[prefix].append((path[len(prefix) :], shape, _kind(leaf)))
    return {prefix: tuple(structure) for prefix, structure in found.items()}


def _kind(leaf: Any) -> str:
    """Width is left out: a state may start as Python numbers, or in float64 on the host."""
    if is_inexact(leaf):
        return "float"
    dtype = as_array(leaf).dtype
    return "int" if is_discrete(leaf) and dtype != np.bool_ else str(dtype)


def _mistake_in(given: Mapping[str, str], ins: Structures, outs: Structures) -> str | None:
    for argument, result in given.items():
        for path, known in ((argument, ins), (result, outs)):
            if path not in known:
                choices = nearest(path, known)
                return f"state= names {path!r}, which does not exist. Nearest: {choices}."
        if ins[argument] != outs[result]:
            return f"state= pairs {argument} with {result}, but their structures differ."
    return None


def _infer(
    ins: Structures, outs: Structures, settings: set[str], in_place: bool
) -> tuple[list[tuple[str, str]], str | None]:
    arguments: dict[Structure, list[str]] = collections.defaultdict(list)
    for prefix, structure in ins.items():
        is_outermost = all(ins[outer] != structure for outer in prefixes(prefix)[:-1])
        if is_outermost:
            arguments[structure].append(prefix)
    results: dict[Structure, list[str]] = collections.defaultdict(list)
    taken: set[str] = set()
    around_taken: set[str] = set()
    whole = {structure for prefix, structure in ins.items() if len(prefixes(prefix)) == 1}
    for wanted in (whole, set(ins.values())):  # whole arguments first, then their parts
        used = {arg for structure in results for arg in arguments[structure]}
        for prefix, structure in outs.items():
            overlaps = prefix in around_taken or _covered(prefix, taken)
            if overlaps or structure not in wanted or not prefix.startswith("return"):
                continue
            free = [a for a in arguments[structure] if not _covered(a, used)]
            if wanted is whole:
                free = [a for a in free if len(prefixes(a)) == 1]
            if free := [a for a in free if a not in settings or len(ins) == 1]:
                arguments[structure] = free
                results[structure].append(prefix)
                taken.add(prefix)
                around_taken.update(prefixes(prefix))
    pairs = [
        pair for s, found in results.items() for pair in zip(arguments[s], found, strict=False)
    ]
    if not (pairs or in_place):
        return pairs, (
            "nanguard found no result with the structure of an argument, so it has no state "
            "to restore. Return the state, or name it: state={'<argument>': 'return[0]'}."
        )
    several = any(len(arguments[s]) > 1 or len(found) > 1 for s, found in results.items())
    maybe_losses = results.get(_ONE_FLOAT, []) if len(pairs) > 1 or in_place else []
    if several or maybe_losses:
        return [pair for pair in pairs if pair[1] not in maybe_losses], (
            "nanguard cannot tell which results are the state. Check this guess, remove "
            f"what is not state, and pass it: state={dict(pairs)!r}"
        )
    return pairs, None


def _identity(path: str, leaf: Any) -> tuple[int, str]:
    """Python may share one object among equal numbers, so those need the same key too."""
    is_array = isinstance(leaf, jax.Array | np.ndarray)
    return id(leaf), "" if is_array else path.removeprefix(prefixes(path)[-2:][0])


def _covered(path: str, subtrees: set[str]) -> bool:
    return not subtrees.isdisjoint(prefixes(path))


def _is_weak(leaf: Any) -> bool:
    is_float = is_inexact(leaf) and not isinstance(leaf, np.ndarray | np.generic)
    return (
        is_float
        and not np.shape(leaf)
        and getattr(leaf, "weak_type", isinstance(leaf, float | complex))
    )
