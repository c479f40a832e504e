"""The `nanguard` command. Exit status 0: clean; 1: NaN or Inf; 2: bad usage or input."""

import argparse
import contextlib
import functools
import importlib.util
import io
import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from nanguard import _settings
from nanguard._arrays import statistics
from nanguard._diagnosis.fixes.files import overwrite
from nanguard._errors import (
    NanguardError,
    NumericalInstabilityException,
    UsageError,
    import_extra,
    nearest,
)
from nanguard._events import files
from nanguard._inline.pending import sync
from nanguard._program import source_lines
from nanguard._render import page, text
from nanguard._switch import patching
from nanguard._tools.bundles import Bundle, load_bundle
from nanguard._trouble import brief
from nanguard._version import __version__
from nanguard.report import ArraySummary, Report

_CLEAN, _NOT_FINITE, _BAD_USAGE = range(3)
_MOST_CPU_DEVICES = 1024


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    try:
        if argv[:1] == ["run"] and argv[1:] not in ([], ["-h"], ["--help"]):
            return _run(argv[1:])  # not through argparse: the rest are the program's own options
        arguments = vars(_parser().parse_args(argv))
        patching.disable()
        if isinstance(sys.stdout, io.TextIOWrapper):  # a bundle may hold any text
            sys.stdout.reconfigure(errors="backslashreplace")
        return int(arguments.pop("command")(**arguments))
    except NumericalInstabilityException:
        traceback.print_exc()
        return _NOT_FINITE
    except NanguardError as error:
        print(f"nanguard: {error}", file=sys.stderr)
        return _BAD_USAGE


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nanguard", description=__doc__)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Any, **settings: Any) -> argparse.ArgumentParser:
        summary = command.__doc__
        subparser = commands.add_parser(name, help=summary, description=summary, **settings)
        subparser.set_defaults(command=command)
        return subparser

    run = add("run", _run, usage="nanguard run (SCRIPT | -m MODULE) [ARGUMENT ...]")
    run.add_argument("words", nargs="+", metavar="SCRIPT", help="the program and its arguments")
    replay, fix = add("replay", _replay), add("fix", _fix)
    for command in (replay, fix):
        command.add_argument("bundle")
        command.add_argument(
            "--fn",
            metavar="MODULE:FUNCTION",
            required=command is fix,
            help="run this step on the saved inputs",
        )
        command.add_argument(
            "--like",
            metavar="MODULE:FUNCTION",
            help="returns example arguments for --fn, as a tuple",
        )
    fix.add_argument("--apply", action="store_true", help="write the first exact fix to its file")
    fix.add_argument("--inexact", action="store_true", help="let --apply choose a value")
    report = add("report", _report)
    report.add_argument("bundle")
    report.add_argument("-o", "--output", help="by default, the bundle's path with .html")
    add("inspect", _inspect).add_argument("file")
    add("knobs", _knobs)
    return parser


def _run(words: list[str]) -> int:
    """Run a Python program with every top-level jitted call guarded."""
    as_module = words[0] == "-m"
    sys.argv = words[1:] if as_module else words
    if not sys.argv:
        raise UsageError("-m needs the name of a module.")
    target = sys.argv[0]
    if not (as_module or os.path.exists(target)):
        raise UsageError(f"There is no script {target}. Give a path, or -m and a module.")
    sys.path[0] = os.getcwd() if as_module else os.path.dirname(os.path.realpath(target))
    patching.enable()
    if not as_module:
        runpy.run_path(target, run_name="__main__")
    elif _exists(target):
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        raise UsageError(f"There is no module {target}.")
    sync()
    return _CLEAN


