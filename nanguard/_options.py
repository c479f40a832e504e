"""The options of `watch` and `enable`: each is declared here, once, and checked when given."""

import dataclasses
import functools
import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from nanguard import _settings
from nanguard._arrays import naming
from nanguard._arrays.screening import Selection
from nanguard._errors import Inputs, UsageError, nearest
from nanguard._events import emitting, files
from nanguard._events.logs import Logger
from nanguard._program import boundaries
from nanguard._program.trace import Trace
from nanguard._signals import is_interrupt
from nanguard._trouble import warn
from nanguard.report import Report

_Policy = Literal["raise", "warn", "skip", "rollback", "debug"]


def _option(default: Any, accepts: Callable[[Any], object], expected: str, **more: Any) -> Any:
    """`variable` is the environment's default for the option, and `tidy` its standard form."""
    metadata = {"accepts": accepts, "expected": expected, **more}
    return dataclasses.field(default=default, metadata=metadata)


def _choice(*choices: object, **more: Any) -> Any:
    return _option(
        choices[0],
        lambda value: (type(value), value) in [(type(choice), choice) for choice in choices],
        "one of " + ", ".join(map(repr, choices)),
        **more,
    )


def _count(default: int, **more: Any) -> Any:
    def accepts(value: Any) -> bool:
        return isinstance(value, numbers.Integral) and type(value) is not bool and int(value) >= 0

    return _option(default, accepts, "a whole number, 0 or more", tidy=int, **more)


def _strings(default: tuple[()] | bool, **more: Any) -> Any:
    def accepts(value: object) -> bool:
        is_flag = isinstance(value, bool) and isinstance(default, bool)
        return is_flag or (isinstance(value, Sequence | set | frozenset) and _are_strings(*value))

    def tidy(value: Any) -> Any:
        return (value,) if isinstance(value, str) else value if type(value) is bool else (*value,)

    return _option(default, accepts, "a string, or a list of strings", tidy=tidy, **more)


def _are_strings(*values: object) -> bool:
    return all(isinstance(value, str) for value in values)


