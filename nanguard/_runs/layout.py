"""Which of a call's leaves identify its state."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

import jax
import numpy as np

from nanguard._arrays.picking import Picker, picker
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
        pick_inputs: Gives the state among a call's leaves, and `pick_outputs` among its outputs.
        pick_sampled: Gives the `sampled` leaves of a state, and then its `scalars`.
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
    pick_inputs: Picker
    pick_outputs: Picker
    pick_sampled: Picker

    @classmethod
    def of(cls, roles: Roles, leaves: Sequence[Any], only: Set[str] | None = None) -> Layout | None:
        """None if the function has no state among its arguments. `only` names a part of it."""
        inputs = dict(zip(roles.inputs, range(len(leaves)), strict=False))
        wanted = inputs.keys() & (roles.weights | roles.integers if only is None else only)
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
            pick_inputs=picker([inputs[path] for path in pairs]),
            pick_sampled=picker(sampled + scalars),
            pick_outputs=picker([outputs[path] for path in pairs.values()]),
        )

    def ends(self, roles: Roles, leaves: Sequence[Any], outputs: Sequence[Any]) -> Layout:
        """A large state's first and last arrays, of those that this call has made anew."""
        given, returned = self.pick_inputs(leaves), self.pick_outputs(outputs)
        new = [
            roles.state[self.paths[i]] for i in sorted(self.arrays) if given[i] is not returned[i]
        ]
        return (len(new) > _MOST_SAMPLED and Layout.of(roles, leaves, {new[0], new[-1]})) or self

    def state_among(self, leaves: Sequence[Any]) -> list[Any] | None:
        return [leaves[i] for i in self.inputs] if len(leaves) == self.leaf_count else None

    def held(self, state: Sequence[Any]) -> Sample:
        """A sample that is yet to be taken."""
        return Sample(self.pick_sampled(state), self.shapes)

    def sample(self, state: Sequence[Any]) -> Sample | None:
        """None if these are leaves of another model, or are gone."""
        fits = tuple(getattr(state[i], "shape", ()) for i in self.sampled) == self.shapes
        return self.held(state).taken() if fits else None
