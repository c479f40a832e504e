"""Every environment variable: its type, default and help. Nothing else reads the environment."""

import dataclasses
import math
import os
import re
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from nanguard._errors import UsageError, nearest
from nanguard._trouble import warn

_T = TypeVar("_T")

_QUOTES = "'\"\u2018\u2019\u201c\u201d"
POLICIES = ("raise", "warn", "skip", "debug", "rollback")
BOUNDARY = re.compile(r"inputs|ops|op:.+|scope:.+")
_TRUE, _FALSE = ("1", "true", "on", "yes"), ("0", "false", "off", "no")


@dataclasses.dataclass(frozen=True)
class Setting(Generic[_T]):
    """One environment variable. It is read when it is needed, never cached."""

    name: str
    kind: str
    parse: Callable[[str], _T]
    default: _T
    help: str

    def __post_init__(self) -> None:
        ALL.append(self)

    @property
    def text(self) -> str:
        return os.environ.get(self.name, "").strip()

    @property
    def default_text(self) -> str:
        if self.default is False:
            return "off"
        return "none" if self.default in (None, ()) else str(self.default)

    def read(self) -> _T:
        """The current value. Unset and empty both mean the default."""
        try:
            text = self.text if self.parse in (_path, _local_path) else _uncommented(self.text)
            return self.parse(text) if text else self.default
        except ValueError as choices:
            raise UsageError(f"{self.name}={self.text!r} is not valid. Use {choices}.") from None


ALL: list[Setting[Any]] = []


def _boolean(text: str) -> bool:
    word = _unquoted(text).lower()
    if word not in _TRUE + _FALSE:
        raise ValueError(f"{'/'.join(_TRUE)} or {'/'.join(_FALSE)}")
    return word in _TRUE


def _policy(text: str) -> str:
    word = _unquoted(text).lower()
    if word not in POLICIES:
        raise ValueError(f"one of {', '.join(POLICIES)}")
    return word


def _globs(text: str, separators: str = r",;\s") -> tuple[str, ...]:
    """Inside a key's brackets, separators and quotes are part of the glob."""
    text = _unquoted(text) if _unquoted(text).startswith("[") else text
    if text.startswith(("[", "(")):  # a list, as Python or JSON writes it
        text = text[1:-1]
    parts = re.findall(rf"(?:\[[^\]]*\]|<[^>]*>|[^{separators}])+", text)
    return tuple(filter(None, (part.strip().strip(_QUOTES).strip() for part in parts)))


def _leaf(text: str) -> str | None:
    if len(globs := _globs(text)) > 1 or text.isdecimal():
        raise ValueError("the path of one argument's leaf, such as state.step")
    return globs[0] if globs else None


def _boolean_or_globs(text: str) -> bool | tuple[str, ...]:
    return _boolean(text) if _unquoted(text).lower() in _TRUE + _FALSE else _globs(text)


def _boundaries(text: str) -> tuple[str, ...]:
    parts = (part.partition(":") for part in _globs(re.sub(r"\s*:\s*", ":", text)))
    found = tuple(kind.lower() + colon + name for kind, colon, name in parts)
    if not all(map(BOUNDARY.fullmatch, found)):
        raise ValueError("inputs, ops, op:<primitive> or scope:<glob>, with commas between")
    return found


def _count(text: str) -> int:
    if not _unquoted(text).isdecimal():
        raise ValueError("a whole number, 0 or more")
    return int(_unquoted(text))


def _seconds(text: str) -> float:
    word = _unquoted(text).lower()
    if word in ("inf", "none"):
        return math.inf
    if not (number := re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?) ?s?", word)):
        raise ValueError("a number of seconds, such as 600; or inf for no limit")
    return float(number[1])


def _path(text: str) -> str:
    return os.path.expanduser(_unquoted(text))


def _local_path(text: str) -> str:
    if "://" in text:
        raise ValueError("a local path, not a URL")
    return _path(text)


def _uncommented(text: str) -> str:
    """Docker's env files leave a comment on. Inside a key's brackets, `#` is part of the key."""
    return re.sub(r"(\[[^\]]*\])|(?:^|\s)#[^\r\n]*", r"\1", text).strip()


def _unquoted(text: str) -> str:
    """Docker's env files and cmd.exe leave the quotes on."""
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] in "'\"" else text


