"""Which of a call's leaves identify its state."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from nanguard._roles import Roles
from nanguard._runs.samples import Sample

_MOST_SAMPLED, _MOST_SCALARS = 16, 8  # leaves
_MOST_BYTES_HELD = 64 << 20


class Layout(NamedTuple):
    """Where the leaves that identify a state stand, in calls of one signature.

    Attributes:
        leaf_count: How many leaves the arguments have.
        inputs: Their positions among those, and `outputs` among the call's outputs.
        paths: Their paths as outputs.
        arrays: Which of them are floats, and more than a scalar.
        sampled: Which of those are compared by value, and their `shapes`.
        scalars: Some of the others, integer arrays among them, which are compared exactly.
        is_small: Whether it costs little to keep the sampled ones alive.
        is_mutable: Whether any is a Ref or a numpy array, whose identity says nothing of its value.
    """

    leaf_count: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    paths: tuple[str, ...]
    arrays: frozenset[int]
    sampled: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]
    scalars: tuple[int, ...]
    is_small: bool
    is_mutable: bool

    @classmethod
    def of(cls, roles: Roles, leaves: Sequence[Any]) -> Layout | None:
        """None if the function has no state among its arguments."""
        inputs = dict(zip(roles.inputs, range(len(leaves)), strict=False))
        wanted = inputs.keys() & (roles.weights | roles.integers)
        pairs = {arg: out for out, arg in roles.state.items() if arg in wanted}
        floats = [i for i, path in enumerate(pairs) if path in roles.weights]
        if not floats or len(roles.inputs) < len(leaves):
            return None
        outputs = {path: i for i, path in enumerate(roles.outputs)}
        state = [leaves[inputs[path]] for path in pairs]
        shapes = [getattr(leaf, "shape", ()) for leaf in state]
        arrays = [i for i in floats if math.prod(shapes[i]) > 1] or floats
        spread = np.linspace(0, len(arrays) - 1, min(len(arrays), _MOST_SAMPLED))
        sampled = tuple(arrays[round(place)] for place in spread)
        others = (i for i in sorted({*range(len(state))} - {*arrays}) if math.prod(shapes[i]))
        scalars = tuple(itertools.islice(others, _MOST_SCALARS))
        in_place = (leaves[inputs[arg]] for arg, out in pairs.items() if arg == out)
        return cls(
            leaf_count=len(leaves),
            inputs=tuple(inputs[path] for path in pairs),
            outputs=tuple(outputs[path] for path in pairs.values()),
            paths=tuple(pairs.values()),
            arrays=frozenset(arrays),
            sampled=sampled,
            shapes=tuple(shapes[i] for i in sampled),
            scalars=scalars,
            is_small=sum(getattr(state[i], "nbytes", 0) for i in sampled + scalars)
            <= _MOST_BYTES_HELD,
            is_mutable=any(type(leaf) in (jax.Ref, np.ndarray) for leaf in in_place),
        )

    def state_among(self, leaves: Sequence[Any]) -> list[Any] | None:
        return [leaves[i] for i in self.inputs] if len(leaves) == self.leaf_count else None

    def held(self, state: Sequence[Any]) -> Sample:
        """A sample that is yet to be taken."""
        return Sample([state[i] for i in self.sampled + self.scalars], self.shapes)

    def sample(self, state: Sequence[Any]) -> Sample | None:
        """None if these are leaves of another model, or are gone."""
        fits = tuple(getattr(state[i], "shape", ()) for i in self.sampled) == self.shapes
        return self.held(state).taken() if fits else None
