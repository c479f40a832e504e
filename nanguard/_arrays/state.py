"""For a skip or a rollback: which outputs are the state, and which inputs they replace."""

import collections
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nanguard._arrays import naming
from nanguard._arrays.predicates import as_array, is_inexact, is_key
from nanguard._errors import UsageError, nearest

Structure = tuple[tuple[str, tuple[int, ...], str], ...]  # each leaf's subpath, shape and dtype

_STEP = re.compile(r"""\.\w+|\[(?:'[^']*'|"[^"]*"|[^\]])*\]""")
_RANDOM = re.compile(r"rng|key", re.IGNORECASE)
LOSS_SCALE = re.compile(r"(dynamic|loss)_?scale", re.IGNORECASE)


def match(
    inputs: naming.NamedLeaves, outputs: naming.NamedLeaves, given: Mapping[str, str] | None
) -> dict[str, str]:
    """Map each output leaf of the state to its input leaf."""
    ins, outs = structures(inputs), structures(outputs)
    in_place = {path: path for path, _ in outputs if path in ins and not path.startswith("return")}
    if given is None:
        changed = {prefixes(path)[0] for path in in_place}  # such an argument is not returned too
        others = [leaf for leaf in inputs if prefixes(leaf[0])[0] not in changed]
        # A weakly typed scalar is a setting, such as a learning rate, unless one comes back too.
        comes_back = any(_is_weak(leaf) and path not in in_place for path, leaf in outputs)
        settings = set() if comes_back else {path for path, leaf in others if _is_weak(leaf)}
        subtrees = _infer(structures(others), outs, settings, bool(in_place))
    else:
        subtrees = _check(given, ins, outs)
    changed_leaves = {_identity(*leaf): leaf[0] for leaf in outputs if leaf[0] in in_place}
    returned_too = {p: same for p, x in outputs if (same := changed_leaves.get(_identity(p, x)))}
    return (
        returned_too
        | in_place
        | {out + sub: arg + sub for arg, out in subtrees for sub, _, _ in outs[out]}
    )


def restored(
    pairs: Mapping[str, str], inputs: Mapping[str, Any], outputs: Mapping[str, Any]
) -> dict[str, Any]:
    """The values that a skip puts in place of the outputs, by path.

    PRNG keys and loss scales move on: restoring them would repeat the failure for ever.
    """
    values = {}
    for output, argument in pairs.items():
        new, old = outputs[output], _typed_like(outputs[output], inputs[argument])
        if not _moves_on(output, argument, outputs):
            values[output] = old
        elif is_inexact(new):
            values[output] = jnp.where(jnp.isfinite(new), new, old)
    return values


def held_back(pairs: Mapping[str, str], outputs: Mapping[str, Any]) -> frozenset[str]:
    return frozenset(arg for out, arg in pairs.items() if not _moves_on(out, arg, outputs))


def _typed_like(new: Any, old: Any) -> Any:
    """An input as the step would have returned it: a first state may be made of host values."""
    if isinstance(new, jax.Array) and not (isinstance(old, jax.Array) and old.dtype == new.dtype):
        return jnp.asarray(old, new.dtype)
    return old


def prefixes(path: str) -> list[str]:
    """The paths of the subtrees that hold a leaf, outermost first."""
    return [path[: step.start()] for step in _STEP.finditer(path)] + [path]


def structures(leaves: Iterable[tuple[Any, Any]]) -> dict[str, Structure]:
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
    dtype = as_array(leaf).dtype
    return (
        "float" if is_inexact(leaf) else "int" if jnp.issubdtype(dtype, jnp.integer) else str(dtype)
    )


def _check(
    given: Mapping[str, str], ins: dict[str, Structure], outs: dict[str, Structure]
) -> list[tuple[str, str]]:
    for argument, result in given.items():
        for path, known in ((argument, ins), (result, outs)):
            if path not in known:
                raise UsageError(
                    f"state= names {path!r}, which does not exist. Nearest: {nearest(path, known)}."
                )
        if ins[argument] != outs[result]:
            raise UsageError(f"state= pairs {argument} with {result}, but their structures differ.")
    return list(given.items())


def _infer(
    ins: dict[str, Structure], outs: dict[str, Structure], settings: set[str], in_place: bool
) -> list[tuple[str, str]]:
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
        raise UsageError(
            "nanguard found no result with the structure of an argument, so it has no state "
            "to restore. Return the state, or name it: state={'<argument>': 'return[0]'}."
        )
    several = any(len(arguments[s]) > 1 or len(found) > 1 for s, found in results.items())
    might_be_loss = (len(pairs) > 1 or in_place) and (("", (), "float"),) in results
    if several or might_be_loss:
        raise UsageError(
            "nanguard cannot tell which results are the state. Check this guess, remove "
            f"what is not state, and pass it: state={dict(pairs)!r}"
        )
    return pairs


def _identity(path: str, leaf: Any) -> tuple[int, str]:
    """Python may share one object among equal numbers, so those need the same key too."""
    is_array = isinstance(leaf, jax.Array | np.ndarray)
    return id(leaf), "" if is_array else path.removeprefix(prefixes(path)[-2:][0])


def _covered(path: str, subtrees: set[str]) -> bool:
    return not subtrees.isdisjoint(prefixes(path))


def _is_weak(leaf: Any) -> bool:
    is_float = is_inexact(leaf) and not isinstance(leaf, np.ndarray | np.generic)
    return is_float and not np.shape(leaf) and jax.typeof(leaf).weak_type


def _moves_on(output: str, argument: str, leaves: Mapping[str, Any]) -> bool:
    leaf = as_array(leaves[output])
    if is_key(leaf):
        return True
    if leaf.dtype == np.uint32 and (leaf.shape[-1:] == (2,) or _RANDOM.search(argument)):
        return True
    parent = prefixes(output)[-2:][0]
    is_scale = LOSS_SCALE.search(argument) or f"{parent}.fin_steps" in leaves
    return bool(is_scale) and not leaf.shape
