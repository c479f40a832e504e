"""Under the switch nobody can pass `allow_inf`, `ignore` or `state`, so the guard learns them."""

import dataclasses
import sys
import weakref
from collections.abc import Collection
from typing import Any

import jax

from nanguard._arrays import naming, state
from nanguard._arrays.predicates import is_on_device
from nanguard._diagnosis import investigate
from nanguard._failure import Failure
from nanguard._options import Options
from nanguard._program import source_lines
from nanguard._runners.call import Call
from nanguard._trouble import Contained

_CALLS_TO_DECIDE = 2
_MOST_CALLS = 16


def with_inf_on_purpose(
    options: Options, failure: Failure, step: int | None, were_finite: Collection[str]
) -> Options:
    """The options, with Inf allowed in the bad leaves where no arithmetic made it.

    Not in one that was finite before: libraries write Inf to mean "failed".
    """
    legal: list[str] = []
    for array in filter(options.selection.is_violated_by, failure.arrays):
        if not (array.nan or array.path in were_finite):
            legal += (paths := investigate.inf_on_purpose(failure, array, options))
            if not paths:
                break
    if not legal or options.allow_inf is True:
        return options
    message = f"{', '.join(legal[:3])} of {options.name} holds an Inf that no arithmetic made. "
    message += "It is screened for NaN only from now on."
    options.emit("nanguard.warning", message, step=step, kind="inf_allowed", leaves=legal)
    return dataclasses.replace(options, allow_inf=(*(options.allow_inf or ()), *legal))


class Rejections:
    """Results that tell of work which a library has thrown away, while the state stayed finite.

    These are a sampler's `info` about a rejected proposal, and metrics such as the gradient norm of
    a step that a dynamic loss scale skipped.
    """

    def __init__(self, call: Call) -> None:
        self._infos: list[str] = []
        self._has_loss_scale = any(state.LOSS_SCALE.search(path) for path, _ in call.checked)
        with Contained(expected=Exception):  # a plain function may return anything
            for keys, node in jax.tree.leaves_with_path(call.result, self._is_info):
                if self._is_info(node):
                    self._infos.append("return" + jax.tree_util.keystr(keys))

    def _is_info(self, node: object) -> bool:
        cls = type(node)
        self._has_loss_scale |= bool(state.LOSS_SCALE.search(cls.__name__))
        file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
        return cls.__name__.endswith("Info") and source_lines.is_installed_file(file)

    def ignored(self, options: Options, failure: Failure, step: int | None) -> Options:
        """The options without those leaves, if they are the only bad ones."""
        paths = [array.path for array in failure.arrays]
        are_metrics = all(not a.shape and "loss" not in a.path.lower() for a in failure.arrays)
        if paths and all(naming.matches(path, self._infos) for path in paths):
            paths, what = self._infos, "a proposal that was rejected"
        elif (
            paths
            and are_metrics
            and self._has_loss_scale
            and investigate.is_overflow_in_gradient(failure, options)
        ):
            what = "a step that the loss scale skipped"
        else:
            return options
        message = f"{', '.join(paths[:3])} of {options.name} holds NaN or Inf from {what}. "
        message += "It is not checked from now on."
        options.emit("nanguard.warning", message, step=step, kind="unchecked", leaves=paths)
        return dataclasses.replace(options, ignore=(*options.ignore, *paths))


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
