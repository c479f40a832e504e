"""The facts of one failure, as frozen data that holds no device arrays."""

from __future__ import annotations

import dataclasses
import types
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

from nanguard._render import page, strict_json, text

__all__ = [
    "ArraySummary",
    "Fix",
    "Frame",
    "GrowthStage",
    "LibraryFrame",
    "Origin",
    "Report",
    "Shard",
    "TrailStep",
    "WhatIf",
]

_SCHEMA = 1
_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shard:
    """One device's part of a sharded array; `index` reads like `[4:6, :]`."""

    device: str = ""
    index: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ArraySummary:
    """One array's type, residency and statistics.

    The counts are None where there are no numbers to count: a deleted or abstract array, a PRNG
    key. `min`, `max`, `mean` and `std` cover the finite elements (their magnitudes, if complex),
    and are None if there are none.
    """

    path: str = ""
    shape: tuple[int, ...] = ()
    rank: int = 0
    dtype: str = ""
    residency: str = ""
    nan: int | None = None
    posinf: int | None = None
    neginf: int | None = None
    finite: int | None = None
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    first_bad: tuple[int, ...] | None = None
    bad_shards: tuple[Shard, ...] = ()

    def __str__(self) -> str:
        return text.format_summary(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Frame:
    """One frame of a Python call stack."""

    file: str = ""
    line: int = 0
    function: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class LibraryFrame(Frame):
    """A frame inside an installed package, with the text of its line."""

    source: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Origin:
    """Where the bad value was born: an operation, or the argument that `input` names.

    `stack` is outermost first. `values` holds the operands at element `index`, and `value` the
    result there, with `"nan"`, `"inf"`, `"-inf"` and complex numbers as strings. `file` and `line`
    are the user's; if that line calls a library, `inside` is the library's line that computes.
    `layer` says which of the layers that share the line it was, as `layers[2]`.
    """

    kind: str = "nan"
    input: str | None = None
    primitive: str | None = None
    phase: str = "forward"
    file: str | None = None
    line: int | None = None
    source: str | None = None
    stack: tuple[Frame, ...] = ()
    scope: str = ""
    iterations: tuple[int, ...] = ()
    index: tuple[int, ...] = ()
    grid_index: tuple[int, ...] | None = None
    operands: tuple[ArraySummary, ...] = ()
    result: ArraySummary | None = None
    values: tuple[float | str, ...] = ()
    value: str | None = None
    inside: LibraryFrame | None = None
    layer: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrailStep:
    """A line that the bad value passed through, and its `kind` on leaving that line."""

    primitive: str = ""
    kind: str = "nan"
    file: str | None = None
    line: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class GrowthStage:
    """A place on the large values' way to an overflow: an argument, an operation, or a constant.

    `absmax` is the magnitude there of the largest value that fed the next stage.
    """

    input: str | None = None
    primitive: str | None = None
    file: str | None = None
    line: int | None = None
    scope: str = ""
    absmax: float = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class WhatIf:
    """A change to the failing call that diagnosis really ran, and whether that was finite."""

    change: str = ""
    finite: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fix:
    """An edit of one `file`, which has been run on the failing call. `diff` is a unified diff.

    One that `is_exact` computes the same function in real arithmetic. Any other chooses a value
    where mathematics gives none, and its `explanation` says which.
    """

    rule: str = ""
    file: str = ""
    diff: str = ""
    is_exact: bool = False
    explanation: str = ""

    def __str__(self) -> str:
        return f"{text.fix_heading(self)}\n\n{self.diff}"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """What went wrong in one call. `str(report)` is the text that the exception shows."""

    function: str = ""
    step: int | None = None
    context: str = ""
    arrays: tuple[ArraySummary, ...] = ()
    origin: Origin | None = None
    trail: tuple[TrailStep, ...] = ()
    verdict: str = "undiagnosed"
    reason: str | None = None
    cause: str = "unknown"
    onset: int | None = None
    rate: float | None = None
    growth: tuple[GrowthStage, ...] = ()
    hint: str | None = None
    what_ifs: tuple[WhatIf, ...] = ()
    fixes: tuple[Fix, ...] = ()
    fix_status: str | None = None
    history: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    environment: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    # For the HTML page only: too bulky for logs.
    _exhibits: Mapping[str, Any] = dataclasses.field(
        default_factory=dict, compare=False, repr=False
    )

    # The hint's sentences with their claims as data, for the tests to check.
    _facts: tuple[Any, ...] = dataclasses.field(default=(), compare=False, repr=False)
    # For `nanguard fix --apply`: each fix's file, before and after.
    _edits: tuple[tuple[bytes, bytes], ...] = dataclasses.field(
        default=(), compare=False, repr=False
    )

    def to_dict(self) -> dict[str, Any]:
        """Return the report as strict JSON data, schema 1."""
        fields = dataclasses.asdict(self)
        del fields["_exhibits"], fields["_facts"], fields["_edits"]
        return {"schema": _SCHEMA, **strict_json.strict(fields)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Report:
        """Read what `to_dict` wrote. Keys from a later release are passed over."""
        return _read(cls, data)

    def __str__(self) -> str:
        return text.format_report(self)

    def _repr_html_(self) -> str | None:
        try:
            return page.fragment(self)
        except ImportError:
            return None  # without the `html` extra, notebooks fall back on text

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def _read(cls: type[_T], data: Any) -> _T:
    if not isinstance(data, Mapping):
        raise ValueError(f"Expected a JSON object for {cls.__name__}, got {type(data).__name__}.")
    hints = typing.get_type_hints(cls)
    return cls(**{key: _read_field(hints[key], data[key]) for key in hints if key in data})


def _read_field(hint: Any, value: Any) -> Any:
    if value is None:
        return None
    if isinstance(hint, types.UnionType):
        hint = typing.get_args(hint)[0]
    if typing.get_origin(hint) is tuple and isinstance(value, list | tuple):
        return tuple(_read_field(typing.get_args(hint)[0], item) for item in value)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return _read(hint, value)
    return value
