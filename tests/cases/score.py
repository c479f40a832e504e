#!/usr/bin/env python
"""Score a NaN tool on a folder of cases: does it blame the right line, and stay quiet otherwise?

Exits 0 when every case is right. The last line is the tally.
"""

import argparse
import contextlib
import fnmatch
import importlib.util
import io
import os
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

os.environ["XLA_FLAGS"] = (
    os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=4"
)

import jax
from jax.experimental import checkify

# A tool runs a case's step on some arguments and returns what it found, or None if it is quiet.
# A finding always has "lines"; peers give nothing else, so they are scored on the line alone.
Finding = dict[str, Any]
Tool = Callable[[ModuleType, tuple], Finding | None]


def innermost_line(case: ModuleType, tb: TracebackType | None) -> list[int]:
    return [f.lineno for f in traceback.extract_tb(tb) if f.filename == case.__file__][-1:]


def run_nanguard(case: ModuleType, args: tuple) -> Finding | None:
    import nanguard

    try:
        watched = nanguard.watch(jax.jit(case.step), **getattr(case, "OPTIONS", {}))
        jax.block_until_ready(watched(*args))
    except nanguard.NumericalInstabilityException as error:
        report = error.report.to_dict()
        origin = report["origin"] or {}
        in_case = Path(origin.get("file") or "").name == Path(case.__file__).name
        lines = [origin["line"]] if in_case else []
        return {**origin, "lines": lines, "cause": report.get("cause"), "detailed": True}
    return None


def debug_flags(infs: bool) -> Tool:
    def run(case: ModuleType, args: tuple) -> Finding | None:
        jax.clear_caches()  # a cached call skips the check
        try:
            chatter = contextlib.redirect_stdout(io.StringIO())
            with chatter, jax.debug_nans(True), jax.debug_infs(infs):
                jax.block_until_ready(jax.jit(case.step)(*args))
        except FloatingPointError as error:
            lines, link = [], error
            while link is not None:  # the forward line of a backward fault is in the cause
                lines += innermost_line(case, link.__traceback__)
                link = link.__cause__
            return {"lines": lines}
        return None

    return run


def run_checkify(case: ModuleType, args: tuple) -> Finding | None:
    jax.clear_caches()  # a cached helper keeps the source lines of an earlier case
    error, _ = jax.jit(checkify.checkify(case.step, errors=checkify.float_checks))(*args)
    found = error.get_exception()
    if found is None:
        return None
    return {"lines": innermost_line(case, found.traceback_info.as_python_traceback())}


TOOLS: dict[str, Tool] = {
    "nanguard": run_nanguard,
    "debug_nans": debug_flags(infs=False),
    "debug_nans_infs": debug_flags(infs=True),
    "checkify": run_checkify,
}


def judge_fault(case: ModuleType, found: Finding | None) -> str | None:
    """Return what is wrong with a finding, or None if it is right."""
    if found is None:
        return "missed"
    expect = case.EXPECT
    if "input" in expect:
        if expect["input"] not in (found.get("input") or ""):
            return f"did not name input {expect['input']}"
    else:
        source = Path(case.__file__).read_text().splitlines()
        culprits = {n for n, line in enumerate(source, 1) if "# culprit" in line}
        if not culprits & set(found["lines"]):
            return f"blamed line {found['lines']}, not {sorted(culprits)}"
    if found.get("detailed"):
        for key in ("kind", "phase", "iterations"):
            if key in expect and found.get(key) != expect[key]:
                return f"{key} is {found.get(key)!r}, not {expect[key]!r}"
        result = found.get("result")
        if result and result["dtype"].startswith(("float", "bfloat", "complex")):
            born = result["nan"] if found["kind"] == "nan" else result["posinf"] + result["neginf"]
            if not born:
                return f"says {found['kind']}, but the origin's result holds none"
    return None


def judge_cause(case: ModuleType, found: Finding | None) -> str | None:
    cause = (found or {}).get("cause")
    return None if cause in case.CAUSES else f"cause is {cause!r}, not one of {case.CAUSES}"


def judge(case: ModuleType, tool: Tool) -> tuple[str | None, str | None, str | None]:
    """Return what is wrong on the healthy arguments, with the origin, and with the cause."""
    found = None

    def on_bad() -> str | None:
        nonlocal found
        found = tool(case, case.bad())
        return judge_fault(case, found)

    def attempt(check: Callable[[], str | None]) -> str | None:
        try:
            return check()
        except Exception as error:
            return f"crashed: {type(error).__name__}: {error}".splitlines()[0][:120]

    quiet = attempt(lambda: "false alarm" if tool(case, case.good()) else None)
    if case.EXPECT is None:
        return quiet, None, None
    origin = attempt(on_bad)
    has_cause = tool is run_nanguard and hasattr(case, "CAUSES")
    return quiet, origin, judge_cause(case, found) if has_cause else None


def load_all(folder: Path, only: str) -> list[ModuleType]:
    paths = sorted(x for x in folder.resolve().glob("*.py") if not x.name.startswith("score"))
    return [load(x) for x in paths if fnmatch.fnmatch(x.stem, only)]


def load(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parent)
    parser.add_argument("--tool", choices=TOOLS, default="nanguard")
    parser.add_argument("--only", default="*", help="glob of case names")
    options = parser.parse_args()

    cases = load_all(options.folder, options.only)
    if not cases:
        parser.error("no case matches")
    faulty = sum(case.EXPECT is not None for case in cases)
    explained = sum(hasattr(case, "CAUSES") for case in cases) * (options.tool == "nanguard")
    noisy = wrong = misread = 0
    for case in cases:
        on_good, on_bad, on_cause = judge(case, TOOLS[options.tool])
        noisy += on_good is not None
        wrong += on_bad is not None
        misread += on_cause is not None
        for which, problem in (("good", on_good), ("bad", on_bad), ("bad", on_cause)):
            if problem:
                print(f"{case.__name__} {which}(): {problem}", flush=True)
    print(
        f"{options.tool} on jax {jax.__version__}: right origin {faulty - wrong}/{faulty}, "
        f"right cause {explained - misread}/{explained}, "
        f"quiet on healthy arguments {len(cases) - noisy}/{len(cases)}"
    )
    return int(bool(noisy or wrong or misread))


if __name__ == "__main__":
    raise SystemExit(main())
