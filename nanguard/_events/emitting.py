"""Sends structured events to the log and to sinks. Nothing here may raise into a training run."""

import contextlib
import contextvars
import datetime
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import jax
import structlog

from nanguard import _settings
from nanguard._events import delivery, files, logs
from nanguard._events.delivery import Event
from nanguard._render.strict_json import strict
from nanguard._trouble import Contained

listeners: list[Callable[[Event], None]] = []  # called at once, unlike sinks

_SCHEMA = 1
_LEVELS = {
    "nanguard.started": "info",
    "nanguard.failure": "error",
    "nanguard.skipped": "warning",
    "nanguard.rolled_back": "warning",
    "nanguard.repeated": "warning",
    "nanguard.warning": "warning",
    "nanguard.audit": "info",
    "nanguard.health": "debug",
}
_muted = contextvars.ContextVar("muted", default=False)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Emit nothing from this block."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)


def emit(
    event: str,
    message: str,
    /,
    *,
    function: str,
    step: int | None = None,
    logger: logs.Logger | None = None,
    level: str | None = None,
    **fields: Any,
) -> None:
    if _muted.get():
        return
    record = {"event": event, "message": message, "function": function, "step": step, **fields}
    time = datetime.datetime.now(datetime.UTC).isoformat()
    record = strict(record | {"schema": _SCHEMA, "process_index": process_index(), "time": time})
    for key, value in structlog.contextvars.get_contextvars().items():
        if key not in record:
            record[key] = f"<{type(value).__name__}>"
            with Contained():  # it may be anything: a donated array, a list that holds itself
                record[key] = strict(value)
    log = functools.partial(logs.write, logger, level or _LEVELS[event])
    routes: list[delivery.Sink] = [_append_to_log_file, log, delivery.send, *listeners]
    for deliver in routes:
        with Contained(f"could not deliver a {event} event"):
            deliver(record)


def process_index() -> int:
    """As `jax.process_index`, without starting the backend if there is only one process."""
    return jax.process_index() if jax.distributed.is_initialized() else 0


def _append_to_log_file(record: Event) -> None:
    if (path := _settings.LOG.read()) is not None:
        files.append_line(path, json.dumps(record))
