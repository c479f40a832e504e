"""Whose code makes a jit or calls a transformation: the user's, a library's, or JAX's own."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Literal

from nanguard._program import source_lines

Owner = Literal["user", "library", "jax"]


def owner_of(file: str, module: str = "") -> Owner:
    """The package that `python -m` runs is the user's, wherever it is installed."""
    if not source_lines.is_installed_file(file):
        return "user"
    if source_lines.is_jax_file(file):
        return "jax"
    main = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "")
    is_program = module and module.partition(".")[0] in (main.partition(".")[0], "__main__")
    return "user" if is_program else "library"


def caller(frame: FrameType, acts_for_its_caller: Callable[[str], bool]) -> FrameType:
    """The first frame from this one outwards that is no framework's wrapper of JAX."""
    while frame.f_back and acts_for_its_caller(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return frame


def a_library_tests_for_nan(frame: FrameType | None) -> bool:
    """Whether a library's code that is running for the user asks if a value is finite.

    It is then ready for a bad one, as NumPyro is when it draws starting points until one works.
    """
    while frame and (owner := owner_of(frame.f_code.co_filename)) != "user":
        if owner == "library" and not {"isfinite", "isnan"}.isdisjoint(frame.f_code.co_names):
            return True
        frame = frame.f_back
    return False
