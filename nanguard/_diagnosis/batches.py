"""The leaves of the batch, and the same batch with other rows."""

from typing import Any

import jax
import numpy as np

from nanguard._arrays import naming
from nanguard._arrays.predicates import is_key
from nanguard._failure import Replay

_ROWS_NAMED = 8


def arguments(inputs: naming.NamedLeaves) -> dict[str, naming.NamedLeaves]:
    found: dict[str, naming.NamedLeaves] = {}
    for path, leaf in inputs:
        if hasattr(leaf, "shape"):
            found.setdefault(naming.prefixes(path)[0], []).append((path, leaf))
    return found


def leaves(replay: Replay) -> naming.NamedLeaves:
    given = arguments(replay.inputs)
    return [leaf for name in given if name in replay.roles.batch for leaf in given[name]]


def leaves_with_rows(replay: Replay, size: int) -> naming.NamedLeaves:
    """The leaves of each argument that has `size` rows throughout, and is not the step's state."""
    given = arguments(replay.inputs)
    fitting = [
        name
        for name, argument in given.items()
        if {leaf.shape[0] for _, leaf in argument if leaf.shape} == {size}
    ]
    data = [name for name in fitting if name in replay.roles.batch]
    if not data and len(fitting) == 1:  # the step only maps its batch to something of its shape
        data = fitting
    batch = [(path, leaf) for name in data for path, leaf in given[name] if leaf.shape]
    # Plain vectors are examples only if there is something else that they are fed to.
    has_model = any(x.shape for name in given if name not in data for _, x in given[name])
    return batch if has_model or any(leaf.ndim > 1 for _, leaf in batch) else []


def with_rows(batch: naming.NamedLeaves, rows: np.ndarray) -> dict[str, Any]:
    """With the shapes unchanged, nothing is compiled again."""

    def like(leaf: Any) -> Any:
        values = np.asarray(leaf)[rows]
        is_placed = getattr(leaf, "committed", False)
        return jax.device_put(values, leaf.sharding) if is_placed else values

    return {path: like(leaf) for path, leaf in batch}


def listed(replay: Replay, changed: naming.NamedLeaves, rows: list[int]) -> str:
    """They are the batch's rows only if nothing else could be the batch. Else they are named."""
    words = [str(row) for row in rows[:_ROWS_NAMED]]
    if len(rows) > _ROWS_NAMED:
        words.append(f"{len(rows) - _ROWS_NAMED} more")
    which = f"rows {', '.join(words[:-1])} and {words[-1]}" if words[1:] else f"row {words[0]}"
    names = arguments(changed).keys()
    data = [(path, x) for path, x in leaves(replay) if x.shape and not is_key(x)]
    return f"batch {which}" if names == arguments(data).keys() else f"{which} of {', '.join(names)}"
