"""Writes an event to structlog or to `logging`: whole for machines, and short for a terminal."""

import functools
import inspect
import json
import logging
from typing import Any, Protocol

import structlog

from nanguard._events.delivery import Event
from nanguard._trouble import own_logger

_RESERVED_BY_LOGGING = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_REPORT_DETAILS = (
    *("arrays", "origin", "trail", "what_ifs", "history", "environment", "hint"),
    *("fixes", "fix_status"),
)


class Logger(Protocol):
    """A structlog or stdlib logger."""

    def error(self, event: str, /, *args: Any, **kwargs: Any) -> object: ...


def write(logger: Logger | None, level: str, event: Event) -> None:
    logger = _default_logger() if logger is None else logger
    if inspect.ismodule(logger):  # `logging` itself, or `absl.logging`
        logger = getattr(logger, "get_absl_logger", logging.getLogger)()
    if isinstance(logger, logging.Logger | logging.LoggerAdapter):
        _to_logging(logger, level, event)
    else:
        _to_structlog(logger, level, event)


def _default_logger() -> Logger:
    if not structlog.is_configured():  # it would print to stdout, which may be the user's data
        return own_logger()
    wrapper = structlog.get_config()["wrapper_class"]
    if inspect.iscoroutinefunction(getattr(wrapper, "error", None)):  # that needs an event loop
        wrapper = structlog.stdlib.BoundLogger
    return structlog.wrap_logger(None, wrapper_class=wrapper, logger_factory_args=["nanguard"])


def is_terminal(stream: Any) -> bool:
    return hasattr(stream, "isatty") and not getattr(stream, "closed", False) and stream.isatty()


def _to_logging(logger: Any, level: str, event: Event) -> None:
    """A handler at a terminal gets the message alone, as the JSON would bury the exception."""
    base = logger
    while isinstance(base, logging.LoggerAdapter):
        base = base.logger
    handlers, short = _handlers(base), "{event}: {message}".format(**event)
    terminals = list(filter(_writes_to_terminal, handlers))
    extra, number = {"nanguard": event}, logging.getLevelNamesMapping()[level.upper()]
    if len(terminals) in (0, len(handlers)):
        logger.log(number, "%s", json.dumps(event) if handlers != terminals else short, extra=extra)
    elif logger.isEnabledFor(number):
        for handler in (handler for handler in handlers if number >= handler.level):
            text = short if handler in terminals else json.dumps(event)
            record = base.makeRecord(base.name, number, "", 0, "%s", (text,), None, extra=extra)
            if base.filter(record):
                handler.handle(record)


def _to_structlog(logger: Any, level: str, event: Event) -> None:
    logger = logger.bind() if hasattr(logger, "bind") else logger
    logger = getattr(logger, "sync_bl", logger)  # an `AsyncBoundLogger`'s methods are coroutines
    fields, output = dict(event), getattr(logger, "_logger", None)
    handlers = _handlers(output) if isinstance(output, logging.Logger) else [output]
    if handlers and all(map(_writes_to_terminal, handlers)) and "origin" in event:
        fields = {key: value for key, value in event.items() if key not in _REPORT_DETAILS}
    log = functools.partial(getattr(logger, level), fields.pop("event"))
    try:
        log(**fields)
    except KeyError:  # `render_to_log_kwargs` hands the fields to `logging`, which owns some names
        log(**{f"nanguard_{k}" if k in _RESERVED_BY_LOGGING else k: v for k, v in fields.items()})


def _handlers(logger: logging.Logger | None) -> list[logging.Handler]:
    if logger is None:
        return []
    own = [handler for handler in logger.handlers if type(handler) is not logging.NullHandler]
    return own + _handlers(logger.parent if logger.propagate else None)


def _writes_to_terminal(handler: object) -> bool:
    """Knows where the handlers of `logging`, absl and rich, and structlog's own, keep a stream."""
    handler = getattr(handler, "python_handler", getattr(handler, "console", handler))
    return any(is_terminal(getattr(handler, name, None)) for name in ("stream", "file", "_file"))
