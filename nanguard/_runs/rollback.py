"""`on_error="rollback"`: hands back a state from before the onset, in place of the newest."""

from collections.abc import Callable, Mapping
from typing import Any

from nanguard._arrays import screening
from nanguard._errors import CannotReplay
from nanguard._failure import Failure, Past
from nanguard._options import Options
from nanguard._runners.call import Call
from nanguard._runs.course import ScalarHistory
from nanguard._runs.snapshots import Snapshot
from nanguard._trouble import Contained

_NO_WORSE = 0.25  # as a share


def roll_back(
    fn: Callable[..., Any],
    failed: Call,
    failure: Failure,
    past: Past,
    course: ScalarHistory,
    stable: Snapshot | None,
) -> Any:
    """Change the newest call's result. Gives the step whose state that is, or raises."""
    newest, options = course.newest, failed.options
    if newest is None:
        raise CannotReplay("it was found after the last call, whose result had been handed back")
    outputs = {path: x for path, x in newest.outputs(of_refs=True) if x is not None}
    newest.roles.require_state()
    pairs = newest.roles.state
    held = set(pairs.values())
    if stable is None and past.rise is None:  # the first call of all has failed
        stable = course.snapshots.at(failed.update_count)
    if stable is None:
        raise CannotReplay("no snapshot is from before the onset")
    data = stable.leaves(fn, lambda path: path not in held)
    columns = course.series.columns(options.as_step)
    earlier = (x.before(stable.update_count + 1) for x in columns)
    then = {x.path: x.values[-1] for x in earlier if stable.update_count in x.update_counts}
    if past.rise is None and _is_sound(failed, failure, data, then, pairs):
        _count(course, failed.update_count, options)
        old, number = dict(failure.recover().inputs), failed.number
    else:
        _count(course, stable.update_count, options)
        old, number = stable.leaves(fn, held.__contains__), stable.number
        stable.was_resumed = True
        course.baseline.go_back_to(stable.baseline)
    if missing := held - old.keys():
        raise CannotReplay(f"{min(missing)} is not among the arguments that were kept")
    restored = newest.roles.restored(old, outputs, lambda: failed.trace(failure.recover))
    if not options.selection.passes(restored.items()):
        raise CannotReplay("the state to go back to is bad too")
    newest.result = newest.result_with(restored)
    return number


def _count(course: ScalarHistory, update_count: int, options: Options) -> None:
    stalls = 0 if update_count > course.stalled_at else course.stalls
    if stalls >= options.max_skips:
        raise CannotReplay(f"max_skips={options.max_skips} rollbacks have brought no progress")
    course.stalls, course.stalled_at, course.update_count = (
        stalls + 1,
        max(update_count, course.stalled_at),
        update_count,
    )
    course.snapshots.forget_after(update_count)


def _is_sound(
    call: Call,
    failure: Failure,
    data: Mapping[str, Any],
    then: Mapping[str, float],
    pairs: Mapping[str, str],
) -> bool:
    """Whether the state that came in does as well on the snapshot's batch as the snapshot did.

    Then the fault was in this call's batch, and only this call needs to be taken back.
    """
    paths = call.scalars.paths[: call.scalars.watched or None]
    telling = then.keys() - pairs.keys() - call.roles.schedules(lambda: call.trace(failure.recover))
    judged = [i for i, path in enumerate(paths) if path in telling]
    with Contained(expected=Exception):  # the batches may differ in shape
        replay = failure.recover()
        if judged and replay.rerun is not None and replay.inputs_are_exact:
            now = call.scalars.values(screen := replay.rerun(data))
            allowed = {i: then[paths[i]] + _NO_WORSE * abs(then[paths[i]]) for i in judged}
            return screening.passes([screen]) and all(now[i] <= allowed[i] for i in judged)
    return False
