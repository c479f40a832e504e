"""Sends structured events to the log and to sinks. Nothing here may raise into a training run."""

import datetime
import json
import logging
from collections.abc import Callable
from typing import Any

import jax
import structlog

from nanguard import _json

Event = dict[str, Any]

listeners: list[Callable[[Event], None]] = []

_SCHEMA = 1
_LEVELS = {
    "nanguard.started": "info",
    "nanguard.failure": "error",
    "nanguard.skipped": "warning",
    "nanguard.repeated": "warning",
    "nanguard.warning": "warning",
    "nanguard.health": "debug",
}
_stdlib_logger = logging.getLogger("nanguard")


def emit(event: str, /, *, function: str, step: int | None, logger: Any, **fields: Any) -> None:
    """Send one event. `fields` should start with a one-line `message`."""
    own = {"function": function, "step": step, **fields}
    stamp = {
        "schema": _SCHEMA,
        "process_index": jax.process_index(),
        "time": datetime.datetime.now(datetime.UTC).isoformat(),
    }
    context = structlog.contextvars.get_contextvars()
    record = _json.strict({"event": event, **own, **stamp})
    record |= {key: _json.strict(value) for key, value in context.items() if key not in record}
    for deliver in (lambda record: _log(record, logger), *listeners):
        try:
            deliver(record)
        except Exception:
            _stdlib_logger.exception("Could not deliver a %s event.", event)


def _log(record: Event, logger: Any) -> None:
    level = _LEVELS[record["event"]]
    if logger is None:  # unconfigured, structlog prints to stdout, which may be the user's data
        logger = structlog.get_logger("nanguard") if structlog.is_configured() else _stdlib_logger
    if isinstance(logger, logging.Logger | logging.LoggerAdapter):
        getattr(logger, level)("%s", json.dumps(record), extra={"nanguard": record})
    else:
        fields = dict(record)
        getattr(logger, level)(fields.pop("event"), **fields)
