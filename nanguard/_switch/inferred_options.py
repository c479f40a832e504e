"""Under the switch nobody can pass `allow_inf`, `ignore` or `state`, so the guard learns them."""

import dataclasses
import weakref
from typing import Any

import jax

from nanguard._arrays import naming
from nanguard._arrays.predicates import is_on_device
from nanguard._diagnosis import investigate
from nanguard._failure import Failure
from nanguard._options import Options
from nanguard._program import source_lines
from nanguard._roles import Roles
from nanguard._runners.call import Call, LeafTypes
from nanguard._trouble import Contained
from nanguard.report import Origin

_CALLS_TO_DECIDE = 2
_MOST_CALLS = 16


class OptionInference:
    """What one guard has seen of its function's calls."""

    def __init__(self, *, in_library: bool) -> None:
        self.state_detector, self._in_library = StateDetector(), in_library
        self._rejections: Rejections | None = None
        self._were_finite = weakref.WeakSet[Roles]()  # the signatures that have had a healthy call
        self._last_finite: LeafTypes = ()

    def note_call(self, call: Call) -> None:
        self.state_detector.note(call)
        self._rejections = self._rejections or Rejections(call)

    def note_healthy(self, call: Call) -> None:
        if call.checked is not self._last_finite:
            self._last_finite = call.checked
            self._were_finite.add(call.roles)

    def review(
        self, failure: Failure, call: Call, options: Options
    ) -> tuple[Failure | None, Options]:
        """The failure without what is meant, if anything is left; and the options from now on."""
        if not any(array.nan for array in failure.arrays):
            failure = failure.recounted()
        learnt = self._rejections.ignored(options, failure) if self._rejections else options
        if learnt is options and self._in_library:
            learnt = _without_placeholders(options, failure)
        if learnt is options:
            learnt = _with_inf_on_purpose(
                options, failure, was_finite=call.roles in self._were_finite
            )
        checked = (x for x in failure.arrays if not naming.matches(x.path, learnt.ignore))
        arrays = tuple(filter(learnt.selection.is_violated_by, checked))
        if not failure.arrays or arrays or failure.boundary is not None:
            return dataclasses.replace(failure, arrays=arrays), learnt
        if call.skips_itself and call.lag:  # too late to take that back
            return failure, learnt
        if call.skips_itself:
            call.replace_outputs(dict(call.outputs_again(failure.recover)))
        return None, learnt


def _with_inf_on_purpose(options: Options, failure: Failure, *, was_finite: bool) -> Options:
    """The options, with Inf allowed in the bad leaves where it is meant."""
    legal: list[str] = []
    for array in filter(options.selection.is_violated_by, failure.arrays):
        if not array.nan:
            alone = dataclasses.replace(failure, arrays=(array,))
            legal += (paths := _meant_inf(alone, options, was_finite=was_finite))
            if not (paths or was_finite):
                break
    if not legal or options.allow_inf is True:
        return options
    message = f"{', '.join(legal[:3])} of {options.name} holds an Inf that seems to be meant. "
    message += "It is screened for NaN only from now on."
    options.emit("nanguard.warning", message, step=failure.step, kind="inf_allowed", leaves=legal)
    return dataclasses.replace(options, allow_inf=(*(options.allow_inf or ()), *legal))


def _meant_inf(failure: Failure, options: Options, *, was_finite: bool) -> list[str]:
    """If one array's Inf is meant: its path, and that of the argument which it came from.

    A written Inf is, unless the leaf was finite before: libraries write Inf to mean "failed". And
    so is the log that a library takes of a weight which is exactly 0.
    """
    (array,) = failure.arrays
    if was_finite and (array.posinf or not array.shape):
        return []
    found = investigate.look_into(failure, options, only_origin=True)
    origin = found.origin or Origin()
    if found.is_given:
        is_meant = not (was_finite or found.is_computed_loss(array))
    else:
        files = [x.file for x in origin.stack if not source_lines.is_jax_file(x.file)]
        is_log = origin.primitive == "log" and any(map(source_lines.is_installed_file, files[-1:]))
        is_meant = is_log and investigate.look_into(failure, options).could_be_meant
    return [array.path, *filter(None, [origin.input])] if is_meant else []


def _without_placeholders(options: Options, failure: Failure) -> Options:
    """The options without the bad leaves, if a library only hands back a NaN that it was given.

    NumPyro, for one, fills its buffer of draws from the starting point, and then overwrites it.
    """
    paths = [array.path for array in failure.arrays]
    with Contained():
        if not any(x.nan for x in failure.arrays) or options.selection.passes(
            failure.recover().inputs
        ):
            return options
        for array in failure.arrays:
            alone = dataclasses.replace(failure, arrays=(array,))
            found = investigate.look_into(alone, options, only_origin=True)
            if not (found.verdict == "input" and found.is_copied):
                return options
        return _unchecked(options, failure, paths, "an argument, and only passes it on")
    return options


def _unchecked(options: Options, failure: Failure, paths: list[str], source: str) -> Options:
    message = f"{', '.join(paths[:3])} of {options.name} holds NaN or Inf from {source}. "
    message += "It is not checked from now on."
    options.emit("nanguard.warning", message, step=failure.step, kind="unchecked", leaves=paths)
    return dataclasses.replace(options, ignore=(*options.ignore, *paths))


def _is_overflow_in_gradient(failure: Failure, options: Options) -> bool:
    found = investigate.look_into(failure, options)
    return bool(found.cause == "overflow" and found.origin and found.origin.phase == "backward")


class Rejections:
    """Results that tell of work which a library has thrown away, while the state stayed finite.

    These are a sampler's `info` about a rejected proposal, and metrics such as the gradient norm of
    a step that a dynamic loss scale skipped.
    """

    def __init__(self, call: Call) -> None:
        self._infos: list[str] = []
        self._has_loss_scale = any(naming.says_loss_scale(path) for path, _ in call.checked)
        with Contained(expected=Exception):  # a plain function may return anything
            for keys, node in jax.tree.leaves_with_path(call.result, self._is_info):
                if self._is_info(node):
                    self._infos.append("return" + jax.tree_util.keystr(keys))

    def _is_info(self, node: object) -> bool:
        cls = type(node)
        self._has_loss_scale |= naming.says_loss_scale(cls.__name__)
        return cls.__name__.endswith("Info") and source_lines.is_librarys_class(cls)

    def ignored(self, options: Options, failure: Failure) -> Options:
        """The options without those leaves, if they are the only bad ones."""
        paths = [array.path for array in failure.arrays]
        are_metrics = all(not (a.shape or naming.says_loss(a.path)) for a in failure.arrays)
        if paths and all(naming.matches(path, self._infos) for path in paths):
            return _unchecked(options, failure, self._infos, "a proposal that was rejected")
        may_be_skipped = paths and are_metrics and self._has_loss_scale
        if may_be_skipped and _is_overflow_in_gradient(failure, options):
            return _unchecked(options, failure, paths, "a step that the loss scale skipped")
        return options


class StateDetector:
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
