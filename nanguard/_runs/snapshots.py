"""For `keep_stable`: a few host copies of earlier calls' arguments, to go back to."""

from collections.abc import Callable
from typing import Any

import jax

from nanguard._arrays import naming
from nanguard._errors import Inputs
from nanguard._runners.call import Call
from nanguard._runners.saved import Saved
from nanguard._runs.spikes import Baseline

# By counts and not by the clock, so that a run can be repeated, and its processes agree.
_NEAR, _FAR = 64, 512
_EARLY = (0, 16, 32)
_MARGIN = 4  # steps: the update that does the harm comes before the loss shows it


class Snapshot:
    """One call's arguments.

    Attributes:
        update_count: How many updates the state had been through.
        number: The call's step.
        baseline: The limits for spikes as they were then.
        was_resumed: Whether a rollback has gone back to it. A fault soon after does not tell
            against it, or a burst of faults would take the run back to its start.
    """

    number: Any = None
    was_resumed = False

    def __init__(
        self, arguments: Inputs, update_count: int, baseline: Baseline, earlier: "Snapshot | None"
    ) -> None:
        self.update_count, self.baseline = update_count, baseline.copy()
        leaves, self._tree = naming.flatten(arguments)
        known = dict(enumerate(earlier._saved if earlier else ()))  # frozen weights are kept once
        self._saved: list[Saved] = [
            known[i] if i in known and known[i].is_of(leaf) else Saved(leaf)
            for i, leaf in enumerate(leaves)
        ]
        self._is_ref = [type(leaf) is jax.Ref for leaf in leaves]
        self._positions = {id(leaf): i for i, leaf in enumerate(leaves)}
        self._paths: dict[str, int] = {}

    def name_after(self, call: Call) -> None:
        """Under the switch, a framework's leaves have names only in the program that ran."""
        given = ((path, self._positions.get(id(leaf))) for path, leaf in call.given())
        self._paths = {path: i for path, i in given if i is not None}
        self.number, self._positions = call.number, {}

    def arguments(self) -> Inputs:
        leaves = (saved.restore(may_share=False) for saved in self._saved)
        pairs = zip(leaves, self._is_ref, strict=True)
        return self._tree.unflatten(jax.new_ref(x) if is_ref else x for x, is_ref in pairs)

    def leaves(self, fn: Callable[..., Any], wanted: Callable[[str], bool]) -> dict[str, Any]:
        """New arrays, by path."""
        paths = self._paths
        if any(self._is_ref) or not paths:
            paths = dict(naming.argument_leaves(fn, *self._tree.unflatten(range(len(self._saved)))))
        return {p: self._saved[i].restore(may_share=False) for p, i in paths.items() if wanted(p)}


class Snapshots:
    """At most four: the latest two, and the latest two of those at every 512th update."""

    def __init__(self) -> None:
        self._kept: list[Snapshot] = []

    def take_if_due(
        self, arguments: Inputs, update_count: int, baseline: Baseline
    ) -> Snapshot | None:
        latest = self._kept[-1] if self._kept else None
        if latest and (
            latest.update_count == update_count
            or (update_count % _NEAR and update_count not in _EARLY)
        ):
            return None
        far = [x for x in self._kept if x.update_count % _FAR == 0 or x is self._kept[0]]
        kept = {*self._kept[-1:], *far[-1 if update_count % _FAR == 0 else -2 :]}
        self._kept = [x for x in self._kept if x in kept]  # frees one before the next is made
        self._kept.append(Snapshot(arguments, update_count, baseline, latest))
        return self._kept[-1]

    def before(self, onset: int, failure: int) -> Snapshot | None:
        """The latest that is well before the onset, or else the oldest that is before it at all."""
        earlier = [x for x in self._kept if x.update_count < onset + x.was_resumed]
        safe = [
            x for x in earlier if x.was_resumed or x.update_count < 2 * onset - failure - _MARGIN
        ]
        return safe[-1] if safe else earlier[0] if earlier else None

    def at(self, update_count: int) -> Snapshot | None:
        return next((x for x in self._kept if x.update_count == update_count), None)

    def forget_after(self, update_count: int) -> None:
        self._kept = [x for x in self._kept if x.update_count <= update_count]
