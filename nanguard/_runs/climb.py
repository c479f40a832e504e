"""Notices a scalar that rises too slowly to spike."""

from typing import Any, NamedTuple

_BLOCKS_KEPT = 64
_BEFORE, _NOW = 8, 4  # blocks. Every one of the latest must be above every one of some earlier run
_BEGUN, _NOTABLE = 0.25, 7.0  # as a share of the level before
_NOISES = 8.0


class Block(NamedTuple):
    """A few steps: their median, how far they strayed above it, and the first of them."""

    level: float
    noise: float
    update_count: int
    number: Any


class Climb(NamedTuple):
    """One scalar's latest blocks. It is immutable, so that a snapshot can keep one.

    Attributes:
        ceilings: For each block, the highest level and noise of the `_BEFORE` that end with it.
        low: The lowest of those, when the scalar was last calm.
        foot: The latest block that is known to come before any rise.
        is_notable: Whether the scalar has since risen far enough to be worth a warning.
    """

    blocks: tuple[Block, ...] = ()
    ceilings: tuple[tuple[float, float], ...] = ()
    low: tuple[float, float] = (0.0, 0.0)
    foot: Block | None = None
    is_notable: bool = False

    def after(self, block: Block) -> "Climb":
        if len(blocks := (*self.blocks[1 - _BEFORE :], block)) < _BEFORE:
            return Climb(blocks)
        levels, noises, *_ = zip(*blocks, strict=True)
        ceilings = (*self.ceilings[1 - _BLOCKS_KEPT :], (max(levels), max(noises)))
        floor, low = min(levels[-_NOW:]), min(ceilings)
        if floor - low[0] <= _BEGUN * abs(low[0]):  # calm, or long settled on a higher level
            return Climb(blocks, ceilings, low, blocks[-_NOW - 1])
        level, noise = self.low
        # A scalar that is not positive has no ratios. To lose its own size is a large rise.
        is_far = floor - level > max(_NOTABLE * level, -level, _NOISES * noise)
        return Climb(blocks, ceilings, self.low, self.foot, self.is_notable or is_far)
