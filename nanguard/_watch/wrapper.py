"""What stands in the place of a watched function, and behaves like it."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from nanguard._compat import jits
from nanguard._inline import pending
from nanguard._options import Options
from nanguard._runners.precompiled import Precompiled
from nanguard._trouble import hide_frames
from nanguard._watch import one_call
from nanguard._watch.ahead_of_time import Stage
from nanguard._watch.guard import Guard
from nanguard.report import Report

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Wrapper:
    """Stands in for a function. Its other attributes are the bare function's."""

    # In slots, because `jax.jit` and `functools.wraps` copy a function's `__dict__` into what they
    # make. `lower` and `trace` stay empty: `jax.export` looks for them on the class.
    __slots__ = ("__dict__", "__nanguard_bare__", "__weakref__", "_guard", "lower", "trace")

    def __init__(self, fn: Callable[..., Any], guard: Guard | None) -> None:
        functools.update_wrapper(self, fn, updated=())  # type: ignore[arg-type]
        self.__nanguard_bare__: Any = fn
        self._guard = guard

    def __get__(self: Any, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        found = getattr(self.__nanguard_bare__, name)
        if name in ("lower", "trace"):
            return functools.partial(self._stage, found)
        return self._clear_caches if name == "clear_cache" else found

    def _stage(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return Stage(
            method(*args, **kwargs), self.__nanguard_bare__, (args, kwargs), self._guarding
        )

    def _guarding(self, compiled: Precompiled) -> Callable[..., Any]:
        raise NotImplementedError

    def _clear_caches(self) -> None:
        self.__nanguard_bare__.clear_cache()
        (self._guard or Guard(self.__nanguard_bare__, Options())).clear_cache()


class Watched(Wrapper, Generic[_P, _R]):
    """A function behind the screen: what `watch` returns."""

    __slots__ = ()
    _guard: Guard

    def __init__(self, fn: Callable[_P, _R], options: Options) -> None:
        super().__init__(fn, Guard(fn, options))

    @property
    def last_report(self) -> Report | None:
        """The latest call's report, or None if that call was healthy."""
        return self._guard.policy.last_report

    @property
    def history(self) -> dict[str, Any]:
        """The run so far, as in `Report.history`. With `lag`, without the calls that are unread."""
        return self._guard.runs.history()

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            # A guard that is traced stays in JAX's cache, and so must be the real one.
            if pending.diagnosing.get() and jits.is_top_level():
                return one_call.guard_like(self._guard)(args, kwargs)
            return self._guard(args, kwargs)
        except BaseException as error:
            hide_frames(error)
            raise

    def _guarding(self, compiled: Precompiled) -> Callable[..., Any]:
        return Watched(compiled, self._guard.options)

    def __repr__(self) -> str:
        return f"nanguard.watch({self.__nanguard_bare__!r})"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A module's function travels by name. A copy of any other has seen no call."""
        name, found = getattr(self, "__qualname__", ""), sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is not self:
            return Watched, (self.__nanguard_bare__, self._guard.options)
        return (self._rebuild, ()) if self.__module__ == "__main__" else name

    @functools.cached_property
    def _rebuild(self) -> Callable[[], "Watched[_P, _R]"]:
        """`pickle` sends a function of the main module by name, and cloudpickle by value."""
        parts = Watched, self.__nanguard_bare__, self._guard.options

        def rebuild() -> "Watched[_P, _R]":
            return parts[0](*parts[1:])

        rebuild.__module__, rebuild.__qualname__ = "__main__", f"{self.__qualname__}._rebuild"
        return rebuild


def bare(fn: Any) -> Any:
    """Watching again replaces a guard, explicit or from the switch, and does not add one."""
    if type(fn) is Stage:
        return fn.precompiled()
    return fn.__nanguard_bare__ if isinstance(fn, Wrapper) else fn
