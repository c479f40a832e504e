"""A step's scalar results, such as the loss, which ride to the host at the end of its screen."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nanguard._arrays import naming, reductions, screening
from nanguard._arrays.predicates import (
    as_array,
    in_device_memory,
    is_inexact,
    is_on_device,
    is_one_number,
)
from nanguard._errors import UsageError

MOST = 16

_SPIKE, _NO_SPIKE = np.array([[screening.SPIKE, 0], [0, 0]], np.uint32)
_BITS, _SUM_OF_FLOATS = np.arange(2, dtype=np.uint32)  # see `reductions.two_words`


class Scalars(NamedTuple):
    """Which scalars a screen carries. The first `watched` of them may not pass their limits."""

    paths: tuple[str, ...] = ()
    dtype: Any = np.float32
    watched: int = 0

    @property
    def words(self) -> int:
        """How many follow the screen's head. After wide values, one says how to read them."""
        return len(self.paths) if self.dtype is np.float32 else 2 * len(self.paths) + 1

    def values(self, screen: np.ndarray | bytes) -> list[float]:
        """Without numpy, whose code would no longer be in the cache after a step."""
        after = memoryview(bytes(screen))[screening.HEAD_BYTES :]
        if self.dtype is np.float32:
            return after.cast("f").tolist()  # type: ignore[return-value]
        if after[-4:].cast("I")[0] == _BITS:
            return after[:-4].cast("d").tolist()  # type: ignore[return-value]
        floats = after[:-4].cast("f")
        return [low + high for low, high in zip(floats[::2], floats[1::2], strict=True)]


@dataclasses.dataclass(frozen=True)
class Limits:
    """For each watched scalar: above what value it is a spike, and where it has been of late."""

    highest: Sequence[float] = ()
    usual: Sequence[float] = ()

    @functools.cached_property
    def on_host(self) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.array([*self.highest, *[np.inf] * MOST][:MOST], np.float32)

    def beside(self, leaves: Iterable[Any]) -> jax.Array:
        """On the devices of a program that takes these leaves, so that jit moves nothing."""
        place = _place_of_program(leaves) if _has_several_devices() else None
        if (placed := self._placed.get(place)) is None:
            placed = self._placed[place] = _put(self.on_host, place)
        return placed

    @functools.cached_property
    def _placed(self) -> dict[jax.sharding.Sharding | None, jax.Array]:
        return {}


def _put(values: np.ndarray, place: jax.sharding.Sharding | None) -> jax.Array:
    if place is None or place.is_fully_addressable:
        return jax.device_put(values, place)  # type: ignore[no-any-return]
    with jax.transfer_guard_host_to_device("allow"):  # `device_put` would wait for every process
        return jax.make_array_from_callback(values.shape, place, values.__getitem__)


@functools.cache
def _has_several_devices() -> bool:
    return jax.device_count() > 1


def _place_of_program(leaves: Iterable[Any]) -> jax.sharding.Sharding | None:
    first = next((x for x in leaves if is_on_device(x) and x.committed), None)
    return None if first is None else _replicated(first.sharding)


@functools.lru_cache(maxsize=64)
def _replicated(sharding: jax.sharding.Sharding) -> jax.sharding.Sharding | None:
    if isinstance(sharding, jax.NamedSharding):
        return jax.NamedSharding(sharding.mesh, jax.P())
    device, *others = sharding.device_set
    return None if others else jax.sharding.make_single_device_sharding(device)


class Spike(NamedTuple):
    """A finite scalar that passed its limit. `position` is its place among the `scalars`."""

    scalars: Scalars
    position: int
    value: float
    limit: float
    usual: float

    @property
    def path(self) -> str:
        return self.scalars.paths[self.position]


def is_scalar(leaf: Any, replicas: int = 0) -> bool:
    return is_inexact(leaf) and is_one_number(leaf, replicas) and as_array(leaf).dtype.kind != "c"


