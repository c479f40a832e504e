"""`watch` and `diagnose`."""

import contextvars
import dataclasses
import functools
import types
import warnings
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, Unpack, overload

import jax

from nanguard import _compat, _options, _settings
from nanguard._errors import Inputs, NumericalInstabilityException, UsageError
from nanguard._events import emitting
from nanguard._frameworks import adapters
from nanguard._options import Given, Options
from nanguard._runners import traced
from nanguard._watch import guilty_line
from nanguard._watch.guard import Guard
from nanguard._watch.policy import Policy
from nanguard.report import Report

_P = ParamSpec("_P")
_R = TypeVar("_R")

# True while a watched plain function runs; the global switch then leaves its jits alone.
inside_watch = contextvars.ContextVar("inside_watch", default=False)
_outer_arguments: contextvars.ContextVar[Inputs] = contextvars.ContextVar("outer_arguments")


class Wrapper:
    """Stands in for a function. Other attributes, such as `lower`, are the bare function's."""

    def __init__(self, fn: Any) -> None:
        # Copied, since `jax.export` looks for `lower` and `trace` without `__getattr__`.
        copied = (*functools.WRAPPER_ASSIGNMENTS, "lower", "trace")
        functools.update_wrapper(self, fn, assigned=copied, updated=())  # type: ignore[arg-type]
        self.__nanguard_bare__ = fn

    def __get__(self: Any, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__nanguard_bare__, name)


