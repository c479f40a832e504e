"""Run by `nanguard.pth` when `NANGUARD` is set: waits for JAX, then throws the global switch."""

import importlib.util
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def install() -> None:
    if "jax" in sys.modules:
        _start("jax")
    elif _Finder not in sys.meta_path:  # a virtual environment reads its .pth files twice
        sys.meta_path.insert(0, _Finder)


class _Finder:
    """Watches for nanguard too: its import holds JAX's, and must end before it can be used."""

    searching = False

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in ("jax", "nanguard") or cls.searching:
            return None
        cls.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            cls.searching = False
        loader: Any = spec and spec.loader
        if loader is not None:
            execute = loader.exec_module

            def execute_then_start(module: ModuleType) -> None:
                is_first = cls in sys.meta_path
                if is_first:  # a new list, as the import system may be iterating over this one
                    sys.meta_path = [finder for finder in sys.meta_path if finder is not cls]
                execute(module)
                if is_first:
                    _start(name)

            loader.exec_module = execute_then_start
        return spec


def _start(imported: str) -> None:
    from nanguard import NanguardError
    from nanguard._switch import patching

    try:
        patching.follow_environment()
    except NanguardError as error:
        if imported == "jax":
            raise
        warnings.warn(str(error), stacklevel=1)  # `nanguard knobs` must still start
