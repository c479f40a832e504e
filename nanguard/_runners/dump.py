"""For `NANGUARD_DUMP`: a folder for each compilation, with the program before and after."""

import json
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from nanguard import _compat, _settings
from nanguard._arrays import naming
from nanguard._events import files
from nanguard._options import Options
from nanguard._program import listing


def dumper(options: Options) -> Callable[..., None] | None:
    """A function to call before each step, or None if this one is not dumped."""
    folder, only = _settings.DUMP.read(), _settings.DUMP_ONLY.read()
    if folder is None or (only and not naming.matches_name(str(options.name), only)):
        return None
    seen: set[Any] = set()

    def dump_if_new(runner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        start = time.perf_counter()
        guarded = runner.compiled.trace(*args, **kwargs)
        plan = guarded.out_info[1][0]
        if plan in seen:
            return
        seen.add(plan)
        compiled = guarded.lower().compile()
        choices = _choices(runner, plan, time.perf_counter() - start)
        leaves = jax.tree.leaves(runner.signature.traced(args, kwargs))
        bare = _compat.plain_jit(jaxpr_as_fun(plan.trace.jaxpr)).trace(*leaves)
        texts = {
            "before.jaxpr": listing.jaxpr_text(plan.trace.jaxpr, plan.trace.argument_paths),
            "after.jaxpr": listing.jaxpr_text(guarded.jaxpr, plan.trace.argument_paths),
            "before.stablehlo": listing.stablehlo_text(bare, plan.trace.argument_paths),
            "after.stablehlo": listing.stablehlo_text(guarded, plan.trace.argument_paths),
            "optimized.hlo": listing.header(guarded.jaxpr, plan.trace.argument_paths, "//")
            + (compiled.as_text() or ""),
            "guard.json": json.dumps(choices, indent=2) + "\n",
        }
        try:
            os.makedirs(folder, exist_ok=True)
            prefix = f"{files.safe_name(str(options.name))}-{len(seen)}-"
            target = Path(tempfile.mkdtemp(prefix=prefix, dir=folder))
            for name, text in texts.items():
                (target / name).write_text(text, encoding="utf-8")
        except OSError as error:
            warnings.warn(f"NANGUARD_DUMP could not write to {folder}: {error}", stacklevel=1)

    return dump_if_new


def _choices(runner: Any, plan: Any, seconds: float) -> dict[str, Any]:
    if not runner.signature.donates:
        donation = "nothing is donated"
    elif not runner.keeps:
        donation = "donated inputs are not kept"
    elif runner.options.keep_inputs is True:
        donation = "a copy on the device before each call"
    else:
        donation = "host snapshots and rewind" if plan.can_rerun else "a host copy before each call"
    return {
        "function": runner.options.name,
        "jax": jax.__version__,
        "leaves_screened": [path for path, _ in plan.screened],
        "checks_placed": plan.boundaries,
        "donation": donation,
        "compile_seconds": round(seconds, 3),
    }
