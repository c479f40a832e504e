"""Where an operation comes from: its call stack, its scope, and the user's own line."""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
import inspect
import itertools
import linecache
import operator
import os
import re
import sys
import sysconfig
import traceback
from types import CodeType
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from nanguard._compat import jaxprs
from nanguard.report import Frame, LibraryFrame

CallSite = tuple[CodeType, int]  # a function, and the offset of the call that it is making

_USER, _INSTALLED, _FRAMEWORK, _JAX = range(4)
_FRAMEWORKS = ("flax", "optax", "equinox", "haiku", "diffrax", "numpyro", "chex", "jaxtyping")
_JAX_LIBRARY_PARTS = ("numpy", "nn", "ops", "scipy", "random", "image")
_RETURNS_A_CALL = re.compile(r"return (?:super\(\))?[\w.]+\(([\w*=, ]*)\)")
_OPERATORS = vars(operator).keys() - {"__call__"}

_claimed: set[str] = set()


@dataclasses.dataclass(frozen=True)
class Site:
    """An operation's place in the source, through every call that encloses it."""

    calls: tuple[CallSite, ...] = ()  # innermost first
    scopes: tuple[str, ...] = ()
    transposed: bool = False
    recomputed: bool = False
    differentiated: bool = False  # traced under `jvp`, as forward and reverse mode both are
    on_cotangents: bool = False  # transposed, and not forward work inside a custom backward rule
    has_own_rule: bool = False  # inside a `custom_jvp` or its kin, which has been written out

    def enter(self, eqn: JaxprEqn) -> Site:
        """The site of an equation that this site encloses."""
        scopes, transforms = jaxprs.scopes_and_transforms(eqn)
        calls = tuple(call for call in jaxprs.call_frames(eqn) if _is_shown(call[0].co_filename))
        transposed = self.transposed or "transpose" in transforms
        recomputed = self.recomputed and "transpose" not in transforms
        if jaxprs.REMAT_SCOPE in scopes:  # forward work, though it stands inside a transposed call
            transposed, recomputed = False, True
        own_scopes = tuple(scope for scope in scopes if scope != jaxprs.REMAT_SCOPE)
        on_cotangents = "transpose" in transforms or (
            self.on_cotangents and "jvp" not in transforms
        )
        return Site(
            calls + self.calls,
            self.scopes + own_scopes,
            transposed,
            recomputed,
            differentiated=self.differentiated or "jvp" in transforms,
            on_cotangents=transposed and on_cotangents,
            has_own_rule=self.has_own_rule,
        )

    @functools.cached_property
    def user_calls(self) -> tuple[CallSite, ...]:
        """The stack from the user's innermost line outwards. It identifies one call of theirs.

        If their code is itself an installed package, it is the frame least like a framework,
        and no mere wrapper.
        """
        ranks: list[Any] = [_rank(code.co_filename) for code, _ in self.calls]
        if _USER not in ranks:
            ranks = list(zip(ranks, map(_only_forwards, self.calls), strict=True))
        return self.calls[ranks.index(min(ranks)) :] if ranks else ()

    @property
    def own_calls(self) -> tuple[CallSite, ...]:
        """As `user_calls`, but empty if the trace began inside a library."""
        return tuple(call for call in self.calls if _rank(call[0].co_filename) == _USER)

    @property
    def library_calls(self) -> tuple[CallSite, ...]:
        """The stack inside the call on the user's line."""
        return self.calls[: len(self.calls) - len(self.user_calls)]

    @functools.cached_property
    def outside_jax(self) -> tuple[CallSite, ...]:
        """The stack from the innermost call into JAX outwards. It identifies that call."""
        return tuple(itertools.dropwhile(lambda call: is_jax_file(call[0].co_filename), self.calls))

    @property
    def line_outside_jax(self) -> Frame | None:
        return _frame(self.outside_jax[0]) if self.outside_jax else None

    @property
    def inside(self) -> LibraryFrame | None:
        """The deepest library frame that computes. JAX's own counts only if there is no other."""
        calls = [call for call in self.library_calls if not _only_forwards(call)]
        others = [call for call in calls if not is_jax_file(call[0].co_filename)]
        if not calls:
            return None
        frame = _frame((others or calls)[0])
        return LibraryFrame(**dataclasses.asdict(frame), source=source_line(frame))

    @property
    def user_frame(self) -> Frame | None:
        return _frame(self.user_calls[0]) if self.user_calls else None

    @property
    def stack(self) -> tuple[Frame, ...]:
        return tuple(_frame(call) for call in reversed(self.calls))

    @functools.cached_property
    def scope(self) -> str:
        """Named scopes; or, as NNX sets none, the classes whose `__call__` is running."""
        if self.scopes:
            return "/".join(self.scopes)
        modules = (code for code, _ in reversed(self.calls) if _may_hold_layers(code.co_filename))
        names = (code.co_qualname.split(".") for code in modules)
        return "/".join(name[-2] for name in names if len(name) > 1 and name[-1] == "__call__")


