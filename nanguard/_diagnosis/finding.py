"""The part of a report that a diagnosis fills in."""

import dataclasses

from nanguard._diagnosis.explain.growth import Growth
from nanguard._diagnosis.origin.birth import Birth
from nanguard.report import Origin, TrailStep


@dataclasses.dataclass(frozen=True)
class Finding:
    """Most fields are the report's own.

    Attributes:
        birth: The origin, with its arrays.
        is_given: Whether the bad value was written, or came in, and no arithmetic made it.
        could_be_meant: Whether working programs return such a value, as they do padding.
    """

    verdict: str = "undiagnosed"
    reason: str | None = None
    origin: Origin | None = None
    trail: tuple[TrailStep, ...] = ()
    hint: str | None = None
    cause: str = "unknown"
    growth: Growth = dataclasses.field(default_factory=Growth)
    onset: int | None = None
    birth: Birth | None = None
    is_given: bool = False
    could_be_meant: bool = False
    was_interrupted: bool = False
