"""A NaN and Inf watchdog for JAX that names the line that caused the fault."""

from nanguard import testing
from nanguard._delivery import add_sink, remove_sink
from nanguard._errors import NanguardError, NumericalInstabilityException
from nanguard._pending import sync
from nanguard._printing import print, static_print
from nanguard._traces import dump_jaxpr, dump_stablehlo, format_jaxpr, format_stablehlo
from nanguard._version import __version__
from nanguard._watch.api import diagnose, watch
from nanguard.checks import check, check_finite, inspect, static_assert, summarize
from nanguard.report import ArraySummary, Report
