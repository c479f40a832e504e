"""The global switch: replaces `jax.jit` and `jax.pmap`, so that what they make is guarded."""

import atexit
import dataclasses
import functools
import multiprocessing
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, Unpack

import jax

from nanguard import _compat, _options, _settings
from nanguard._arrays import naming
from nanguard._errors import UsageError
from nanguard._events import emitting
from nanguard._frameworks import adapters
from nanguard._options import Given, Options
from nanguard._program import source_lines
from nanguard._watch import api, guard


@dataclasses.dataclass(frozen=True, eq=False)
class _Setup:
    options: Options
    only: tuple[str, ...]
    exclude: tuple[str, ...]

    def covers(self, name: str) -> bool:
        wanted = not self.only or naming.matches_name(name, self.only)
        return wanted and not naming.matches_name(name, self.exclude)


_setup: _Setup | None = None
_replaced: list[tuple[dict[str, Any], str, Any, Any]] = []  # namespace, name, old and new value


def enable(**options: Unpack[Given]) -> "_Change":
    """Guard every top-level jitted call, as `NANGUARD=1` does. It is a context manager too.

    It covers functions that are jitted from now on, and those that are already globals of your own
    modules. An explicit `watch` keeps its own options.

    Args:
        **options: As for `watch`.
    """
    parsed = dataclasses.replace(_options.parse(options), must_match=frozenset(), from_switch=True)
    if parsed.name is not None:
        raise UsageError("enable guards many functions, so it takes no name=. Give that to watch.")
    setup = _Setup(parsed, _settings.ONLY.read(), _settings.EXCLUDE.read())
    return _Change(None if _settings.checks_are_off() else setup)


def disable() -> "_Change":
    """Turn the global switch off; an explicit `watch` goes on. It is a context manager too."""
    return _Change(None)


def follow_environment() -> None:
    """What the start-up hook calls, once JAX has been imported."""
    if _settings.SWITCH.read():
        enable()


class _Change:
    """Takes effect at once, and is undone at the end of a `with` block."""

    def __init__(self, setup: _Setup | None) -> None:
        self._previous = _setup
        _apply(setup)

    def __enter__(self) -> None:
        if self._previous is not None:  # what is jitted in a pause is guarded after it
            _replace_jax()

    def __exit__(self, *exception: Any) -> None:
        if self._previous is None:
            _say_if_idle()
        _apply(self._previous)


def _apply(setup: _Setup | None) -> None:
    global _setup
    _setup = setup
    atexit.unregister(_say_if_idle)
    if setup is not None:
        atexit.register(_say_if_idle)
        _replace_jax()
        return
    while _replaced:
        namespace, name, old, new = _replaced.pop()
        if namespace.get(name) is new:
            namespace[name] = old


def _replace_jax() -> None:
    if _replaced:
        return
    for namespace in (vars(jax), *_users_namespaces()):
        for name, old in list(namespace.items()):
            new = _STAND_INS.get(id(old))
            if new is None and namespace is not vars(jax) and _is_users_jit(old):
                new = _Switched(old)
            if new is not None:
                namespace[name] = new
                _replaced.append((namespace, name, old, new))


def _users_namespaces() -> Iterator[dict[str, Any]]:
    for name, module in list(sys.modules.items()):
        namespace = object.__getattribute__(module, "__dict__") if _is_module(module) else {}
        file = namespace.get("__file__")
        if name == "__main__" or (
            isinstance(file, str) and not source_lines.is_installed_file(file)
        ):
            yield namespace


def _is_module(module: Any) -> bool:
    return issubclass(type(module), type(sys))  # `isinstance` could wake a lazy module


def _is_users_jit(value: Any) -> bool:
    if not (_compat.is_jitted(value) or _compat.is_pmapped(value) or adapters.inner_jit(value)):
        return False
    file = adapters.globals_of(value).get("__file__") or "<stdin>"
    return not (source_lines.is_installed_file(file) or _holds_watch(value))


def _holds_watch(fn: Any) -> bool:
    return isinstance(fn, api.Watched) or (
        hasattr(fn, "__wrapped__") and _holds_watch(fn.__wrapped__)
    )


def _stand_in(transform: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(transform)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if not args and "fun" not in kwargs:
            return functools.partial(stand_in, **kwargs)
        compiled = transform(*args, **kwargs)
        return _Switched(compiled) if _replaced and _is_wanted(compiled) else compiled

    return stand_in


def _is_wanted(compiled: Any) -> bool:
    """A library's own jitted helpers may return NaN or Inf by design, so go by who asked."""
    if _holds_watch(compiled):
        return False
    frame = sys._getframe(2)
    while frame.f_back and adapters.is_jit_wrapper(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    file, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
    if not source_lines.is_installed_file(file):
        return True
    if source_lines.is_jax_file(file):
        return False
    main = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "")
    is_program = module.partition(".")[0] in (main.partition(".")[0], "__main__")
    return is_program or naming.matches_name(api.name_of(compiled), _settings.ONLY.read())


_STAND_INS = {id(real): _stand_in(real) for real in (_compat.plain_jit, _compat.plain_pmap)}


class _Switched(api.Wrapper):
    """A jitted function that is guarded while the switch is on, and called at top level."""

    _setup: _Setup | None = None
    _watched: api.Watched[..., Any] | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._setup is not _setup:
            self._follow(_setup)
        if self._watched is None or api.inside_watch.get() or not _compat.is_top_level():
            return self.__nanguard_bare__(*args, **kwargs)
        return self._watched.at_top_level(args, kwargs)

    def _follow(self, setup: _Setup | None) -> None:
        fn = self.__nanguard_bare__
        if setup is None or not setup.covers(api.name_of(fn)):
            self._watched = None
        else:
            self._watched = api.Watched(fn, api.named(setup.options, fn))
        self._setup = setup

    def __repr__(self) -> str:
        return repr(self.__nanguard_bare__)

    def __deepcopy__(self, memo: Any) -> "_Switched":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.__nanguard_bare__], 0)  # loads without nanguard


def _say_if_idle() -> None:
    is_worker = multiprocessing.parent_process() is not None  # such as a data loader's
    if _setup is not None and not (guard.started or is_worker):
        emitting.emit(
            "nanguard.warning",
            "nanguard was on, but nothing was guarded: no top-level call of a function that your "
            "own code jitted was seen. To guard one from an installed package, name it in "
            "NANGUARD_ONLY.",
            function="",
            step=None,
            logger=_setup.options.logger,
            kind="nothing_guarded",
        )