def _is_policy(value: object) -> bool:
    if isinstance(value, type) and issubclass(value, BaseException):  # it would never be raised
        return False
    return callable(value) or (_are_strings(value) and value in _settings.POLICIES)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Keywords:
    """What users may pass. `watch` takes its signature from here, and says what each means."""

    name: str | None = _option(None, _are_strings, "a string")
    on_error: _Policy | Callable[[Report], object] = _option(
        "raise",
        _is_policy,
        f"one of {_settings.POLICIES}, or a function of the report",
        variable=_settings.ON_ERROR,
    )
    at: Sequence[str] = _strings((), variable=_settings.AT)
    via: Literal["callback", "checkify"] = _choice("callback", "checkify")
    ignore: Sequence[str] = _strings((), variable=_settings.IGNORE)
    allow_inf: bool | Sequence[str] = _strings(False, variable=_settings.ALLOW_INF)
    lag: int = _count(0, variable=_settings.LAG)
    keep_inputs: Literal["auto"] | bool = _choice("auto", True, False)
    step: str | Callable[..., Any] | None = _option(
        None,
        lambda value: callable(value) or isinstance(value, str),
        "the path of an argument's leaf, or a function of the arguments that returns the number",
        variable=_settings.STEP,
    )
    state: Mapping[str, str] | None = _option(
        None,
        lambda value: isinstance(value, Mapping) and _are_strings(*value, *value.values()),
        'argument paths and their results: {"state": "return[0]"}',
    )
    max_skips: int = _count(10)
    bundle_dir: str | os.PathLike[str] | None = _option(
        None,
        lambda value: isinstance(value, str | os.PathLike),
        "the path or URL of a folder",
        variable=_settings.BUNDLE_DIR,
        tidy=files.path_or_url,
    )
    history: int = _count(0, variable=_settings.HISTORY)
    spikes: Sequence[str] = _strings((), variable=_settings.SPIKES)
    keep_stable: bool = _choice(False, True)
    diagnose_timeout: float = _option(
        120,
        lambda value: value is None or (isinstance(value, int | float) and value >= 0),
        "a number of seconds, 0 or more",
        variable=_settings.DIAGNOSE_TIMEOUT,
        tidy=lambda value: math.inf if value is None else value,
    )
    find_fixes: bool = _choice(False, True, variable=_settings.FIND_FIXES)
    audit_every: int = _count(0, variable=_settings.AUDIT_EVERY)
    logger: Logger | None = _option(
        None, lambda value: hasattr(value, "error"), "a structlog or stdlib logger"
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Keywords):
    """The keywords after they have been checked, and where they came from.

    Attributes:
        must_match: The options that must fit the function: each glob a leaf, and `state` its
            results. Those from the environment or from `enable` serve many functions, and need not.
        from_switch: Whether its user can set options only through the environment.
        vet: Is shown the function's program before that is compiled, and may raise.
    """

    name: str = ""
    must_match: tuple[str, ...] = ()
    from_switch: bool = False
    vet: Callable[[Trace], None] | None = None

    @functools.cached_property
    def selection(self) -> Selection:
        return Selection(self.ignore, self.allow_inf)

    @property
    def stops(self) -> bool:
        return self.on_error in ("raise", "debug")

    @property
    def restores(self) -> bool:
        """Whether a bad step hands back an older state."""
        return self.on_error in ("skip", "rollback")

    @functools.cached_property
    def keeps_stable(self) -> bool:
        return self.keep_stable or self.on_error == "rollback"

    def named_after(self, fn: object) -> "Options":
        return dataclasses.replace(self, name=self.name or naming.name_of(fn))

    def how_to_set(self, option: str, value: int | list[str]) -> str:
        if not self.from_switch:
            return f"`{option}={value!r}`"
        text = int(value) if isinstance(value, int) else f'"{",".join(value)}"'
        return f"NANGUARD_{option.upper()}={text}"

    def emit(self, event: str, message: str, **fields: Any) -> None:
        """Emit an event about the watched function."""
        emitting.emit(event, message, **{"function": self.name, **fields}, logger=self.logger)

    def on_no_match(self, message: str) -> None:
        """For a selector of `at` that finds nothing in the function."""
        if "at" in self.must_match:
            raise UsageError(message)
        self.emit("nanguard.warning", f"{self.name}: {message}", kind="unchecked", leaves=[])

    def ask_step(self, arguments: Inputs) -> object:
        """What a function in `step=` gives, or raises, for these arguments."""
        try:
            answer = self.step(*arguments[0], **arguments[1]) if callable(self.step) else None
            is_array = isinstance(answer, jax.Array | np.ndarray)
            return answer.copy() if is_array else answer  # type: ignore[union-attr]  # if donated
        except Exception as error:
            if is_interrupt(error):
                raise
            return error

    def as_step(self, answer: object) -> int | None:
        """An answer of `ask_step` as a number. Mistakes in `step=` must not hide a failure."""
        try:
            if isinstance(answer, Exception):
                raise answer
            return None if answer is None else int(np.asarray(answer).flat[0])  # pmap replicates it
        except Exception as error:
            if is_interrupt(error):
                raise
            warn(f"step= of {self.name} gave no number: {error!r}")
            return None


def parse(given: Mapping[str, Any]) -> Options:
    _settings.validate()
    fields = {field.name: field for field in dataclasses.fields(Keywords)}
    values = {
        k: f.metadata["variable"].read() for k, f in fields.items() if "variable" in f.metadata
    }
    for key, value in (values | dict(given)).items():
        if key not in fields:
            choices = nearest(key, fields, most=len(fields))
            raise UsageError(f"watch has no option {key!r}. Its options, nearest first: {choices}.")
        declared = fields[key].metadata
        if value is None and fields[key].default is None:
            values.pop(key, None)
        elif declared["accepts"](value):
            values[key] = declared.get("tidy", lambda value: value)(value)
        else:
            raise UsageError(f"{key}={value!r} is not valid. Use {declared['expected']}.")
    passed = sorted(given.keys() & {"ignore", "allow_inf", "at", "spikes", "step"})
    options = Options(**values, must_match=(*passed, "state"))
    _refuse_conflicts(options)
    return options


def _refuse_conflicts(options: Options) -> None:
    for selector in options.at:
        boundaries.validate(selector)
    if options.on_error == "skip" and options.keep_inputs is False:
        raise UsageError('on_error="skip" returns the inputs, so it needs keep_inputs="auto".')
    if options.state is not None and not options.restores:
        raise UsageError(
            'state= says what on_error="skip" or "rollback" restores. Pass one too, or drop it.'
        )
