"""Keeps nanguard's own trouble, and its own frames, out of the user's way."""

import functools
import logging
import os
import traceback
import warnings
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import ParamSpec, Self, TypeVar

import jax

from nanguard._errors import NanguardError
from nanguard._signals import is_interrupt

_P = ParamSpec("_P")
_R = TypeVar("_R")

_PACKAGE = os.path.dirname(__file__) + os.sep

reraise_bugs = False  # the tests set this, so that `Contained` cannot hide a bug from them


def own_logger() -> logging.Logger:
    logger = logging.getLogger("nanguard")
    logger.disabled = False  # `logging.config` turns off every logger that it was not told of
    return logger


def brief(error: BaseException) -> str:
    """The whole message on one line, without the advice and links that JAX adds after its own."""
    message = str(error).strip()
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        message = message.partition("\n")[0]
    return f"{type(error).__name__}: {' '.join(message.split())}"


def warn(message: str) -> None:
    """Warn, without stopping a run that turns warnings into errors."""
    try:
        warnings.warn(message, stacklevel=2)
    except Warning:
        own_logger().warning("%s", message)


class Contained:
    """A `with` block whose errors cost only that block. Nothing else in nanguard swallows one.

    What a signal's handler raises is no error of the block's, and passes.

    Args:
        loss: What the user loses if the block fails. If given, it is logged once with the reason.
        expected: Errors that are no bug of nanguard's, because the block runs others' code.

    Attributes:
        reason: Why the block failed, or None if it did not.
    """

    reason: str | None = None

    def __init__(self, loss: str = "", expected: type[Exception] = NanguardError) -> None:
        self._loss, self._expected = loss, expected

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> bool:
        if not isinstance(error, Exception) or is_interrupt(error):
            return False
        if reraise_bugs and not isinstance(error, NanguardError | OSError | self._expected):
            return False
        self.reason = str(error) if isinstance(error, NanguardError) else brief(error)
        own_logger().debug("nanguard went on after an error.", exc_info=error)
        if self._loss:
            _say_once(f"nanguard {self._loss}: {self.reason}")
        return True


@functools.lru_cache(maxsize=256)
def _say_once(message: str) -> None:
    own_logger().warning("%s", message)


def was_raised_here(error: BaseException) -> bool:
    return _is_ours([frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1])


def hide_frames(error: BaseException) -> None:
    """Leave one of nanguard's frames in the traceback. `JAX_TRACEBACK_FILTERING=off` keeps all."""
    if error.__traceback__ is None or jax.config.values["jax_traceback_filtering"] == "off":
        return
    error.__traceback__.tb_next = _users_frames(error.__traceback__.tb_next)
    seen = {id(error)}
    while (earlier := error.__cause__ or error.__context__) and id(earlier) not in seen:
        seen.add(id(error := earlier))
        error.__traceback__ = _users_frames(error.__traceback__)


def hides_frames(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make a public function show as one frame in tracebacks."""

    @functools.wraps(fn)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return fn(*args, **kwargs)
        except BaseException as error:
            hide_frames(error)
            raise

    return call


def _users_frames(entry: TracebackType | None) -> TracebackType | None:
    kept = None
    for frame, line in reversed(list(traceback.walk_tb(entry))):
        kept = kept if _is_ours(frame) else TracebackType(kept, frame, -1, line)
    return kept


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)
