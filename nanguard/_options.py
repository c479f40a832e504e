"""The options of `watch`, checked once, when a function is decorated."""

import dataclasses
import math
import numbers
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np

from nanguard import _settings
from nanguard._arrays import naming
from nanguard._arrays.screening import Selection
from nanguard._errors import UsageError, nearest
from nanguard._program import boundaries
from nanguard.report import Report


class Given(TypedDict, total=False):
    """The keywords of `watch` and `enable`."""

    name: str | None
    on_error: Literal["raise", "warn", "skip", "debug"] | Callable[[Report], object]
    at: str | Sequence[str]
    via: Literal["callback", "checkify"]
    ignore: str | Sequence[str]
    allow_inf: bool | str | Sequence[str]
    lag: int
    keep_inputs: Literal["auto"] | bool
    step: Callable[..., Any] | None
    state: Mapping[str, str] | None
    max_skips: int
    bundle_dir: str | os.PathLike[str] | None
    history: int
    diagnose_timeout: float
    logger: Any


@dataclasses.dataclass(frozen=True)
class Options:
    name: str | None = None
    on_error: Any = "raise"
    at: tuple[str, ...] = ()
    via: str = "callback"
    ignore: tuple[str, ...] = ()
    allow_inf: bool | tuple[str, ...] = False
    lag: int = 0
    keep_inputs: str | bool = "auto"
    step: Callable[..., Any] | None = None
    state: Mapping[str, str] | None = None
    max_skips: int = 10
    bundle_dir: str | None = None
    history: int = 0
    diagnose_timeout: float = 120
    logger: Any = None
    # Globs from the environment or `enable` serve many functions, and need not match in each.
    must_match: frozenset[str] = frozenset()
    from_switch: bool = False

    @property
    def selection(self) -> Selection:
        return Selection(self.ignore, self.allow_inf)

    @property
    def stops(self) -> bool:
        return self.on_error in ("raise", "debug")

    def as_step(self, answer: Any) -> int | None:
        """What `step=` gave, or raised, as a number. Its mistakes must not hide a failure."""
        try:
            if isinstance(answer, Exception):
                raise answer
            return None if answer is None else int(np.asarray(answer).flat[0])  # pmap replicates it
        except Exception as error:
            warnings.warn(f"step= of {self.name} gave no number: {error!r}", stacklevel=1)
            return None

    def check_globs(self, input_paths: Sequence[str], output_paths: Sequence[str | None]) -> None:
        outputs = [path for path in output_paths if path is not None]
        everything = [*outputs, *input_paths]
        checked = everything if "inputs" in self.at else outputs
        for option, paths in (("ignore", checked), ("allow_inf", everything)):
            globs = getattr(self, option) if option in self.must_match else ()
            for glob in () if isinstance(globs, bool) else globs:
                if not any(naming.matches(path, [glob]) for path in paths):
                    raise UsageError(
                        f"{option}={glob!r} matches no checked leaf of {self.name}. "
                        f"Nearest: {nearest(glob, paths)}."
                    )


def parse(given: Mapping[str, Any]) -> Options:
    _settings.validate()
    for key in given:
        if key not in _PARSERS:
            choices = nearest(key, _PARSERS, most=len(_PARSERS))
            raise UsageError(f"watch has no option {key!r}. Its options, nearest first: {choices}.")
    defaults = {
        "on_error": _settings.ON_ERROR.read(),
        "ignore": _settings.IGNORE.read(),
        "allow_inf": _settings.ALLOW_INF.read(),
        "bundle_dir": _settings.BUNDLE_DIR.read(),
    }
    values = {key: _PARSERS[key](key, value) for key, value in {**defaults, **given}.items()}
    options = Options(**values, must_match=frozenset(given))
    _refuse_conflicts(options)
    return options


def _refuse_conflicts(options: Options) -> None:
    skips = options.on_error == "skip"
    if skips and options.lag:
        raise UsageError(
            'on_error="skip" cannot work with lag: the bad state has been returned by the time '
            "the failure is seen. Use lag=0."
        )
    if skips and options.keep_inputs is False:
        raise UsageError('on_error="skip" returns the inputs, so it needs keep_inputs="auto".')
    if options.state is not None and not skips:
        raise UsageError(
            'state= says what on_error="skip" restores. Pass that too, or drop state=.'
        )


def _refuse(key: str, value: Any, expected: str) -> UsageError:
    return UsageError(f"{key}={value!r} is not valid. Use {expected}.")


def _optional(accepts: Callable[[Any], bool], expected: str) -> Callable[[str, Any], Any]:
    def parser(key: str, value: Any) -> Any:
        if value is not None and not accepts(value):
            raise _refuse(key, value, expected)
        return value

    return parser


def _choice(*choices: Any) -> Callable[[str, Any], Any]:
    def parser(key: str, value: Any) -> Any:
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            raise _refuse(key, value, "one of " + ", ".join(map(repr, choices)))
        return value

    return parser


def _policy(key: str, value: Any) -> Any:
    if not (callable(value) or (isinstance(value, str) and value in _settings.POLICIES)):
        raise _refuse(key, value, f"one of {_settings.POLICIES}, or a function of the report")
    return value


def _strings(key: str, value: Any) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else value
    if not (
        isinstance(items, Sequence | set | frozenset) and all(isinstance(x, str) for x in items)
    ):
        raise _refuse(key, value, "a string, or a list of strings")
    return tuple(items)


def _selectors(key: str, value: Any) -> tuple[str, ...]:
    selectors = _strings(key, value)
    for selector in selectors:
        boundaries.validate(selector)
    return selectors


def _count(key: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 0:
        raise _refuse(key, value, "a whole number, 0 or more")
    return int(value)


def _seconds(key: str, value: Any) -> float:
    if value is None:
        return math.inf
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise _refuse(key, value, "a number of seconds, 0 or more")
    return value


def _folder(key: str, value: Any) -> str | None:
    _optional(lambda path: isinstance(path, str | os.PathLike), "the path of a folder")(key, value)
    return None if value is None else os.path.abspath(os.path.expanduser(value))


def _is_path_map(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(x, str) for x in (*value, *value.values()))


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "name": _optional(lambda value: isinstance(value, str), "a string"),
    "on_error": _policy,
    "at": _selectors,
    "via": _choice("callback", "checkify"),
    "ignore": _strings,
    "allow_inf": lambda key, value: value if isinstance(value, bool) else _strings(key, value),
    "lag": _count,
    "keep_inputs": _choice("auto", True, False),
    "step": _optional(callable, "a function of the step's arguments that returns its number"),
    "state": _optional(_is_path_map, 'argument paths and their results: {"state": "return[0]"}'),
    "max_skips": _count,
    "bundle_dir": _folder,
    "history": _count,
    "diagnose_timeout": _seconds,
    "logger": _optional(lambda value: hasattr(value, "error"), "a structlog or stdlib logger"),
}