class Watched(Wrapper, Generic[_P, _R]):
    """A function behind the screen."""

    def __init__(self, fn: Callable[_P, _R], options: Options) -> None:
        super().__init__(fn)
        self._policy = Policy(options)
        self._interprets = _settings.INTERPRET.read()
        self._call = self._eager if self._interprets else _entry(fn, self._policy)

    @property
    def last_report(self) -> Report | None:
        """The latest call's report, or None if that call was healthy."""
        return self._policy.last_report

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not _compat.is_top_level():
            return traced.call(self.__nanguard_bare__, self._policy, args, kwargs)
        return self.at_top_level(args, kwargs)

    def at_top_level(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _compat.jit_is_disabled():
            return self._eager(args, kwargs)
        return self._call(args, kwargs)

    def __repr__(self) -> str:
        return f"nanguard.watch({self.__nanguard_bare__!r})"

    def __reduce__(self) -> str:
        return self.__qualname__  # type: ignore[no-any-return]  # by name, as functions are

    @functools.cached_property
    def _eager_guard(self) -> Callable[..., Any]:
        return _shielded(Guard(self.__nanguard_bare__, self._policy))

    def _eager(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            with jax.disable_jit():
                return self._eager_guard(args, kwargs)
        except NumericalInstabilityException as error:
            if self._interprets:
                _shielded(guilty_line.point_at_guilty_line)(error, self.__nanguard_bare__)
            raise error from None


def _entry(fn: Any, policy: Policy) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
    if _compat.is_jitted(fn):
        return Guard(fn, policy, fn, _compat.jit_settings(fn).function).__call__
    if (inner := adapters.inner_jit(fn)) is None:
        return _shielded(Guard(fn, policy))

    def guard_for(function: Any) -> Callable[..., Any]:
        guard = Guard(fn, policy, inner, function)
        return lambda *args, **kwargs: guard(args, kwargs, _outer_arguments.get())

    wrapper = adapters.with_inner_jit(fn, guard_for)

    def through_framework(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        token = _outer_arguments.set((args, kwargs))
        try:
            return wrapper(*args, **kwargs)
        finally:
            _outer_arguments.reset(token)

    return through_framework


def _shielded(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Keep the global switch from guarding what `fn` calls."""

    def call(*args: Any) -> Any:
        token = inside_watch.set(True)
        try:
            return fn(*args)
        finally:
            inside_watch.reset(token)

    return call


@overload
def watch(fn: Callable[_P, _R], /, **options: Unpack[Given]) -> Watched[_P, _R]: ...


@overload
def watch(
    fn: None = None, /, **options: Unpack[Given]
) -> Callable[[Callable[_P, _R]], Watched[_P, _R]]: ...


def watch(fn: Any = None, /, **options: Unpack[Given]) -> Any:
    """Raise on the first call of `fn` that gives NaN or Inf, and say which line caused it.

    Put it above `jax.jit`, and the check is compiled into the step. It also takes `nnx.jit`,
    `equinox.filter_jit`, `jax.pmap`, plain functions and methods, and never jits anything itself.

    Example:
        >>> @nanguard.watch
        ... @jax.jit
        ... def train_step(state, batch): ...

    Args:
        fn: The function. Leave it out to get a decorator.
        **options: Any of these.

            - name: The label in reports and logs; by default the function's qualified name.
            - on_error: "raise", "warn", "skip", "debug", or a function of the report.
            - at: Boundaries to check too: "inputs", "ops", "op:<primitive>", "scope:<glob>".
            - via: How checks travel inside someone else's trace: "callback" or "checkify".
            - ignore: Globs of leaf paths that are not checked.
            - allow_inf: True, or globs of leaf paths where Inf is legal and NaN is not.
            - lag: Read the screen this many calls late, so that the device never waits.
            - keep_inputs: Keep donated inputs for the replay: "auto", True or False.
            - step: A function of the arguments that gives the step; by default calls are counted.
            - state: For "skip", argument paths and their results: {"state": "return[0]"}.
            - max_skips: How many steps in a row "skip" skips before it raises.
            - bundle_dir: Where crash bundles go.
            - history: How many steps of per-leaf sizes to keep.
            - diagnose_timeout: Seconds, after which the report so far is raised.
            - logger: A structlog or stdlib logger.
    """
    parsed = _options.parse(options)
    if fn is None:
        return functools.partial(watch, **options)
    if not callable(fn):
        raise UsageError(
            f"watch needs a function, and got {type(fn).__name__}. Options go by keyword, as in "
            "@watch(name=...). To check a value, use check_finite."
        )
    if _settings.checks_are_off():
        return _unwatched(fn, parsed)
    if isinstance(fn, types.MethodType) and _is_compiled(fn.__func__):
        return types.MethodType(watch(fn.__func__, **options), fn.__self__)
    return Watched(bare(fn), named(parsed, fn))


def diagnose(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report | None:
    """Call `fn` once, and return the report of its NaN or Inf, or None if it is healthy.

    Nothing is raised, logged or saved, and a `jax.jit` does not donate. Given a watched function,
    this uses its options.
    """
    if not callable(fn):
        raise UsageError(f"diagnose needs a function, and got {type(fn).__name__}.")
    if isinstance(fn, types.MethodType) and _is_compiled(fn.__func__):
        args, fn = (fn.__self__, *args), fn.__func__
    return diagnose_with(options_of(fn), fn, args, kwargs)


def diagnose_with(
    options: Options, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Report | None:
    quiet = dataclasses.replace(
        options, on_error="raise", state=None, lag=0, history=0, bundle_dir=None
    )
    fn = bare(fn)
    try:
        with emitting.muted():
            Watched(_compat.without_donation(fn) if _compat.is_jitted(fn) else fn, quiet)(
                *args, **kwargs
            )
    except NumericalInstabilityException as error:
        return error.report if quiet.step else dataclasses.replace(error.report, step=None)
    return None


def options_of(fn: Any) -> Options:
    return fn._policy.options if isinstance(fn, Watched) else named(_options.parse({}), fn)


def bare(fn: Any) -> Any:
    """Watching again replaces a guard, explicit or from the switch, and does not add one."""
    return getattr(fn, "__nanguard_bare__", fn)


def named(options: Options, fn: Any) -> Options:
    return dataclasses.replace(options, name=options.name or name_of(fn))


def name_of(fn: Any) -> str:
    if name := getattr(fn, "__qualname__", None):
        return str(name)
    inner = fn.func if isinstance(fn, functools.partial) else getattr(fn, "__wrapped__", None)
    return getattr(fn, "__name__", type(fn).__qualname__) if inner is None else name_of(inner)


def _is_compiled(fn: Any) -> bool:
    return isinstance(fn, Watched) or _compat.is_jitted(bare(fn))


def _unwatched(fn: Any, options: Options) -> Any:
    """With `NANGUARD=0`: the function itself, wherever it can take a `last_report`."""
    if options.on_error == "skip":
        _warn_that_skip_is_off()
    try:
        fn.last_report = None
    except AttributeError:
        return _unwatched(functools.wraps(fn)(lambda *args, **kwargs: fn(*args, **kwargs)), options)
    return fn


@functools.cache
def _warn_that_skip_is_off() -> None:
    warnings.warn('NANGUARD is off, so on_error="skip" will not skip bad steps.', stacklevel=4)