SWITCH: Setting[bool | None] = Setting(
    "NANGUARD",
    "boolean",
    _boolean,
    None,
    "On: guard every top-level jitted call. Off: turn every check off. Unset: do as the code says.",
)
ON_ERROR = Setting(
    "NANGUARD_ON_ERROR",
    "policy",
    _policy,
    "raise",
    "The default for `on_error`: raise, warn, skip, rollback or debug.",
)
LAG = Setting(
    "NANGUARD_LAG", "number", _count, 0, "The default for `lag`: how many calls late to look."
)
HISTORY = Setting(
    "NANGUARD_HISTORY", "number", _count, 0, "The default for `history`: how many steps to keep."
)
AT: Setting[tuple[str, ...]] = Setting(
    "NANGUARD_AT", "boundaries", _boundaries, (), "The default for `at`: boundaries to check too."
)
SPIKES: Setting[tuple[str, ...]] = Setting(
    "NANGUARD_SPIKES", "globs", _globs, (), "The default for `spikes`: scalars that may not spike."
)
STEP: Setting[str | None] = Setting(
    "NANGUARD_STEP", "leaf", _leaf, None, "The default for `step`: the leaf that counts steps."
)
IGNORE: Setting[tuple[str, ...]] = Setting(
    "NANGUARD_IGNORE", "globs", _globs, (), "The default for `ignore`: leaves that are not checked."
)
ALLOW_INF: Setting[bool | tuple[str, ...]] = Setting(
    "NANGUARD_ALLOW_INF",
    "boolean or globs",
    _boolean_or_globs,
    False,
    "The default for `allow_inf`: leaves where Inf is legal.",
)
DIAGNOSE_TIMEOUT: Setting[float] = Setting(
    "NANGUARD_DIAGNOSE_TIMEOUT",
    "seconds",
    _seconds,
    120,
    "The default for `diagnose_timeout`; `inf` for no limit.",
)
FIND_FIXES = Setting(
    "NANGUARD_FIND_FIXES",
    "boolean",
    _boolean,
    False,
    "The default for `find_fixes`: try edits after a failure, and put the diff in the report.",
)
AUDIT_EVERY = Setting(
    "NANGUARD_AUDIT_EVERY",
    "number",
    _count,
    0,
    "The default for `audit_every`: audit call 0, and every n-th after it.",
)
BUNDLE_DIR: Setting[str | None] = Setting(
    "NANGUARD_BUNDLE_DIR",
    "folder or URL",
    _path,
    None,
    "The default for `bundle_dir`: where crash bundles go.",
)
BUNDLE_LIMIT_MB = Setting(
    "NANGUARD_BUNDLE_LIMIT_MB",
    "number",
    _count,
    2048,
    "The most data that one crash bundle may hold, when it is written or opened.",
)
ONLY: Setting[tuple[str, ...]] = Setting(
    "NANGUARD_ONLY",
    "globs",
    _globs,
    (),
    "The global switch guards only functions with these names.",
)
EXCLUDE: Setting[tuple[str, ...]] = Setting(
    "NANGUARD_EXCLUDE",
    "globs",
    _globs,
    (),
    "The global switch passes over functions with these names.",
)
LOG: Setting[str | None] = Setting(
    "NANGUARD_LOG", "file", _local_path, None, "Append every event to this file, as JSON lines."
)
INTERPRET = Setting(
    "NANGUARD_INTERPRET",
    "boolean",
    _boolean,
    False,
    "Run watched steps eagerly, and raise from the guilty line.",
)
DUMP: Setting[str | None] = Setting(
    "NANGUARD_DUMP",
    "folder",
    _local_path,
    None,
    "Write each guarded compilation's jaxprs and HLO here.",
)
DUMP_ONLY: Setting[tuple[str, ...]] = Setting(
    "NANGUARD_DUMP_ONLY",
    "globs",
    lambda text: _globs(text, ",;"),  # `name=` may hold a space
    (),
    "Dump only functions with these names.",
)


def checks_are_off() -> bool:
    return SWITCH.read() is False


def validate() -> None:
    """Refuse bad values, and warn of variables that look like ours and are not."""
    names = [setting.name for setting in ALL]
    for name in os.environ:
        if name.upper().startswith("NANGUARD") and name not in names:
            choices = nearest(name.upper(), names, most=len(names))
            warn(f"{name} is not a nanguard setting. Valid names: {choices}.")
    for setting in ALL:
        setting.read()
