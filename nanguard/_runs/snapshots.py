"""Host copies of a few earlier calls: to test the state against, and to go back to."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax

from nanguard._arrays import naming
from nanguard._arrays.predicates import as_array, copy_of, is_deleted, is_on_device
from nanguard._errors import CannotReplay, Inputs
from nanguard._runners.call import Reading, Rerunnable
from nanguard._runners.saved import Saved
from nanguard._runs.spikes import Baseline

# By counts and not by the clock, so that a run can be repeated, and its processes agree.
_NEAR, _FAR = 64, 512
_EARLY = (16, 32)
_MOST = 4
_MOST_BATCH_BYTES = 16 << 20


class Kept(Protocol):
    """One leaf of a snapshot."""

    def is_of(self, leaf: Any) -> bool: ...
    def restore(self, *, may_share: bool) -> Any: ...


class Borrowed:
    """An array that is too large to copy unasked. It serves for as long as its owner keeps it."""

    def __init__(self, leaf: Any) -> None:
        self._leaf = weakref.ref(leaf) if is_on_device(leaf) else None  # numpy's may be refilled

    def is_of(self, leaf: Any) -> bool:
        return False

    def restore(self, *, may_share: bool) -> Any:
        if (leaf := self._leaf and self._leaf()) is None or is_deleted(leaf):
            raise CannotReplay("a batch of this size is kept only with keep_stable=True")
        return leaf if may_share else copy_of(leaf)


@dataclasses.dataclass(eq=False)
class Snapshot:
    """One call. Its fields from `number` on are set once the call has run.

    Attributes:
        update_count: How many updates the state had been through.
        kept: By position among the leaves of its arguments, whose `paths` are known later.
        baseline: The limits for spikes as they were then.
        as_passed: The structure of the user's own arguments, and their leaves, if all are kept.
        number: Its step.
        program: Runs it again, if that needs nothing that the call held.
        reading: What it gave, once it is known to have been healthy.
    """

    update_count: int
    kept: Mapping[int, Kept]
    baseline: Baseline | None = None
    as_passed: tuple[Any, list[tuple[Kept, bool]]] | None = None
    number: Any = None
    paths: Sequence[str] = ()
    program: Rerunnable | None = None
    reading: Reading | None = None

    @classmethod
    def whole(
        cls, update_count: int, leaves: Sequence[Any], arguments: Inputs, earlier: Snapshot | None
    ) -> Snapshot:
        """A framework may stand between the user's `arguments` and the `leaves` of its jit."""
        kept = {i: _known(earlier, i, leaf) or Saved(leaf) for i, leaf in enumerate(leaves)}
        by_identity = {id(leaf): kept[i] for i, leaf in enumerate(leaves)}
        own, tree = naming.flatten(arguments)
        passed = [(by_identity.get(id(x)) or Saved(x), type(x) is jax.Ref) for x in own]
        return cls(update_count, kept, as_passed=(tree, passed))

    @classmethod
    def of_batch(
        cls, update_count: int, leaves: Mapping[int, Any], earlier: Snapshot | None
    ) -> Snapshot:
        kept: dict[int, Kept] = {}
        room = _MOST_BATCH_BYTES
        for i, leaf in leaves.items():
            if (array := as_array(leaf)) is None:
                continue
            if (size := getattr(array, "nbytes", 0)) <= room:
                kept[i], room = _known(earlier, i, leaf) or Saved(leaf), room - size
            else:
                kept[i] = Borrowed(leaf)
        return cls(update_count, kept)

    def by_path(self) -> dict[str, Kept]:
        return {path: self.kept[i] for i, path in enumerate(self.paths) if i in self.kept}

    def arguments(self) -> Inputs:
        assert self.as_passed is not None
        tree, leaves = self.as_passed
        restored = ((kept.restore(may_share=False), is_ref) for kept, is_ref in leaves)
        return tree.unflatten(jax.new_ref(x) if is_ref else x for x, is_ref in restored)  # type: ignore[no-any-return]


def _known(earlier: Snapshot | None, position: int, leaf: Any) -> Kept | None:
    """So that frozen weights are kept once."""
    kept = earlier.kept.get(position) if earlier else None
    return kept if kept is not None and kept.is_of(leaf) else None


class Snapshots:
    """At most four: the latest two, one from before any slow rise, and some of every 512th."""

    def __init__(self) -> None:
        self.kept: list[Snapshot] = []

    def is_due(self, update_count: int) -> bool:
        if not self.kept:
            return True
        is_round = not update_count % _NEAR or update_count in _EARLY
        return is_round and self.kept[-1].update_count != update_count

    def make_room(self, update_count: int, baseline: Baseline) -> Snapshot | None:
        """For one more, which is made only after this has freed one. Gives the latest."""
        feet = [climb.foot.update_count for climb in baseline.climbs if climb.foot]
        calm = [x for x in self.kept if feet and x.update_count <= min(feet)]
        far = [x for x in self.kept if not x.update_count % _FAR or x is self.kept[0]]
        wanted = dict.fromkeys(
            [*self.kept[-1:], *calm[-1:], *far[::-1][: 1 + bool(update_count % _FAR)]]
        )
        self.kept = [x for x in self.kept if x in list(wanted)[: _MOST - 1]]
        return self.kept[-1] if self.kept else None

    def before(self, update_count: int) -> list[Snapshot]:
        """The healthy calls from before the state had been through so many updates."""
        return [x for x in self.kept if x.update_count < update_count and x.reading is not None]

    def forget_from(self, update_count: int) -> None:
        self.kept = [x for x in self.kept if x.update_count < update_count]
