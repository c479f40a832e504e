"""The host's end of a check's callback: it reports once, however many devices call."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nanguard._compat import platforms
from nanguard._inline import pending
from nanguard._inline.check import Check, Lanes, Received

_WAIT_FOR_DEVICES = 2.0  # seconds
_ONE_SHARD = "one device's shard"

_one_at_a_time = threading.Lock()


def receiver(
    check: Check, lanes: Lanes, platform: str, devices: int, in_shard_map: bool, partitioned: bool
) -> Callable[..., None]:
    if devices == 1:
        return _Receiver(check, lanes, platform)
    if in_shard_map:
        return _OneDevice(check, lanes, platform, _ONE_SHARD)
    if not partitioned:
        return _OneDevice(check, lanes, platform, f"gathered from {devices} devices")
    return _AllShards(check, lanes, platform, min(devices, jax.local_device_count()))


@dataclasses.dataclass(eq=False)
class _Receiver:
    """For a program on one device: report, and stop the program."""

    check: Check
    lanes: Lanes
    platform: str

    def __call__(self, *operands: Any) -> None:
        self.stop(self.report(self.receive(operands), stops=True))

    def receive(self, operands: Sequence[Any]) -> Received:
        # The program's own buffers are gone once the callback returns.
        received = self.check.receive(self.lanes, [jnp.asarray(np.array(x)) for x in operands])
        if self.platform == "cpu":
            return received
        return _living(received, platforms.backend_of(self.platform))  # not where JAX has put them

    def report(self, received: Received, *, stops: bool) -> pending.Unraised | None:
        try:
            with platforms.failed_on(self.platform, in_callback=True):
                self.check.on_failure(received)
        except Exception as error:
            pending.unraised.append(unraised := pending.Unraised(error, self.check, stops))
            return unraised
        return None

    def stop(self, unraised: pending.Unraised | None) -> None:
        if unraised is not None:
            raise FloatingPointError(f"{unraised.error}\n\n{unraised.marker}")


@dataclasses.dataclass(eq=False)
class _OneDevice(_Receiver):
    """Only some devices call. One that stopped alone would hang the rest, so only record."""

    residency: str

    def __call__(self, *operands: Any) -> None:
        with _one_at_a_time:
            if not any(unraised.check is self.check for unraised in pending.unraised):
                self.report(_of_one_device(self.receive(operands), self.residency), stops=False)


@dataclasses.dataclass(eq=False)
class _AllShards(_Receiver):
    """For a sharded program: every device calls, one reports, and all stop together."""

    devices: int

    def __post_init__(self) -> None:
        self.arrived: list[Received] = []
        self.unraised: pending.Unraised | None = None
        self.barrier = threading.Barrier(self.devices, self.report_once)

    def __call__(self, *operands: Any) -> None:
        self.arrived.append(self.receive(operands))
        try:
            self.barrier.wait(_WAIT_FOR_DEVICES)
        except threading.BrokenBarrierError:
            self.report_once()
        self.stop(self.unraised)

    def report_once(self) -> None:
        with _one_at_a_time:
            arrived, self.arrived = self.arrived, []
            if arrived:
                worst = max(arrived, key=lambda received: len(received.arrays))
                self.unraised = self.report(_of_one_device(worst, _ONE_SHARD), stops=True)


def _of_one_device(received: Received, residency: str) -> Received:
    return dataclasses.replace(_living(received, residency), lane="", is_whole=False)


def _living(received: Received, residency: str) -> Received:
    arrays = tuple(dataclasses.replace(a, residency=residency) for a in received.arrays)
    return dataclasses.replace(received, arrays=arrays)
