"""When a series of numbers, one for each step, left its own trend for good.

It only suggests where to look. Whether the run has diverged is for a `Trial` to say.
"""

import math

import numpy as np

_DOUBLED = math.log(2)
_RAN_AWAY = math.log(8)
ABSURD = 1e4  # times an earlier level. No healthy loss settles there
_LOWER, _FAR_LOWER = math.log(1.25), math.log(ABSURD)
_PATIENCE = 16  # steps
_CALM = 64  # steps before the onset that show how far the series strays by itself


def onset(values: np.ndarray) -> int | None:
    """The position from which it stayed above its level and its noise, if it grew eightfold."""
    values = _positive(values.astype(np.float64))
    places = np.flatnonzero(np.isfinite(values) & (values != 0))
    if len(places) < 2:
        return None
    sizes = np.log(values[places])
    # A bias or a sum that starts from 0 grows by itself, though no faster than a square.
    levels = sizes - 2 * np.log1p(places) if _rises_from_the_start(sizes) else sizes
    trough = _trough(levels)
    normal = np.median(levels[max(0, trough - 4) : trough + 1])
    steps_up = np.diff(levels[max(0, trough - _CALM) : trough + 1])
    margin = np.clip(np.max(steps_up, initial=0), _DOUBLED, _RAN_AWAY)
    start = int(np.flatnonzero(levels <= normal + margin)[-1]) + 1
    if start == len(levels):
        return None
    end = slice(max(start, len(levels) - 3), None)  # a loss often zigzags on its way up
    beyond_noise = sizes[end].max() - sizes[max(0, start - _CALM) : start].max()
    has_run_away = levels[end].max() - normal > _RAN_AWAY and beyond_noise > _RAN_AWAY / 2
    return int(places[start]) if has_run_away else None


def _positive(values: np.ndarray) -> np.ndarray:
    """If some are negative: how far each is above 0, on top of their usual size. No fall shows."""
    if not (values < 0).any():
        return values
    above = values.clip(0)
    above[1:] = np.maximum(above[1:], above[:-1])  # as it may swing from sign to sign
    return above + np.median(abs(values))


def _rises_from_the_start(sizes: np.ndarray) -> bool:
    early = sizes[: max(2, len(sizes) // 4)]
    return bool(np.median(early[-5:]) > early[0] + _DOUBLED or (np.diff(early) > 0).all())


def _trough(levels: np.ndarray) -> int:
    """Go back for as long as that leads downhill. The longer the slope, the longer the look.

    So a level on which the series has settled ends the search, unless it is absurdly high.
    """
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(levels, 2, "edge"), 5)
    smooth, best = np.median(windows, axis=1), len(levels) - 1
    for place in reversed(range(best)):
        is_near = best - place <= max(_PATIENCE, len(levels) - best)
        if smooth[place] < smooth[best] - (_LOWER if is_near else _FAR_LOWER):
            best = place
    return best