def _exists(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError as error:
        if error.name and module.startswith(error.name):
            return False
        raise


def _replay(bundle: str, fn: str | None, like: str | None) -> int:
    """Run a crash bundle's failing call again."""
    if like and not fn:
        raise UsageError("--like gives the arguments of --fn. Pass that too.")
    opened = load_bundle(bundle)
    report = _replayed(opened, fn, like)
    print(report or f"{fn or opened.report.function} is finite on the saved inputs.")
    return _NOT_FINITE if report else _CLEAN


def _fix(bundle: str, fn: str, like: str | None, apply: bool, inexact: bool) -> int:
    """Find edits of the source that mend a crash bundle's failing call."""
    if inexact and not apply:
        raise UsageError("--inexact says what --apply may write. Pass that too.")
    import_extra("asttokens", "fixes")
    report = _replayed(load_bundle(bundle), fn, like, find_fixes=True)
    if report is None:
        print(f"{fn} is finite on the saved inputs.", file=sys.stderr)
        return _CLEAN
    if not report.fixes:
        print(report)
        return _NOT_FINITE
    # Only the first diff goes to stdout, so that it can be piped into `patch`.
    print(text.fix_heading(best := report.fixes[0]), file=sys.stderr)
    sys.stdout.write(best.diff)
    for other in () if apply else report.fixes[1:]:
        print(f"\nOr: {other}", end="", file=sys.stderr)
    if not (apply and (best.is_exact or inexact)):
        flags = "--apply" if best.is_exact else "--apply --inexact"
        print(f"\nNothing was written. To write the first fix, pass {flags}.", file=sys.stderr)
        return _NOT_FINITE
    overwrite(best.file, *report._edits[0])
    print(f"\nWrote {best.file}.", file=sys.stderr)
    return _CLEAN


def _replayed(opened: Bundle, fn: str | None, like: str | None, **options: Any) -> Report | None:
    if 1 < (devices := opened._devices_used()) <= _MOST_CPU_DEVICES:
        with contextlib.suppress(RuntimeError):  # too late, if the backend has started
            jax.config.update("jax_num_cpu_devices", devices)
    step, example = _resolve(fn), _resolve(like)
    try:
        return opened._replay(step, example, **options)
    except NanguardError:
        raise
    except Exception as error:  # status 1 would say that the NaN is still there
        frames = traceback.extract_tb(error.__traceback__)
        traceback.print_list([x for x in frames if not source_lines.is_jax_file(x.filename)])
        raise UsageError(f"{fn} failed on the saved inputs with {brief(error)}") from error


def _resolve(reference: str | None) -> Any:
    if reference is None:
        return None
    module, _, name = reference.rpartition(":")
    if not (module and name):
        raise UsageError(f"Expected module:function, such as train:step, and got {reference!r}.")
    folder = Path(module).resolve().parent if module.endswith(".py") else Path.cwd()
    sys.path.insert(0, str(folder))
    try:
        loaded = importlib.import_module(Path(module).stem if module.endswith(".py") else module)
    except Exception as error:
        raise UsageError(f"Cannot import {module} ({brief(error)}).") from error
    try:
        return functools.reduce(getattr, name.split("."), loaded)
    except AttributeError:
        raise UsageError(
            f"{module} has no {name}. Nearest: {nearest(name, dir(loaded))}."
        ) from None


def _report(bundle: str, output: str | None) -> int:
    """Write a crash bundle's report as one HTML file."""
    html = page.document(load_bundle(bundle).report)
    path = Path(output or Path(bundle).with_suffix(".html"))
    if files.as_url(bundle):
        path = path if output else Path(path.name)
    elif path.exists() and path.samefile(bundle):
        raise UsageError(f"{path} is the bundle itself. Give another --output.")
    try:
        path.write_text(html, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. Give another --output."
        ) from error
    print(path)
    return _CLEAN


def _inspect(file: str) -> int:
    """Summarise the arrays in a crash bundle, a .npy or a .npz file."""
    if Path(file).suffix.lower() in (".npy", ".npz"):
        summaries = _numpy_summaries(file)
        print("\n".join(map(str, summaries)) or "no arrays")
        is_bad = any(array.nan or array.posinf or array.neginf for array in summaries)
        return _NOT_FINITE if is_bad else _CLEAN
    bundle = load_bundle(file)
    print(bundle.report, "", "Saved arrays:", *bundle._summaries(), sep="\n")
    return _NOT_FINITE


def _numpy_summaries(file: str) -> list[ArraySummary]:
    try:
        loaded = np.load(file, mmap_mode="r", allow_pickle=False)
        arrays = {Path(file).stem: loaded} if isinstance(loaded, np.ndarray) else loaded
        summaries = [statistics.summarize_leaf(name, np.asarray(arrays[name])) for name in arrays]
    except Exception as error:  # numpy, zipfile and zlib have many ways to say so
        raise UsageError(f"Cannot read {file} as numpy arrays ({brief(error)}).") from error
    for summary in summaries:
        if summary.dtype.startswith(("|V", "[")):
            raise UsageError(
                f"{summary.path} in {file} has dtype {summary.dtype}, so its numbers cannot be "
                "read. numpy saves bfloat16 and float8 that way: save them as float32."
            )
    return summaries


def _knobs() -> int:
    """List the environment variables, with their current values."""
    for setting in _settings.ALL:
        current = setting.text or f"(unset; default: {setting.default_text})"
        print(f"{setting.name}={current}\n    {setting.kind}. {setting.help}")
    _settings.validate()
    return _CLEAN
