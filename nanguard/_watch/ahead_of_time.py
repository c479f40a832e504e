"""Keeps a step guarded through `.trace()`, `.lower()` and `.compile()`."""

from collections.abc import Callable
from typing import Any

from nanguard._compat import jits
from nanguard._errors import Inputs
from nanguard._runners.precompiled import Precompiled
from nanguard._runners.signature import Signature

Guarding = Callable[[Precompiled], Callable[..., Any]]


class Stage:
    """Stands in for what `trace`, `lower` or `compile` gave, with all its attributes and its type.

    The executable is the bare one, so its cost, memory and layouts are as they would be without
    nanguard. The screen runs after it.
    """

    def __init__(self, bare: Any, jitted: Any, arguments: Inputs, guarding: Guarding) -> None:
        self.__nanguard_bare__ = bare
        self._origin = jitted, _statics_in_place(jitted, arguments), guarding
        self._guarded: Callable[..., Any] | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__nanguard_bare__)

    def __getattr__(self, name: str) -> Any:
        if name == "__nanguard_bare__":
            raise AttributeError(name)
        if name in ("last_report", "history") and self._guarded is not None:
            return getattr(self._guarded, name)
        found = getattr(self.__nanguard_bare__, name)
        if name not in ("lower", "compile"):
            return found
        return lambda *args, **kwargs: self._next(found(*args, **kwargs))

    def _next(self, bare: Any) -> "Stage":
        stage = object.__new__(Stage)
        vars(stage).update(vars(self), __nanguard_bare__=bare, _guarded=None)
        return stage

    def precompiled(self) -> Precompiled:
        (jitted, with_statics, _), compiled = self._origin, self.__nanguard_bare__
        is_pure = jits.is_jitted(jitted) and not jits.has_effects(compiled)
        return Precompiled(compiled, jitted, with_statics, is_pure)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (jits.is_top_level() and callable(self.__nanguard_bare__)):
            return self.__nanguard_bare__(*args, **kwargs)
        if self._guarded is None:
            self._guarded = self._origin[2](self.precompiled())
        return self._guarded(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self.__nanguard_bare__)


def _statics_in_place(jitted: Any, lowered_for: Inputs) -> Callable[[Inputs], Inputs]:
    """A compiled step is called without its static arguments. Tracing needs them back."""
    if not jits.is_jitted(jitted):
        return lambda arguments: arguments
    numbered, named = Signature(jits.settings_of(jitted)).statics(*lowered_for)

    def with_statics(arguments: Inputs) -> Inputs:
        args = list(arguments[0])
        for position in sorted(numbered):
            args.insert(position, numbered[position])
        return tuple(args), arguments[1] | named

    return with_statics
