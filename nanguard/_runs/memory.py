"""What a guard remembers of earlier calls, and what that adds to a failure."""

import itertools
import threading
import weakref
from typing import Any

from nanguard._failure import Failure, Past
from nanguard._options import Options
from nanguard._runners.call import Call, LeafTypes
from nanguard._runs import series
from nanguard._runs.course import ScalarHistory
from nanguard._runs.leaf_sizes import Charts, LeafSizes
from nanguard._runs.snapshots import Snapshot
from nanguard._trouble import Contained


class RunHistory:
    """A `ScalarHistory` for each thread, and with `history=` one `Recorder` for them all."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.recorder = LeafSizes(options.history) if options.history else None
        self._charts, self._count = Charts(), itertools.count()
        self._courses = weakref.WeakKeyDictionary[threading.Thread, ScalarHistory]()
        self._latest = ScalarHistory()  # for a thread that only looks on

    def course_of(self, thread: threading.Thread) -> ScalarHistory:
        if (course := self._courses.get(thread)) is None:
            course = self._latest = self._courses[thread] = ScalarHistory()
        return course

    def note(self, call: Call, *, passes: bool) -> None:
        options, course = self._options, self.course_of(call.thread)
        course.add(call, counts=passes or not options.restores)
        if self.recorder is not None:
            self.note_sizes(options.as_step(call.number), call.checked, call.sizes)
        if call.scalars.watched and passes:
            course.baseline.add(call.watched_values())

    def note_sizes(self, step: int | None, checked: LeafTypes, sizes: Any) -> None:
        assert self.recorder is not None
        with Contained("lost a step of history="):
            if growth := self.recorder.add(next(self._count), step, checked, sizes):
                growth.emit(self._options, step)
            self._charts.send(self._options.name, self.recorder.series.points[-1])

    def note_spike(self, call: Call, failure: Failure) -> bool:
        """Gives True if it is the one that makes a new level of them."""
        options, course = self._options, self.course_of(call.thread)
        if not (
            failure.spike and course.baseline.add_spike(call.watched_values(), options.max_skips)
        ):
            return False
        course.stalls, path = 0, failure.spike.path
        message = f"{path} of {options.name} keeps spiking, so that counts as normal from now on."
        options.emit("nanguard.warning", message, step=failure.step, kind="new_level", leaf=path)
        return True

    def history(self) -> dict[str, Any]:
        course = self._courses.get(threading.current_thread(), self._latest)
        scalars = course.series.columns(self._options.as_step)
        return series.for_a_report(scalars, self._sizes(), self._options.history)

    def _sizes(self) -> list[series.Column]:
        return self.recorder.series.columns(self._options.as_step) if self.recorder else []

    def look_back(self, failure: Failure, call: Call | None) -> tuple[Past, Snapshot | None]:
        """The failure's past, and a snapshot from before its onset. No `call` if it was traced."""
        with Contained("could not look back over the run"):
            sizes, window = self._sizes(), self._options.history
            leaves = [rise for x in sizes if (rise := x.rise(x.update_counts[-1]))]
            leaves.sort(key=lambda rise: rise.onset)
            if call is None:
                history = series.for_a_report([], sizes, window)
                return Past(history=history, rise=leaves[0] if leaves else None), None
            course = self.course_of(call.thread)
            scalars = course.series.columns(self._options.as_step)
            rises = [rise for x in scalars if (rise := x.rise(call.update_count))]
            if rises or leaves:
                schedules = call.roles.schedules(lambda: call.trace(failure.recover))
                rises = [x for x in rises if x.path not in schedules]
                rises += [x for x in leaves if x.path not in schedules][:1]
            onset = min([call.update_count, *(x.update_count for x in rises)])
            history = series.for_a_report(scalars, sizes, window)
            past = Past(history=history, rise=rises[0] if rises else None)
            return past, course.snapshots.before(onset, call.update_count)
        return Past(), None
