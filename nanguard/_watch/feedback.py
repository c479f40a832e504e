"""Under the switch, tells a training step from a function that only looks like one."""

import weakref
from typing import Any

import jax

from nanguard._arrays.predicates import is_on_device
from nanguard._runners.call import Call

_CALLS_TO_DECIDE = 2
_MOST_CALLS = 16


class Feedback:
    """State comes back as an argument of the next call. Gradients have its shape, and do not.

    A skip must not hand back the weights in place of those, and nobody can pass `state=` here.
    """

    def __init__(self) -> None:
        self._results: list[weakref.ref[Any]] = []
        self._misses = 0
        self._was_seen = False

    @property
    def is_absent(self) -> bool:
        return not self._was_seen and self._misses >= _CALLS_TO_DECIDE

    def note(self, call: Call) -> None:
        if self._was_seen or self._misses >= _MOST_CALLS:
            return
        given = {id(leaf) for _, leaf in call.given()}
        changes_in_place = any(not path.startswith("return") for path, _ in call.checked)
        came_back = any(id(result()) in given for result in self._results)
        self._was_seen = changes_in_place or came_back or call.has_donated()
        self._misses += bool(self._results)
        self._results = [weakref.ref(x) for x in jax.tree.leaves(call.result) if is_on_device(x)]