def choose(
    leaves: naming.NamedLeaves,
    selection: screening.Selection,
    spikes: Sequence[str],
    replicas: int = 0,
) -> tuple[Scalars, list[Any]]:
    """Those that `spikes` names; then a loss; then those that lie least deep in the result."""
    found = {path: leaf for path, leaf in leaves if is_scalar(leaf, replicas)}
    watched = {path for path in found if naming.matches(path, spikes)}
    if len(watched) > MOST:
        raise UsageError(f"spikes= matches {len(watched)} scalars. Name at most {MOST}.")
    wanted = (
        path for path, leaf in found.items() if path in watched or selection.checks(path, leaf)
    )
    # One of shape (1,) is more often a layer's bias than a result.
    wanted = (
        x for x in wanted if x in watched or np.ndim(found[x]) == (replicas > 0) or not _rank(x)[0]
    )
    paths = sorted(wanted, key=lambda path: (path not in watched, *_rank(path)))[:MOST]
    is_wide = any(as_array(found[path]).dtype.itemsize > 4 for path in paths)
    scalars = Scalars(tuple(paths), np.float64 if is_wide else np.float32, len(watched))
    return scalars, [found[path] for path in paths]


@functools.lru_cache(maxsize=4096)
def _rank(path: str) -> tuple[bool, int]:
    return not naming.says_loss(path), len(naming.prefixes(path))


def attach(screen: Any, scalars: Scalars, values: Sequence[Any], limits: Any, xp: Any = jnp) -> Any:
    """The screen with the values after it, and its `SPIKE` bit set if one is above its limit."""
    if not values:
        return screen
    if xp is jnp:
        values = lax.optimization_barrier(lax.stop_gradient(list(map(in_device_memory, values))))
    row = xp.stack([xp.asarray(value, scalars.dtype).mean() for value in values])
    if scalars.watched:
        has_spike = _are_spikes(row[: scalars.watched], limits, xp).any()
        screen = screen | xp.where(has_spike, _SPIKE, _NO_SPIKE)
    if scalars.dtype is np.float32:
        return xp.concatenate([screen, row.view(np.uint32)])
    if xp is np:
        return np.concatenate([screen, row.view(np.uint32), np.array([_BITS])])
    form = lax.platform_dependent(tpu=lambda: _SUM_OF_FLOATS, default=lambda: _BITS)
    return jnp.concatenate([screen, jnp.stack(reductions.two_words(row), 1).ravel(), form[None]])


def screen_in_place(
    selection: screening.Selection,
    leaves: naming.NamedLeaves,
    spikes: Sequence[str],
    limits: Limits,
    replicas: int,
) -> tuple[list[screening.Screen], Scalars]:
    """As `Selection.screen_in_place`. The first screen carries the scalars that lie with it."""
    leaves = [leaf for leaf in leaves if screening.is_concrete(leaf[1])]
    scalars, values = choose(leaves, selection, spikes, replicas)
    if not values:
        return selection.screen_in_place(leaves), scalars
    place = screening.place_of(values[0])
    beside, elsewhere = list[Any](), list[Any]()
    for leaf in leaves:
        (beside if screening.place_of(leaf[1]) == place else elsewhere).append(leaf)
    if any(screening.place_of(value) != place for value in values):
        scalars, values = choose(beside, selection, spikes, replicas)
    if place is None:
        first = attach(_NO_SPIKE, scalars, values, limits.on_host, np)
        return [first, *selection.screen_in_place(leaves)], scalars
    checks = tuple(selection.check_for(*leaf) for leaf in beside)
    with screening.for_own_program():
        bounds = limits.beside(values) if scalars.watched else None
        first = _screen_and_attach([x for _, x in beside], checks, scalars, values, bounds)
    return [first, *selection.screen_in_place(elsewhere)], scalars


@functools.partial(jax.jit, static_argnums=(1, 2))
def _screen_and_attach(leaves: Any, checks: Any, scalars: Scalars, values: Any, limits: Any) -> Any:
    return attach(reductions.screen(leaves, checks), scalars, values, limits)


def first_spike(scalars: Scalars, screen: np.ndarray, limits: Limits) -> Spike:
    values = np.array(scalars.values(screen)[: scalars.watched], scalars.dtype)
    i = int(_are_spikes(values, limits.on_host, np).argmax())
    return Spike(scalars, i, float(values[i]), float(limits.on_host[i]), limits.usual[i])


def _are_spikes(values: Any, limits: Any, xp: Any) -> Any:
    return xp.isfinite(values) & (values > limits[: len(values)].astype(values.dtype))
