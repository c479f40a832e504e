"""With `lag`: the calls whose screens have not been read."""

import collections
import itertools
import threading
import weakref
from collections.abc import Callable

from nanguard._failure import Failure
from nanguard._runners.call import Call
from nanguard._trouble import Contained

order = itertools.count()
_stops: weakref.WeakKeyDictionary[threading.Thread, int] = weakref.WeakKeyDictionary()


class Backlog(dict[threading.Thread, collections.deque[Call]]):
    """Each thread's unread calls, oldest first, so that a failure goes to the run that it is of."""

    def of(self, thread: threading.Thread) -> collections.deque[Call]:
        if (unread := self.get(thread)) is not None:
            return unread
        for ended in [x for x in list(self) if not x.is_alive() and self.is_healthy(x)]:
            self.pop(ended, None)
        return self.setdefault(thread, collections.deque())

    def hand_over(self, lineage: object, old: threading.Thread, new: threading.Thread) -> None:
        """A run has moved to another thread, and its failures go with it."""
        for call in [x for x in list(self.get(old, ())) if x.visit.lineage is lineage]:
            if claim(self[old], call):
                call.thread = new
                self.of(new).append(call)

    def is_healthy(self, thread: threading.Thread) -> bool:
        with Contained():
            return all(call.passes_screen() for call in list(self.get(thread, ())))
        return False


def claim(unread: collections.deque[Call], call: Call) -> bool:
    try:
        unread.remove(call)
    except ValueError:  # it has been taken back, or `sync` has taken it on another thread
        return False
    return True


def catch_up(
    unread: collections.deque[Call],
    lag: int,
    settle: Callable[[Call], object],
    can_wait: Callable[[Call], bool] | None = None,
) -> None:
    """Settle all but the latest `lag` calls. One that `can_wait` holds up the rest of its run."""
    waiting = set()
    for call in list(unread)[: -lag or None]:
        if can_wait and (call.visit.lineage in waiting or can_wait(call)):
            waiting.add(call.visit.lineage)
        elif call in unread:
            settle(call)


def note_stop(thread: threading.Thread) -> None:
    _stops[thread] = next(order)


def follows_from_a_stop(call: Call, failure: Failure) -> bool:
    """Whether the call only took in what another step made, whose failure has since been raised."""
    if call.order < _stops.get(call.thread, -1):
        with Contained():
            return not call.options.selection.passes(failure.recover().inputs)
    return False
