"""The number of each call: counted, or read from its arguments as `step=` says."""

from collections.abc import Sequence
from typing import Any

import jax

from nanguard._arrays.predicates import copy_of, is_deleted, is_one_number
from nanguard._roles import Roles
from nanguard._runners.call import Call


class StepLeaf:
    """Reads the leaf that `step=` names. A call may donate it, so it is copied beforehand."""

    def __init__(self) -> None:
        self._roles: Roles | None = None
        self._leaf_count, self._position = -1, -1

    def copies(self, leaves: Sequence[Any]) -> dict[int, Any]:
        """By position. Leaves get their names from a call, so before the first any might be it."""
        if len(leaves) == self._leaf_count:
            positions = [self._position] if self._position >= 0 else []
        else:
            sizes = range(jax.local_device_count() + 1)
            positions = [i for i, x in enumerate(leaves) if any(is_one_number(x, n) for n in sizes)]
        return {i: _copy(leaves[i]) for i in positions}

    def number(self, call: Call, leaves: Sequence[Any], copies: dict[int, Any], count: int) -> Any:
        """The `count` of calls, if this function has no such leaf."""
        path = call.options.step
        if call.roles is not self._roles:
            position = call.roles.inputs.index(path) if isinstance(path, str) else -1
            self._roles, self._leaf_count, self._position = call.roles, len(leaves), position
        if (position := self._position) < 0:
            return count
        return copies[position] if position in copies else _copy(leaves[position])


def _copy(leaf: Any) -> Any:
    return None if is_deleted(leaf) else leaf[...] if type(leaf) is jax.Ref else copy_of(leaf)
