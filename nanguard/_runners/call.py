"""What every runner has in common: the record of a call, and the guard that it goes to."""

from __future__ import annotations

import abc
import functools
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from nanguard._arrays import naming, scalars, screening, statistics
from nanguard._arrays.predicates import is_deleted, is_on_device
from nanguard._arrays.scalars import Limits, Scalars
from nanguard._errors import CannotReplay, Inputs
from nanguard._failure import Failure, Replay
from nanguard._options import Options
from nanguard._program.trace import Trace
from nanguard._roles import Roles
from nanguard._trouble import Contained
from nanguard.report import ArraySummary

if TYPE_CHECKING:
    from nanguard._runs.registry import Visit

LeafTypes = Sequence[tuple[str, Any]]  # each checked leaf's path and dtype


class Reading(NamedTuple):
    """What one run of a step gave: whether all was finite, and its scalar results by path."""

    is_finite: bool
    scalars: Mapping[str, float]

    @classmethod
    def of_screen(cls, carried: Scalars, screen: np.ndarray) -> Reading:
        values = carried.values(screen)
        return cls(screening.is_finite(screen), dict(zip(carried.paths, values, strict=True)))

    @classmethod
    def of_outputs(cls, outputs: naming.NamedLeaves, selection: screening.Selection) -> Reading:
        found = {path: float(np.mean(x)) for path, x in outputs if scalars.is_scalar(x)}
        return cls(selection.passes(outputs), found)


class Rerunnable(NamedTuple):
    """A step to try on other inputs, by path, with no effects. It uses up the `donated` ones."""

    run: Callable[[Mapping[str, Any]], Reading]
    donated: Collection[str] = ()


