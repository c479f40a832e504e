"""Moves the origin further back, where the operation that failed is only a victim.

Tags end at a finite value, so the search cannot see these. Each refiner walks back from the
operands, and gives the earlier birth if it finds one.
"""

from collections.abc import Callable, Iterator

from nanguard._diagnosis.explain import nan_decisions, wraps
from nanguard._diagnosis.explain.evidence import Evidence
from nanguard._diagnosis.origin.birth import Birth
from nanguard._trouble import Contained

_IN_ORDER: tuple[Callable[[Evidence], Birth | None], ...] = (
    # A NaN stops a solver, whose own NaN then stops the solver of the backward pass.
    *[nan_decisions.birth_behind] * 3,
    wraps.birth_behind,
)


def earlier(evidence: Evidence) -> Iterator[Evidence]:
    """The evidence of each earlier origin, the earliest last."""
    for refine in _IN_ORDER:
        with Contained():  # the origin so far stands
            if not evidence.is_input and (birth := refine(evidence)):
                yield (evidence := evidence.moved_to(birth))
