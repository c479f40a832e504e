"""Under the switch nobody can pass `allow_inf` or `state`, so the guard learns them."""

import dataclasses
import weakref
from typing import Any

import jax

from nanguard._arrays.predicates import is_on_device
from nanguard._diagnosis import investigate
from nanguard._failure import Failure
from nanguard._options import Options
from nanguard._runners.call import Call

_CALLS_TO_DECIDE = 2
_MOST_CALLS = 16


def with_inf_on_purpose(options: Options, failure: Failure, step: int | None) -> Options:
    """The options, with Inf allowed in the bad leaves where no arithmetic made it."""
    legal: list[str] = []
    for array in filter(options.selection.is_violated_by, failure.arrays):
        if not array.nan:
            legal += (paths := investigate.inf_on_purpose(failure, array, options))
            if not paths:
                break
    if not legal or options.allow_inf is True:
        return options
    message = f"{', '.join(legal[:3])} of {options.name} holds an Inf that no arithmetic made. "
    message += "It is screened for NaN only from now on."
    options.emit("nanguard.warning", message, step=step, kind="inf_allowed", leaves=legal)
    return dataclasses.replace(options, allow_inf=(*(options.allow_inf or ()), *legal))


class Feedback:
    """State comes back as an argument of the next call. Gradients have its shape, and do not.

    A skip must not hand back the weights in place of those.
    """

    def __init__(self) -> None:
        self._results: list[weakref.ref[Any]] = []
        self._misses = 0
        self._was_seen = False

    @property
    def is_absent(self) -> bool:
        return not self._was_seen and self._misses >= _CALLS_TO_DECIDE

    @property
    def is_possible(self) -> bool:
        return self._was_seen or not self._misses

    def note(self, call: Call) -> None:
        if self._was_seen or self._misses >= _MOST_CALLS:
            return
        given = {id(leaf) for _, leaf in call.given()}
        changes_in_place = any(not path.startswith("return") for path, _ in call.checked)
        came_back = any(id(result()) in given for result in self._results)
        self._was_seen = changes_in_place or came_back or call.has_donated()
        self._misses += bool(self._results)
        self._results = [weakref.ref(x) for x in jax.tree.leaves(call.result) if is_on_device(x)]
