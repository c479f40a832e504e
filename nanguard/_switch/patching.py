"""The global switch: replaces `jax.jit` and its kin, so that what they make is guarded."""

import atexit
import dataclasses
import functools
import multiprocessing
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax

from nanguard import _frameworks, _options, _settings
from nanguard._arrays import naming
from nanguard._compat import jits
from nanguard._diagnosis import homes
from nanguard._errors import UsageError
from nanguard._inline import enclosure, pending
from nanguard._program import capture, source_lines
from nanguard._runners.precompiled import Precompiled
from nanguard._switch import transforms
from nanguard._switch.guard import OnlyAHelper, SwitchGuard
from nanguard._switch.library_nans import HelperGuard
from nanguard._switch.owners import Owner, caller, owner_of
from nanguard._switch.setup import Setup
from nanguard._trouble import hide_frames
from nanguard._watch import api, guard
from nanguard._watch.wrapper import Watched, Wrapper

_setup: Setup | None = None
unguarded: set[str] = set()  # the names of libraries' jits that could only warn
_replaced: list[tuple[dict[str, Any], str, Any, Any]] = []  # namespace, name, old and new value


@api.showing_keywords
def enable(**options: Any) -> "_Change":
    """Guard every top-level jitted call, as `NANGUARD=1` does. It is a context manager too.

    It covers functions that are jitted from now on, and those that are already globals of a
    module. An explicit `watch` keeps its own options.

    Args:
        **options: As for `watch`.
    """
    parsed = dataclasses.replace(_options.parse(options), must_match=(), from_switch=True)
    if parsed.name:
        raise UsageError("enable guards many functions, so it takes no name=. Give that to watch.")
    setup = Setup(parsed)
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

    def __init__(self, setup: Setup | None) -> None:
        self._previous = _setup
        _apply(setup)

    def __enter__(self) -> None:
        if self._previous is not None:  # what is jitted in a pause is guarded after it
            _replace_jax()

    def __exit__(self, *exception: Any) -> None:
        if self._previous is None:
            _say_what_is_unguarded()
        _apply(self._previous)


def _apply(setup: Setup | None) -> None:
    global _setup
    _setup = setup
    transforms.guards.clear()
    if setup is None:
        homes.forget()
    atexit.unregister(_say_what_is_unguarded)
    if setup is not None:
        atexit.register(_say_what_is_unguarded)
        _replace_jax()
        return
    while _replaced:
        namespace, name, old, new = _replaced.pop()
        if namespace.get(name) is new:
            namespace[name] = old


def _replace_jax() -> None:
    if _replaced:
        return
    for namespace in (vars(jax), vars(jax.lax), *_other_namespaces()):
        is_jax = namespace.get("__name__") in ("jax", "jax.lax")
        for name, old in list(namespace.items()):
            new = _STAND_INS.get(id(old))
            if new is None and not is_jax and (maker := _maker_of(old)) != "jax":
                new = _Switched(old, in_library=maker == "library")
            if new is not None:
                namespace[name] = new
                _replaced.append((namespace, name, old, new))


def _other_namespaces() -> Iterator[dict[str, Any]]:
    """The user's modules and the libraries', which may have said `from jax import jit`."""
    for name, module in list(sys.modules.items()):
        namespace = object.__getattribute__(module, "__dict__") if _is_module(module) else {}
        file = namespace.get("__file__")
        if name == "__main__" or (isinstance(file, str) and not source_lines.is_jax_file(file)):
            yield namespace


def _is_module(module: Any) -> bool:
    return issubclass(type(module), type(sys))  # `isinstance` could wake a lazy module


def _maker_of(value: Any) -> Owner:
    """For a jit that exists already. Any other value counts as JAX's own, and is left alone."""
    may_be_jit = jits.is_jitted(value) or jits.is_pmapped(value) or _frameworks.may_wrap(value)
    if not (may_be_jit and capture.is_compiled(value)) or _holds_watch(value):
        return "jax"
    return owner_of(naming.globals_of(value).get("__file__") or "<stdin>")


