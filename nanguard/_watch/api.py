"""`watch`, `diagnose` and `find_fixes`."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from nanguard import _options, _settings
from nanguard._compat import jits
from nanguard._diagnosis import investigate
from nanguard._errors import Inputs, UsageError, import_extra
from nanguard._options import Keywords, Options
from nanguard._program import capture
from nanguard._trouble import hides_frames, own_logger, warn
from nanguard._watch import one_call
from nanguard._watch.wrapper import Watched, bare
from nanguard.report import Fix, Report

_Keywords = ParamSpec("_Keywords")
_P = ParamSpec("_P")
_R = TypeVar("_R")


class _Watch(Protocol[_Keywords]):
    """The type of `watch`: a decorator, with or without keywords."""

    @overload
    def __call__(
        self, fn: Callable[_P, _R], /, *_: _Keywords.args, **options: _Keywords.kwargs
    ) -> Watched[_P, _R]: ...

    @overload
    def __call__(
        self, fn: None = None, /, *_: _Keywords.args, **options: _Keywords.kwargs
    ) -> Callable[[Callable[_P, _R]], Watched[_P, _R]]: ...


def showing_keywords(fn: Callable[..., _R]) -> Callable[..., _R]:
    """Show each option and its default in place of `**options`.

    They cannot be written out, since a keyword that is passed must beat the environment even if it
    equals the default.
    """
    signature, public = inspect.signature(fn), hides_frames(fn)
    *own, _ = signature.parameters.values()
    keywords = inspect.signature(Keywords).parameters.values()
    public.__signature__ = signature.replace(parameters=[*own, *keywords])  # type: ignore[attr-defined]
    return public


def _typed_with(keywords: Callable[_Keywords, object]) -> Callable[[Any], _Watch[_Keywords]]:
    """The same, for editors and type checkers."""
    return showing_keywords  # type: ignore[return-value]


@_typed_with(Keywords)
def watch(fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Raise on the first call of `fn` that gives NaN or Inf, and say which line caused it.

    Put it above `jax.jit`, and the check is compiled into the step. It also takes `nnx.jit`,
    `equinox.filter_jit`, `jax.pmap`, plain functions and methods, and never jits anything itself.

    Example:
        >>> @nanguard.watch
        ... @jax.jit
        ... def train_step(state, batch): ...

    Args:
        fn: The function. Leave it out to get a decorator.
        name: The label in reports and logs; by default the function's qualified name.
        on_error: "raise", "warn", "skip", "rollback", "debug", or a function of the report.
        at: Boundaries to check too: "inputs", "ops", "op:<primitive>", "scope:<glob>".
        via: How checks travel inside someone else's trace: "callback" or "checkify".
        ignore: Globs of leaf paths that are not checked.
        allow_inf: True, or globs of leaf paths where Inf is legal and NaN is not.
        lag: Look at each call this many calls late, so that the device never waits. Use 1 for
            a long run.
        keep_inputs: Keep donated inputs for the replay: "auto", True or False.
        step: The path of the leaf that holds the step, such as "state.step", or a function of the
            arguments that gives it. By default calls are counted.
        state: What "skip" and "rollback" restore, as argument and result: {"state": "return[0]"}.
        max_skips: How many skips in a row, or rollbacks with no progress, before it raises.
        bundle_dir: The folder, or fsspec URL, where crash bundles go.
        history: How many steps of per-leaf sizes to keep.
        spikes: Globs of scalar results, such as the loss, in which a finite spike is a failure.
        keep_stable: Keep a few states on the host, so that the exception has one from before
            things went wrong.
        diagnose_timeout: Seconds, after which the report so far is raised.
        find_fixes: After a failure, try edits of the source, and put the diff in the report.
        audit_every: Measure the range of every layer in call 0, and in every n-th after it.
        logger: A structlog or stdlib logger.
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
    parsed = parsed.named_after(fn)
    if parsed.at and "at" not in options and not capture.is_compiled(bare(fn)):
        message = f"NANGUARD_AT passes over {parsed.name}, which is not jitted. Pass it at=."
        parsed.emit("nanguard.warning", message, kind="unchecked", leaves=[])
        parsed = dataclasses.replace(parsed, at=())  # it would have to be traced, and may not be
    return Watched(bare(fn), parsed)


@hides_frames
def diagnose(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report | None:
    """Call `fn` once, and return the report of its NaN or Inf, or None if it is healthy.

    Nothing is raised, logged or saved. The function gets copies of the arrays in its pytree
    arguments, so those are neither donated nor changed. Given a watched function, this uses its
    options.
    """
    return _report_of("diagnose", fn, (args, kwargs))


@hides_frames
def find_fixes(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Fix]:
    """Edits of your source that mend this call's NaN or Inf, the best first.

    Each has been run on the call, and checked against the unedited step. No file is written. The
    list is empty if the call is healthy, or if no edit is right; then a warning says why.

    Example:
        >>> for fix in nanguard.find_fixes(train_step, state, batch):
        ...     print(fix.diff)
    """
    import_extra("asttokens", "fixes")
    report = _report_of("find_fixes", fn, (args, kwargs), find_fixes=True)
    if report is None:
        return []
    if report.fix_status == investigate.INTERRUPTED:
        raise KeyboardInterrupt
    if not report.fixes:
        own_logger().warning("nanguard has no fix for %s. %s", report.function, report.fix_status)
    return list(report.fixes)


def _report_of(asker: str, fn: Any, arguments: Inputs, **changes: Any) -> Report | None:
    if not callable(fn):
        raise UsageError(f"{asker} needs a function, and got {type(fn).__name__}.")
    args, kwargs = arguments
    if isinstance(fn, types.MethodType) and _is_compiled(fn.__func__):
        args, fn = (fn.__self__, *args), fn.__func__
    options = dataclasses.replace(options_of(fn), **changes)
    return one_call.report_of(bare(fn), options, (args, kwargs))


def options_of(fn: object) -> Options:
    return fn._guard.options if isinstance(fn, Watched) else _options.parse({}).named_after(fn)


def _is_compiled(fn: object) -> bool:
    return isinstance(fn, Watched) or jits.is_jitted(bare(fn))


def _unwatched(fn: Any, options: Options) -> Any:
    """With `NANGUARD=0`: the function itself, wherever it can take a `last_report`."""
    if options.restores:
        _warn_that_it_is_off(options.on_error)
    try:
        fn.last_report, fn.history = None, getattr(fn, "history", {})
    except AttributeError:
        return _unwatched(functools.wraps(fn)(lambda *args, **kwargs: fn(*args, **kwargs)), options)
    return fn


@functools.cache
def _warn_that_it_is_off(policy: str) -> None:
    warn(f'NANGUARD is off, so on_error="{policy}" will not skip bad steps.')