class Call(abc.ABC):
    """One top-level call that has been dispatched. Making one must cost next to nothing.

    Attributes:
        skips_itself: Whether the program has put the old state in place of a bad one.
        lag: How many calls late its screens may be read.
        result: What the function returned.
        screens: One for each group of devices.
        checked: The leaves that they cover.
        scalars: The scalars that the first one carries, and their `limits`.
        sizes: With `history=`, the `sizes.measure` of those leaves.
        replaced: What has been put in place of its outputs, by path.
        number: The step, or a scalar that holds it. The guard sets it, `thread` and `visit`.
        order: If it is read late, its place among the late calls of all functions.
    """

    skips_itself = False
    replaced: Mapping[str, Any] | None = None
    thread: threading.Thread
    order: int
    lag: int
    options: Options
    roles: Roles
    result: Any
    screens: Sequence[screening.Screen]
    checked: LeafTypes
    scalars: Scalars
    limits: Limits
    visit: Visit
    sizes: Any
    number: Any

    def passes_screen(self) -> bool:
        """Waits for the device."""
        return screening.passes(self.screens)

    def platform(self) -> str | None:
        """None if its results are all on the host."""
        devices = (x for screen in self.screens if is_on_device(screen) for x in screen.devices())  # type: ignore[union-attr]
        return next((device.platform for device in devices), None)

    def step(self) -> int | None:
        return self.options.as_step(self.number)

    def scalar_values(self) -> list[float]:
        """One for each of `scalars.paths`."""
        screen = screening.read(self.screens[0]) if self.scalars.paths else screening.TRIPPED
        return self.scalars.values(screen)

    def reading(self) -> Reading:
        return Reading.of_screen(self.scalars, screening.joined(self.screens))

    def program(self) -> Rerunnable | None:
        """None if running it again needs the call's own arguments."""
        return None

    @abc.abstractmethod
    def rerunnable(self, recover: Callable[[], Replay]) -> Rerunnable: ...

    @abc.abstractmethod
    def output_leaves(self) -> Sequence[Any]:
        """In the order of `roles.outputs`. Those of Refs may be missing from the end."""

    @abc.abstractmethod
    def prepare(self) -> None:
        """Runs while the device does. The caller may then edit what it passed and got."""

    @abc.abstractmethod
    def has_donated(self) -> bool: ...

    def failure(self) -> Failure | None:
        """Count exactly what is bad. None if nothing is."""
        if not all(map(screening.is_finite, self.screens)):
            return self._not_finite()
        spike = scalars.first_spike(self.scalars, screening.read(self.screens[0]), self.limits)
        leaf = dict(self.outputs()).get(spike.path)
        arrays = () if leaf is None else (statistics.summarize_leaf(spike.path, leaf),)
        recover = functools.cache(self.replay)
        return Failure(
            function=self.options.name,
            step=self.step(),
            arrays=arrays,
            recover=recover,
            spike=spike,
        )

    @abc.abstractmethod
    def _not_finite(self) -> Failure | None: ...

    @abc.abstractmethod
    def replay(self) -> Replay: ...

    @abc.abstractmethod
    def outputs(self, *, of_refs: bool = False) -> naming.NamedLeaves:
        """What the call returned or changed. `of_refs` says that no later call has run."""

    @abc.abstractmethod
    def given(self) -> naming.NamedLeaves:
        """The arguments' leaves as they were passed. Some may have been donated since."""

    @abc.abstractmethod
    def result_with(self, replacements: Mapping[str, Any]) -> Any:
        """The result with some outputs replaced, by path. What was changed in place is reset."""

    @abc.abstractmethod
    def put_back(self, replay: Replay) -> None:
        """Give the user's NNX variables and Refs the contents that they had before the call."""

    def trace(self, recover: Callable[[], Replay]) -> Trace:
        return recover().trace()

    def outputs_again(self, recover: Callable[[], Replay]) -> naming.NamedLeaves:
        """The outputs of a second run, for when the first one's are gone."""
        replay = recover()
        trace = replay.trace()
        return trace.visible(trace.run(replay.values))

    def release_result(self) -> None:
        """Free the bad outputs, to make room for the replay."""
        self.result = None

    def replace_outputs(self, values: Mapping[str, Any]) -> None:
        self.result, self.replaced = self.result_with(values), values

    def skip(self, recover: Callable[[], Replay]) -> None:
        """Put the incoming state in place of the new one, or raise."""
        if self.lag:
            raise CannotReplay("the function has no state that nanguard could find")
        inputs, outputs = dict(self.given()) | dict(recover().inputs), dict(self.outputs())
        old = self.roles.restored(inputs, outputs, lambda: self.trace(recover))
        self._refuse_bad_state(old.items())
        self.replace_outputs(old)

    def _refuse_bad_state(self, leaves: Iterable[tuple[Any, Any]]) -> None:
        if not self.options.selection.passes(leaves):
            raise CannotReplay("the state that came in was bad already")

    def _failure(
        self, recover: Callable[[], Replay], *, is_partial: bool = False, **facts: Any
    ) -> Failure | None:
        """`is_partial` says that some outputs could not be looked at."""
        if not (facts["arrays"] or is_partial or facts.get("boundary") is not None):
            return None
        with Contained():  # they only sharpen the picture
            alive = [leaf for leaf in self.given() if not is_deleted(leaf[1])]
            if not (self.options.stops or self.options.selection.passes(alive)):
                facts["bad_inputs"] = tuple(x.path for x in self.options.selection.confirm(alive))
        recover = functools.cache(recover)

        def recount() -> tuple[ArraySummary, ...]:
            return self.options.selection.confirm(self.outputs_again(recover))

        return Failure(
            function=self.options.name,
            step=self.step(),
            recover=recover,
            recount=recount if is_partial else None,
            flags=sum(screening.read(screen).item(0) for screen in self.screens),
            **facts,
        )


Preview = Callable[[], tuple[Trace, Sequence[Any]]]  # gives a call's program and traced arguments


class Caller(Protocol):
    """The guard, as a runner sees it during one call."""

    is_audited: bool

    def preview(self, program: Preview) -> None:
        """If the call `is_audited`: just before it, while its arguments are whole."""

    def enter(self, leaves: Sequence[Any], *, donates: bool) -> Limits:
        """While the arguments are as passed. The `leaves` are in the order of `Roles.inputs`."""

    def hold_signals(self) -> None:
        """Just after it, if the arguments may be gone."""

    def take(self, call: Call) -> Any:
        """Gives the result. A framework may yet have to write that into the user's objects."""


class Runner(Protocol):
    """Runs a watched function at top level."""

    def run(self, arguments: Inputs, caller: Caller) -> Any: ...