def _holds_watch(fn: Any) -> bool:
    return isinstance(fn, Watched) or (hasattr(fn, "__wrapped__") and _holds_watch(fn.__wrapped__))


def _stand_in(transform: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(transform)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if not args and "fun" not in kwargs:
            return functools.partial(stand_in, **kwargs)
        compiled = transform(*args, **kwargs)
        if not _replaced or _holds_watch(compiled):
            return compiled
        frame = caller(sys._getframe(1), _frameworks.jits_for_its_caller)
        maker = owner_of(frame.f_code.co_filename, frame.f_globals.get("__name__", ""))
        return compiled if maker == "jax" else _Switched(compiled, in_library=maker == "library")

    return stand_in


def _is_on() -> bool:
    is_inside_a_guard = enclosure.innermost() or pending.diagnosing.get()
    return _setup is not None and jits.is_top_level() and not is_inside_a_guard


def _setup_for(name: str) -> Setup | None:
    return _setup if _setup is not None and _is_on() and _setup.covers(name) else None


_STAND_INS = {id(real): _stand_in(real) for real in (jits.plain_jit, jits.plain_pmap)}
_STAND_INS |= transforms.stand_ins(_setup_for)


class _Switched(Wrapper):
    """A jitted function that is guarded while the switch is on, and called at top level.

    A library's own helpers may return NaN or Inf by design, so its first call decides for those.
    """

    __slots__ = ("_in_library", "_setup")

    def __init__(self, fn: Callable[..., Any], *, in_library: bool) -> None:
        super().__init__(fn, None)
        self._in_library = in_library
        self._setup: Setup | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if _setup is not None and _setup is not self._setup:
                self._follow(_setup)
            if type(self._guard) is HelperGuard and self._guard.nans.are_usual:
                self._guard = None
            if self._guard is not None and _is_on():
                try:
                    return self._guard(args, kwargs)
                except OnlyAHelper:
                    unguarded.add(self._guard.options.name)
                    self._guard = HelperGuard(self._guard.fn, self._guard.options)
                return self._guard(args, kwargs)
            return self.__nanguard_bare__(*args, **kwargs)
        except BaseException as error:
            hide_frames(error)
            raise

    def _follow(self, setup: Setup) -> None:
        fn, calls = self.__nanguard_bare__, self._guard.calls if self._guard else 0
        self._setup, self._guard = setup, None
        if setup.covers(naming.name_of(fn)):
            in_library = self._in_library and not setup.only.globs  # else the user has named it
            self._guard = SwitchGuard(
                fn, setup.options.named_after(fn), setup.unmatched, in_library=in_library
            )
            self._guard.calls = calls

    def _guarding(self, compiled: Precompiled) -> Callable[..., Any]:
        return _Switched(compiled, in_library=self._in_library)

    def __repr__(self) -> str:
        return repr(self.__nanguard_bare__)

    def __deepcopy__(self, memo: Any) -> "_Switched":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.__nanguard_bare__], 0)  # loads without nanguard


def what_ran_unguarded() -> str:
    idle = "" if guard.started else "nanguard was on, but nothing was guarded. "
    if left := sorted(unguarded - guard.started):
        return (
            f"{idle}These jitted functions of libraries could only warn, as they run none of your "
            f"code and take no gradient: {', '.join(left)}. To guard them too, set "
            f'NANGUARD_ONLY="{",".join(sorted(guard.started) + left)}".'
        )
    return idle and f"{idle}No jitted function was both selected and called at top level."


def _say_what_is_unguarded() -> None:
    is_worker = multiprocessing.parent_process() is not None  # such as a data loader's
    if _setup is None or is_worker:
        return
    if message := what_ran_unguarded():
        kind = "unguarded" if guard.started else "nothing_guarded"
        _setup.options.emit("nanguard.warning", message, kind=kind)
    _setup.warn_of_unmatched_globs()
