"""The part of a report that a diagnosis fills in."""

import dataclasses

from nanguard._diagnosis.explain.facts import Sentence
from nanguard._diagnosis.explain.growth import Growth
from nanguard._diagnosis.fixes.fault import Fault
from nanguard._diagnosis.origin.birth import Birth
from nanguard.report import ArraySummary, Origin, TrailStep

INTERRUPTED_REASON = "diagnosis was interrupted"


@dataclasses.dataclass(frozen=True)
class Finding:
    """Most fields are the report's own.

    Attributes:
        birth: The origin, with its arrays.
        fault: What a fix starts from. None if no edit should be looked for.
        is_given: Whether the bad value was written, or came in, and no arithmetic made it.
        is_copied: Whether it then reached the results with no arithmetic on the way.
        could_be_meant: Whether working programs return such a value, as they do padding.
    """

    verdict: str = "undiagnosed"
    reason: str | None = None
    origin: Origin | None = None
    trail: tuple[TrailStep, ...] = ()
    hint: tuple[Sentence, ...] = ()
    cause: str = "unknown"
    growth: Growth = dataclasses.field(default_factory=Growth)
    onset: int | None = None
    rate: float | None = None
    birth: Birth | None = None
    fault: Fault | None = None
    is_given: bool = False
    is_copied: bool = False
    could_be_meant: bool = False
    was_interrupted: bool = False

    def is_computed_loss(self, array: ArraySummary) -> bool:
        """Nobody means a scalar of +Inf that arithmetic made, whatever went into it."""
        return not array.shape and bool(array.posinf) and not self.is_copied
