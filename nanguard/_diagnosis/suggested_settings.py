"""The settings that would let a reported value pass. None is offered for a loss or for state."""

from collections.abc import Iterator

from nanguard._arrays import naming
from nanguard._diagnosis.finding import Finding
from nanguard._failure import Failure, Past, Replay
from nanguard._options import Options
from nanguard._trouble import Contained


def offered(
    finding: Finding, failure: Failure, past: Past, replay: Replay, options: Options
) -> Iterator[str]:
    """`allow_inf` comes first, since it keeps the check for NaN."""
    paths = [array.path for array in failure.arrays]

    def setting(option: str) -> str:
        return f"{'set' if options.from_switch else 'pass'} {options.how_to_set(option, paths)}"

    has_nan = any(array.nan for array in failure.arrays)
    is_loss = any(map(naming.says_loss, paths)) or any(
        map(finding.is_computed_loss, failure.arrays)
    )
    if finding.could_be_meant and not (has_nan or is_loss):
        yield f"If the Inf is meant to be there, {setting('allow_inf')}."
    elif finding.is_given and finding.could_be_meant and _are_side_results(failure, past, replay):
        yield f"If the NaN is meant to be there, {setting('ignore')}."
    elif not past.may_have_state and _are_side_results(failure, past, replay):
        yield f'To leave this function unguarded, set NANGUARD_EXCLUDE="{options.name}".'


def _are_side_results(failure: Failure, past: Past, replay: Replay) -> bool:
    """Whether none of the bad leaves can be a loss, a gradient or state."""
    inputs = (leaf for _, leaf in replay.inputs if hasattr(leaf, "shape"))
    state = {(leaf.shape, str(leaf.dtype)) for leaf in inputs if past.may_have_state}
    if any(
        not array.shape
        or (array.shape, array.dtype) in state
        or any(map(naming.says_loss, (failure.function, array.path)))
        for array in failure.arrays
    ):
        return False
    with Contained():
        return past.may_have_state or not any(
            op.site.differentiated for op in replay.trace().for_replay.walk()
        )
    return False
