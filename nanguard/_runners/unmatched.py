"""A glob from the environment need not fit each function. One that fits none is named."""

from nanguard._arrays import naming
from nanguard._errors import nearest
from nanguard._options import Options
from nanguard._roles import Roles
from nanguard._runners import fitting
from nanguard._settings import Setting


class UnmatchedGlobs:
    """The globs of some options that have matched no leaf yet, in any function that they guard."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._left = dict.fromkeys(fitting.globs_of(options), "")  # each with what to say of it

    def note(self, function: str, roles: Roles) -> None:
        if self._left:
            misfits = {x[:2]: x.message(function) for x in fitting.misfits(self._options, roles)}
            self._left = {glob: misfits[glob] for glob in self._left if glob in misfits}

    def warn(self, options: Options) -> None:
        """Each is named once."""
        for glob, message in list(self._left.items()):
            if message and self._left.pop(glob, ""):
                options.emit("nanguard.warning", message, kind="unchecked", leaves=[])


class NameFilter:
    """A variable's globs of function names, and which of them have matched one."""

    def __init__(self, setting: Setting[tuple[str, ...]]) -> None:
        self._variable, self.globs = setting.name, setting.read()
        self._left, self._names = set(self.globs), set[str]()

    def match(self, name: str) -> bool:
        found = [glob for glob in self.globs if naming.matches_name(name, [glob])]
        if self._left:
            self._left.difference_update(found)
            self._names.add(name)
        return bool(found)

    def warn(self, options: Options) -> None:
        for glob in sorted(self._left):
            self._left.discard(glob)
            message = f"{self._variable}={glob!r} matches no function that ran. "
            message += f"Nearest: {nearest(glob, self._names)}."
            options.emit("nanguard.warning", message, kind="unchecked", leaves=[])
