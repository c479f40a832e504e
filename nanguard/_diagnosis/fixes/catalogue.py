"""Every rule, in the order in which they are tried. Hints, fixes, tests and docs all read it."""

from collections.abc import Iterator

from nanguard._diagnosis.fixes import choices, identities, limits, logarithms, masking, widening
from nanguard._diagnosis.fixes.fault import Fault

RULES = (
    limits.LIMIT,
    masking.DISCARDED_BRANCH,
    logarithms.LOG_SPACE,
    identities.STABLE_FUNCTION,
    masking.MASK_FIRST,
    logarithms.ONE_EXPONENT,
    identities.SHIFTED_EXPONENT,
    widening.WIDER_FLOAT,
    widening.FLOAT_FOR_INTEGER,
    limits.BESIDE_ZERO,
    masking.UNUSED_ELEMENTS,
    choices.SAFE_DERIVATIVE,
    choices.ZERO_LOG_ZERO,
    masking.ZERO_WEIGHT,
    choices.EMPTY_QUOTIENT,
    choices.EMPTY_ROW,
    choices.EMPTY_EXTREMUM,
    masking.FINITE_MASK,
    masking.MASK_IN_RANGE,
    masking.HIGHER_FLOOR,
    choices.CLAMP,
    choices.CLAMPED_DIFFERENCE,
    choices.INSIDE_THE_RIM,
    choices.JITTER,
    choices.LEAST_NORM,
    choices.SEPARATE_VALUES,
    choices.OWN_EPSILON,
    choices.DROPPED_POLE,
    choices.FLOOR,
)


def advice(fault: Fault) -> Iterator[str]:
    """For a hint: the first rule whose form the program shows. Nothing has been tried."""
    for rule in RULES:
        if form := rule.advised_form(fault):
            is_example = rule.edits is not None and rule.rewrite is None
            yield f"{'For example, write' if is_example else 'Write'} {form}. {rule.explanation}"
            return


def may_be_mended(fault: Fault) -> bool:
    return bool(fault.onward) and any(rule.fits(fault) for rule in RULES)
