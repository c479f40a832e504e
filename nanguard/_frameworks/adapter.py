"""What every adapter has."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nanguard._arrays import naming
from nanguard._errors import Inputs

# A call's result, and the user's names for its traced leaves and for the result's. None stands for
# a leaf that the user never sees.
Named = tuple[Any, Sequence[str], Sequence[str | None]]


class Adapter:
    """How to guard a framework's jit, such as `nnx.jit`.

    Such a jit is a wrapper around a `jax.jit`, and the guard takes that one's place. Its arguments
    are then the framework's own, so the adapter gives their leaves the user's names.
    """

    module: str  # defines the wrapper, and the function that it hands to `jax.jit`
    jit_attribute: str  # the wrapper's attribute that holds the `jax.jit`

    def function_for(self, clone: object, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function that a copy of the wrapper must jit, given the original's."""
        return function

    def call_and_name(self, function: Any, given: Inputs, traced: Inputs) -> Named:
        """Call `function` with the `given` arguments. `traced` has None for the static ones."""
        raise NotImplementedError

    def put_back(self, function: Any, inputs: Mapping[str, Any]) -> None:
        """After a failure, give objects that are not among the arguments their last good state."""


def names_by_identity(leaves: Sequence[Any], named: naming.NamedLeaves, root: str) -> list[str]:
    """Name tracers by where the user's function saw them; one seen twice gets each name in turn."""
    names = collections.defaultdict(list)
    for path, leaf in reversed(named):
        names[id(leaf)].append(path)
    return [
        names[id(leaf)].pop() if names[id(leaf)] else f"{root}<leaf {position}>"
        for position, leaf in enumerate(leaves)
    ]
