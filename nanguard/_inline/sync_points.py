"""Moments at which a failure that is still unread would do harm, or would be lost sight of."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax

from nanguard._errors import NanguardError

# What Orbax and Flax tell JAX's monitor just before they write. Only `storage_type` is told by
# every process, and only newer releases tell it.
_SAVES = (
    "/jax/orbax/write/start",
    "/jax/orbax/write/async/start",
    "/jax/orbax/write/storage_type",
    "/jax/flax/checkpoint/save",
)


@functools.cache
def before_checkpoints(sync: Callable[[], None]) -> None:
    """What `sync` raises leaves the call that was about to save, and nothing is written."""

    def listen(event: str, **_: object) -> None:
        if event in _SAVES:
            sync()

    jax.monitoring.register_event_listener(listen)


def after_cells(sync: Callable[[], None]) -> None:
    """In IPython, a cell whose last steps failed shows that, and counts as failed."""
    if shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
        _after_cells_of(shell, sync)


@functools.cache
def _after_cells_of(shell: Any, sync: Callable[[], None]) -> None:
    def finish(result: Any) -> None:
        try:
            sync()
        except NanguardError as error:
            shell.showtraceback()
            shell.last_execution_succeeded = False
            if result is not None and result.success:
                result.error_in_exec = error

    shell.events.register("post_run_cell", finish)
