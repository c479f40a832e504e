"""Looks for the batch rows behind a spike, by running the step on parts of its batch."""

import functools
import heapq
from collections.abc import Callable

import jax
import numpy as np

from nanguard._arrays import naming
from nanguard._arrays.scalars import Spike
from nanguard._diagnosis import batches
from nanguard._diagnosis.trial import Trial
from nanguard.report import WhatIf

_MOST_SPLITS = 24
_LEFT_OVER = 0.1  # of the rise. Any batch does a little better without its hardest rows

_Measure = Callable[[np.ndarray], float]  # the scalar, on a batch of these rows


def find(trial: Trial, spike: Spike) -> WhatIf | None:
    """Rows are named only if the step ran without them, and nearly all of the rise was gone."""
    if jax.process_count() > 1:
        return None
    sizes = [x.shape[0] for _, x in batches.leaves(trial.replay) if x.shape and x.shape[0] > 1]
    for size in dict.fromkeys(sizes):
        if batch := batches.leaves_with_rows(trial.replay, size):
            measure = functools.partial(_measure, trial, spike, batch)
            if rows := _guilty_rows(measure, size, spike):
                change = (
                    f"without {batches.listed(trial.replay, batch, rows)} (other rows stood in)"
                )
                return WhatIf(change=change, finite=True)
    return None


def _measure(trial: Trial, spike: Spike, batch: naming.NamedLeaves, rows: np.ndarray) -> float:
    changed = batches.with_rows(batch, np.resize(rows, len(batch[0][1])))
    return float(np.nan_to_num(trial.spiking_scalar(spike, changed), nan=np.inf))


def _guilty_rows(measure: _Measure, size: int, spike: Spike) -> list[int]:
    """Halve the worst part until it is one row, and see whether the rest can do without it."""
    everything, found = np.arange(size), list[int]()
    calm = min(spike.limit, spike.usual + _LEFT_OVER * (spike.value - spike.usual))
    suspects = [(-np.inf, 0, size)]
    for _ in range(_MOST_SPLITS):
        if not suspects:
            break
        _, start, end = heapq.heappop(suspects)
        for part in ((start, (start + end) // 2), ((start + end) // 2, end)):
            if (value := measure(np.arange(*part))) > spike.limit:
                heapq.heappush(suspects, (-value, *part))
        while suspects and suspects[0][2] - suspects[0][1] == 1:
            found.append(heapq.heappop(suspects)[1])
            if 2 * len(found) > size:
                return []
            if measure(np.delete(everything, found)) <= calm:
                return sorted(found)
    return []