def caller() -> Frame:
    """The innermost running frame outside nanguard."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_folder("nanguard")):
        frame = frame.f_back
    code = frame.f_code
    return Frame(file=code.co_filename, line=frame.f_lineno, function=code.co_qualname)


def users_caller() -> Frame | None:
    """The innermost running frame of the user's own."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if _rank((code := frame.f_code).co_filename) == _USER:
            return Frame(file=code.co_filename, line=line, function=code.co_qualname)
    return None


def source_line(frame: Frame) -> str | None:
    return linecache.getline(frame.file, frame.line).strip() or None


def is_jax_file(file: str) -> bool:
    """Whether the file belongs to JAX, to nanguard, or to Python itself."""
    return _rank(file) == _JAX


def is_installed_file(file: str) -> bool:
    return _rank(file) != _USER


def is_librarys_class(cls: type) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    return _rank(file) in (_INSTALLED, _FRAMEWORK)


def claim(file: str) -> None:
    """Count a file in an installed package as the user's own, as a test that they run is."""
    _claimed.add(file)
    _rank.cache_clear()


def _frame(call: CallSite) -> Frame:
    code, offset = call
    line = next((n for start, end, n in code.co_lines() if start <= offset < end), None)
    return Frame(file=code.co_filename, line=line or code.co_firstlineno, function=code.co_qualname)


def _only_forwards(call: CallSite) -> bool:
    """Whether the frame is `jax.numpy`'s, or a library's wrapper of an operator or a function."""
    code, name = call[0], call[0].co_name
    if is_jax_file(code.co_filename):
        return code.co_filename.startswith(os.path.join(_folder("jax"), "_src", "numpy"))
    is_operator = name.startswith("__") and {name, name.replace("__r", "__", 1)} & _OPERATORS
    if is_operator or code.co_qualname in vars(jnp):
        return True
    returned = _RETURNS_A_CALL.fullmatch(source_line(_frame(call)) or "")
    starred = bool(code.co_flags & inspect.CO_VARARGS) + bool(
        code.co_flags & inspect.CO_VARKEYWORDS
    )
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]
    return bool(returned and set(re.findall(r"\b(\w+)\b(?!=)", returned[1])) <= set(parameters))


def _folder(package: str) -> str:
    file = getattr(sys.modules.get(package), "__file__", None)
    return os.path.dirname(file) + os.sep if file else "\0"


def _may_hold_layers(file: str) -> bool:
    return _rank(file) < _FRAMEWORK or file.startswith(os.path.join(_folder("flax"), "nnx", "nn"))


@functools.cache
def _rank(file: str) -> int:
    if file in _claimed:
        return _USER
    if file.startswith((_folder("jax"), _folder("jaxlib"), _folder("nanguard"), "<frozen ")):
        return _JAX
    if file.startswith(tuple(map(_folder, _FRAMEWORKS))):
        return _FRAMEWORK
    if not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep)) or _has_record(file):
        return _INSTALLED
    return _JAX if file.startswith(sysconfig.get_path("stdlib") + os.sep) else _USER


def _has_record(file: str) -> bool:
    """Whether an installer lists the file as its own, as after `pip install --target`."""
    folders = (x for x in sys.path[1:] if x and file.startswith(os.path.join(x, "")))
    return any(os.path.relpath(file, folder) in _recorded_in(folder) for folder in folders)


@functools.cache
def _recorded_in(folder: str) -> set[str]:
    found = importlib.metadata.distributions(path=[folder])
    wheels = (x for x in found if x.read_text("RECORD"))  # a project's own `.egg-info` has none
    return {os.path.normpath(file) for wheel in wheels for file in wheel.files or ()}


@functools.cache
def _is_shown(file: str) -> bool:
    """Keep JAX's functions that users call, and drop the machinery of tracing."""
    library = tuple(os.path.join(_folder("jax"), "_src", part) for part in _JAX_LIBRARY_PARTS)
    return _rank(file) != _JAX or file.startswith(library)
