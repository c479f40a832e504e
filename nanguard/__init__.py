"""A NaN and Inf watchdog for JAX that names the line that caused the fault."""

from nanguard import sinks, testing
from nanguard._audit.result import Audit
from nanguard._errors import NanguardError, NumericalInstabilityException
from nanguard._events.delivery import add_sink, remove_sink
from nanguard._inline.pending import sync
from nanguard._program.listing import dump_jaxpr, dump_stablehlo, format_jaxpr, format_stablehlo
from nanguard._switch.patching import disable, enable
from nanguard._tools.audit import audit
from nanguard._tools.bundles import Bundle, load_bundle
from nanguard._tools.printing import print as print
from nanguard._tools.printing import static_print
from nanguard._tools.search import Witness, find_failures
from nanguard._version import __version__
from nanguard._watch.api import diagnose, find_fixes, watch
from nanguard.checks import check, check_finite, inspect, static_assert, summarize
from nanguard.report import ArraySummary, Fix, Report

# `print` is left out, so that `from nanguard import *` does not replace the builtin.
__all__ = [
    "ArraySummary",
    "Audit",
    "Bundle",
    "Fix",
    "NanguardError",
    "NumericalInstabilityException",
    "Report",
    "Witness",
    "__version__",
    "add_sink",
    "audit",
    "check",
    "check_finite",
    "diagnose",
    "disable",
    "dump_jaxpr",
    "dump_stablehlo",
    "enable",
    "find_failures",
    "find_fixes",
    "format_jaxpr",
    "format_stablehlo",
    "inspect",
    "load_bundle",
    "remove_sink",
    "sinks",
    "static_assert",
    "static_print",
    "summarize",
    "sync",
    "testing",
    "watch",
]
