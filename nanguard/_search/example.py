"""The user's healthy call: its program, and the leaves that the search may change."""

import contextlib
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nanguard._arrays import naming
from nanguard._arrays.predicates import is_deleted, is_key, placed_like
from nanguard._errors import CannotReplay, Inputs, UsageError, nearest
from nanguard._program import capture
from nanguard._program.trace import Trace
from nanguard._search import domain
from nanguard._search.domain import Point


class Example:
    """
    Attributes:
        inputs: The program's, on their devices.
    """

    def __init__(self, fn: Callable[..., Any], arguments: Inputs, within: Any, fixed: Any) -> None:
        self._fn, self._arguments = fn, arguments
        self._given = dict(naming.argument_leaves(fn, *arguments))
        if deleted := [path for path, x in self._given.items() if is_deleted(x)]:
            raise UsageError(f"{deleted[0]} has been donated. Give the search a live example.")
        bounds = {path: x for glob, x in _ranges(within) for path in self._named("within", glob)}
        left_alone = {path for glob in _globs(fixed) for path in self._named("fixed", glob)}
        self.trace, traced = self._traced([x for x in self._given if x not in left_alone], bounds)
        values = self.trace.input_values(list(traced.values()))
        self.inputs = [x if is_key(x) else jnp.asarray(x, jnp.result_type(x)) for x in values]
        self.leaves = [
            domain.leaf_for(path, i, np.asarray(self.inputs[i]), bounds.get(path))
            for i, (path, x) in enumerate(traced.items())
            if path not in left_alone and not (is_key(x) or isinstance(x, jax.Ref)) and x.size
        ]
        if not self.leaves:
            raise UsageError("No argument is left to search. Pass arrays or floats, and fix fewer.")

    def _named(self, option: str, glob: str) -> list[str]:
        if not (globs := naming.meanings(glob, list(self._given))):
            raise UsageError(
                f"{option}={glob!r} matches no argument. Nearest: {nearest(glob, self._given)}."
            )
        return [path for path in self._given if naming.matches(path, globs)]

    def _traced(self, free: list[str], bounded: Mapping[str, Any]) -> tuple[Trace, dict[str, Any]]:
        """A Python float is searched, unless the function needs its value while it is traced.

        An int is likely a size or an axis, so it is searched only if it is given a range.
        """

        def with_arrays(paths: Sequence[str]) -> tuple[Trace, dict[str, Any]]:
            arrays = {path: jnp.asarray(self._given[path]) for path in paths}
            arguments = naming.with_argument_leaves(self._fn, *self._arguments, arrays)
            return capture.capture(self._fn, arguments), dict(
                capture.traced_inputs(self._fn, arguments)
            )

        def can_trace(path: str) -> bool:
            with contextlib.suppress(CannotReplay):
                return bool(with_arrays([path]))
            if path in bounded and with_arrays([]):
                raise UsageError(
                    f"within names {path}, which the function needs as a static value."
                )
            return False

        kinds = {path: float | np.number | (int if path in bounded else float) for path in free}
        scalars = [path for path in free if isinstance(self._given[path], kinds[path])]
        with contextlib.suppress(CannotReplay):
            return with_arrays(scalars)
        return with_arrays(list(filter(can_trace, scalars)))

    def arguments_at(self, point: Point) -> Inputs:
        """Each leaf is of the kind that the user gave, and in the same place."""
        changed = {leaf.path: _like(self._given[leaf.path], x) for leaf, x in point.items()}
        return naming.with_argument_leaves(self._fn, *self._arguments, changed)


def _like(original: Any, x: np.ndarray) -> Any:
    if isinstance(original, np.ndarray):
        return x.astype(original.dtype)
    if not isinstance(original, jax.Array):
        return type(original)(x)
    if original.weak_type and not x.ndim:  # type: ignore[attr-defined]
        return jnp.asarray(x.astype(original.dtype).item())
    return jax.device_put(placed_like(original, x.astype(original.dtype)))


def _globs(fixed: Any) -> list[str]:
    globs = list(fixed) if isinstance(fixed, list | tuple | set | frozenset) else [fixed]
    if fixed is not None and not all(isinstance(x, str) for x in globs):
        raise UsageError(f'fixed must name leaves, as in fixed=["params"]. Got {fixed!r}.')
    return [x for x in globs if x is not None]


def _ranges(within: Any) -> list[tuple[str, tuple[float, float]]]:
    form = 'as in within={"x": (0, 1)}'
    if not isinstance(within, Mapping | None):
        raise UsageError(f"within must be a dict of ranges, {form}. Got {within!r}.")
    for glob, pair in (within or {}).items():
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2 and all(map(_is_number, pair))
        if not (isinstance(glob, str) and is_pair and pair[0] <= pair[1]):
            raise UsageError(
                f"within needs a name and (low, high), {form}. Got {glob!r}: {pair!r}."
            )
    return [(glob, (float(low), float(high))) for glob, (low, high) in (within or {}).items()]


def _is_number(x: Any) -> bool:
    return isinstance(x, numbers.Real) or getattr(x, "shape", None) == ()
