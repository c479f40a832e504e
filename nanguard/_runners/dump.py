"""For `NANGUARD_DUMP`: a folder for each compilation, with the program before and after."""

import functools
import json
import os
import tempfile
import time
from pathlib import Path

import jax
from jax.extend.core import jaxpr_as_fun

from nanguard import _settings
from nanguard._compat import jits
from nanguard._errors import Inputs
from nanguard._events import files
from nanguard._events.exiting import at_exit
from nanguard._options import Options
from nanguard._program import listing
from nanguard._runners.fusing import Fusion, Plan
from nanguard._runners.signature import Signature
from nanguard._runners.unmatched import NameFilter
from nanguard._trouble import Contained


def is_wanted(options: Options) -> bool:
    if not _settings.DUMP.read():
        return False
    only = _filter_for(_settings.DUMP_ONLY.text)
    return only.match(options.name) or not only.globs


@functools.cache
def _filter_for(text: str) -> NameFilter:
    only = NameFilter(_settings.DUMP_ONLY)
    at_exit(functools.partial(only.warn, Options()))
    return only


def if_new(compiled: jits.Jitted, fusion: Fusion, signature: Signature, arguments: Inputs) -> None:
    """Call before each step."""
    start = time.perf_counter()
    guarded = compiled.trace(*arguments[0], **arguments[1])
    plan = fusion.plans[number := fusion.number_of(guarded)]
    if plan.was_dumped or (folder := _settings.DUMP.read()) is None:
        return
    plan.was_dumped = True
    optimized, paths = guarded.lower().compile(), plan.trace.argument_paths
    choices = {
        "function": plan.options.name,
        "jax": jax.__version__,
        "leaves_screened": [path for path, _ in plan.checked],
        "checks_placed": plan.boundaries,
        "donation": _donation(plan, signature),
        "compile_seconds": round(time.perf_counter() - start, 3),
    }
    with Contained(f"could not write NANGUARD_DUMP to {folder}"):
        own = arguments[0][1 if plan.options.spikes else 0 :]  # without the limits
        leaves = jax.tree.leaves(signature.traced(own, arguments[1]))
        bare = jits.plain_jit(jaxpr_as_fun(plan.trace.jaxpr)).trace(*leaves)
        texts = {
            "before.jaxpr": listing.jaxpr_text(plan.trace.jaxpr, paths),
            "after.jaxpr": listing.jaxpr_text(guarded.jaxpr, paths),
            "before.stablehlo": listing.stablehlo_text(bare, paths),
            "after.stablehlo": listing.stablehlo_text(guarded, paths),
            "optimized.hlo": listing.header(guarded.jaxpr, paths, "//") + optimized.as_text(),
            "guard.json": json.dumps(choices, indent=2) + "\n",
        }
        os.makedirs(folder, exist_ok=True)
        prefix = f"{files.safe_name(plan.options.name)}-{number + 1}-"
        target = Path(tempfile.mkdtemp(prefix=prefix, dir=folder))
        for name, text in texts.items():
            (target / name).write_text(text, encoding="utf-8")


def _donation(plan: Plan, signature: Signature) -> str:
    if not signature.donates:
        return "nothing is donated"
    if plan.options.keep_inputs is False:
        return "donated inputs are not kept"
    if plan.options.keep_inputs is True:
        return "a copy on the device before each call"
    return "host snapshots and rewind" if plan.can_rerun else "a host copy before each call"
