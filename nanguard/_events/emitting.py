"""Sends structured events to the log and to sinks. Nothing here may raise into a training run."""

import contextlib
import contextvars
import datetime
import functools
import json
import logging
from collections.abc import Callable, Iterator
from typing import Any

import structlog

from nanguard import _compat, _settings
from nanguard._events import delivery, files
from nanguard._events.delivery import Event
from nanguard._render import strict_json, text
from nanguard.report import Report

flush = delivery.flush
listeners: list[Callable[[Event], None]] = []  # called at once, unlike sinks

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
_muted = contextvars.ContextVar("muted", default=False)


@contextlib.contextmanager
def muted() -> Iterator[None]:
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
    step: int | None,
    logger: Any = None,
    level: str | None = None,
    **fields: Any,
) -> None:
    if _muted.get():
        return
    own = {"message": message, "function": function, "step": step, **fields}
    stamp = {
        "schema": _SCHEMA,
        "process_index": _compat.process_index(),
        "time": datetime.datetime.now(datetime.UTC).isoformat(),
    }
    context = structlog.contextvars.get_contextvars()
    record = strict_json.strict({"event": event, **own, **stamp})
    record |= {
        key: strict_json.strict(value) for key, value in context.items() if key not in record
    }
    log = functools.partial(_log, logger, level or _LEVELS[event])
    routes: list[Callable[[Event], None]] = [_append_to_log_file, log, delivery.send, *listeners]
    for deliver in routes:
        try:
            deliver(record)
        except Exception as error:
            _stdlib_logger.warning("nanguard could not deliver a %s event: %r", event, error)


def emit_report(event: str, report: Report, logger: Any = None, **extra: Any) -> None:
    emit(event, text.one_line(report), logger=logger, **report.to_dict(), **extra)


def _append_to_log_file(record: Event) -> None:
    if (path := _settings.LOG.read()) is not None:
        files.append_line(path, json.dumps(record))


def _log(logger: Any, level: str, record: Event) -> None:
    if logger is None:  # unconfigured, structlog prints to stdout, which may be the user's data
        logger = structlog.get_logger("nanguard") if structlog.is_configured() else _stdlib_logger
    if isinstance(logger, logging.Logger | logging.LoggerAdapter):
        # With no handler, Python writes to a terminal, where JSON would bury the exception.
        text = json.dumps(record) if logger.hasHandlers() else "{event}: {message}".format(**record)
        getattr(logger, level)("%s", text, extra={"nanguard": record})
    else:
        fields = dict(record)
        getattr(logger, level)(fields.pop("event"), **fields)
