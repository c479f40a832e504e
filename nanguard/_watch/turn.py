"""One top-level call, from before its dispatch until the loop has a state again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from nanguard._arrays import screening
from nanguard._arrays.predicates import is_deleted
from nanguard._arrays.scalars import Limits
from nanguard._audit.result import Audit
from nanguard._compat import arrays
from nanguard._errors import Inputs
from nanguard._failure import Replay
from nanguard._runners.call import Call, Preview
from nanguard._runs.registry import Visit
from nanguard._signals import Hold
from nanguard._trouble import Contained

if TYPE_CHECKING:
    from nanguard._watch.guard import Guard


class Turn:
    """The runner's `Caller`. It holds signals back while the loop's own arguments are gone.

    Attributes:
        leaves: The arguments' leaves, which are the loop's own arrays.
        step: What `step=` has read from those.
        call: Set once it has been dispatched.
        failed: The call of the same run that has failed, and the way back to its inputs. With `lag`
            that is an earlier one.
        stops: Whether that failure is going to be raised.
        on_success: Runs once the function has turned out to work.
    """

    leaves: Sequence[Any]
    visit: Visit
    call: Call | None = None
    hold: Hold | None = None
    failed: tuple[Call, Callable[[], Replay]] | None = None
    on_success: Callable[[], None] | None = None
    audit: Audit | None = None
    step: Any = None
    stops = is_audited = _is_whole = False

    def __init__(self, guard: Guard, arguments: Inputs) -> None:
        self._guard, self.arguments = guard, arguments
        if callable(guard.options.step):
            self.step = guard.options.ask_step(arguments)
        if every := guard.options.audit_every:
            self.is_audited = guard.calls % every == 0

    def preview(self, program: Preview) -> None:
        self.audit = self._guard.auditor.audit(program)

    def enter(self, leaves: Sequence[Any], *, donates: bool) -> Limits:
        guard, self.leaves = self._guard, leaves
        if isinstance(guard.options.step, str):
            self.step = guard.step_leaf.copies(leaves)
        self.visit = guard.runs.enter(leaves, self.arguments)
        if donates and self.hold is None:
            self.hold = Hold(lambda: not any(map(is_deleted, leaves)))
        return self.visit.run.baseline.limits

    def take(self, call: Call) -> Any:
        self.call = call
        if self.hold or call.has_donated():
            self.hold_signals()
        if self.on_success:
            self.on_success()
        return self._guard.take(self, call)

    def hold_signals(self) -> None:
        hold = self.hold = self.hold or Hold()
        hold.is_safe, hold.make_whole = bool, self.make_whole

    def wait_for(self, call: Call) -> bool:
        """Whether its screen passes. A signal may end the wait, unless the host decides a skip."""
        if (hold := self.hold) is None:
            return call.passes_screen()
        if call.skips_itself or call.options.on_error != "skip":
            hold.is_done = functools.partial(_is_done, call)
        try:
            return call.passes_screen()
        finally:
            hold.is_done = None

    def make_whole(self) -> bool:
        """Leave the loop with a good state, as if this call had not been made. Says if it could."""
        if not self._is_whole and self.call is not None:
            with Contained(expected=Exception), screening.undisturbed():
                if self.failed and self.stops:
                    self.failed[0].put_back(self.failed[1]())
                self._is_whole = self._revive(self.call)
        return self._is_whole

    def _revive(self, call: Call) -> bool:
        named = zip(call.roles.inputs, self.leaves, strict=False)
        if not (donated := {path: leaf for path, leaf in named if is_deleted(leaf)}):
            return True
        recover = call.replay
        if self.failed and (self.failed[0] is call or self.stops or call.replaced is not None):
            failed, recover = self.failed
            if failed is not call:  # this call's own state was bad, and its batch is another
                donated = {
                    path: donated[path] for path in {*call.roles.state.values()} & {*donated}
                }
        inputs = dict(recover().inputs)
        state = [(path, inputs[path]) for path in donated.keys() & call.roles.weights]
        if call.lag and not screening.Selection(allow_inf=True).passes(state):
            return False  # a state that is gone cannot be saved by mistake
        for path, leaf in donated.items():
            arrays.revive(leaf, inputs[path])
        return True

    def end(self, *, returns: bool) -> Callable[[], object]:
        """Gives what lets held signals go: at once or, if the result is needed, just after."""
        if (hold := self.hold) is None:
            return bool
        hold.is_safe = hold.make_whole = bool
        if not returns:
            self.make_whole()
        needs_result = self.call is not None and (self.failed or self.call.has_donated())
        return functools.partial(hold.release, after_return=returns and bool(needs_result))


def _is_done(call: Call) -> bool:
    return all(map(screening.is_ready, call.screens))
