"""Writes a module for a test, and applies a diff to a copy of it with `patch`."""

import importlib.util
import itertools
import subprocess
import sys
import textwrap
from pathlib import Path

HEADER = "import jax\nimport jax.numpy as jnp\n"

_numbers = itertools.count()


def load(folder, source):
    """`source` is the file's bytes, or text that is to follow the `HEADER`."""
    path = Path(folder, f"user_{next(_numbers)}.py")
    is_text = isinstance(source, str)
    path.write_bytes((HEADER + textwrap.dedent(source)).encode() if is_text else source)
    return imported(path)


def imported(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def mended(fix, encoding="utf-8"):
    copy = Path(fix.file).with_name(f"mended_{next(_numbers)}.py")
    command = ["patch", "--silent", "--binary", "--output", copy, fix.file]
    subprocess.run(command, input=fix.diff.encode(encoding), check=True)
    return imported(copy)


def added(fix):
    return "\n".join(x[1:].strip() for x in fix.diff.splitlines()[2:] if x.startswith("+"))
