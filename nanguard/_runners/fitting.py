"""Fits the options' globs to one function's leaves, and finds those that fit none."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from nanguard._arrays import naming
from nanguard._arrays.screening import Selection
from nanguard._errors import UsageError, nearest
from nanguard._options import Options
from nanguard._program.trace import Trace
from nanguard._roles import Roles

_WANTED = {
    "allow_inf": "checked leaf",
    "ignore": "checked leaf",
    "spikes": "scalar float result",
    "step": "single scalar argument",
}


class Misfit(NamedTuple):
    """A glob of an option that matches none of the `paths` that it could name."""

    option: str
    glob: str
    paths: Sequence[str]

    def message(self, function: str) -> str:
        what = f"{self.option}={self.glob!r} matches no {_WANTED[self.option]} of {function}"
        return f"{what}. Nearest: {nearest(self.glob, self.paths)}."


def globs_of(options: Options) -> Iterator[tuple[str, str]]:
    """Each option that names leaves, with each of its globs."""
    for option in _WANTED:
        value = getattr(options, option)
        globs = [value] if isinstance(value, str) else value if isinstance(value, tuple) else ()
        yield from ((option, glob) for glob in globs)


def fitted(options: Options, roles: Roles) -> Options:
    """With a glob for each name that fits only as a leaf's last key, and the path of `step`."""
    changes: dict[str, Any] = {}
    for option, glob in globs_of(options):
        found = _meanings(option, glob, _paths(option, options, roles))
        if option == "step":
            changes[option] = found[0] if found else None
        elif found not in ([], [glob]):
            changes[option] = (*changes.get(option, getattr(options, option)), *found)
    return dataclasses.replace(options, **changes) if changes else options


def selection_for(options: Options, trace: Trace) -> Selection:
    """Which of the program's results are checked, and where Inf is legal."""
    return fitted(options, Roles.of_trace(trace)).selection


def misfits(options: Options, roles: Roles) -> list[Misfit]:
    found = (Misfit(*pair, _paths(pair[0], options, roles)) for pair in globs_of(options))
    return [misfit for misfit in found if not _meanings(*misfit)]


def refuse_misfits(options: Options, roles: Roles, *, is_first: bool = True) -> None:
    """Raise if an option that must fit does not. A later signature may lack a leaf, though."""
    for misfit in misfits(options, roles) if is_first else ():
        if misfit.option in options.must_match:
            raise UsageError(misfit.message(options.name))
    if options.restores and "state" in options.must_match:
        roles.require_state()


def _paths(option: str, options: Options, roles: Roles) -> Sequence[str]:
    if option in ("spikes", "step"):
        return roles.scalars if option == "spikes" else roles.scalar_inputs
    results = list(filter(None, roles.outputs))
    checks_inputs = option == "allow_inf" or "inputs" in options.at
    return [*results, *roles.inputs] if checks_inputs else results


def _meanings(option: str, glob: str, paths: Sequence[str]) -> list[str]:
    """For `step`, the glob's one path."""
    globs = naming.meanings(glob, paths)
    if option != "step":
        return globs
    found = [path for path in paths if naming.matches(path, globs)]
    return found if len(found) == 1 else []
