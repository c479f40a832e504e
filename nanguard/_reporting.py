"""What every report has in common, wherever its failure is caught."""

from typing import Any

import jax
import jaxlib

from nanguard._version import __version__
from nanguard.report import Report


def new_report(**fields: Any) -> Report:
    environment = {
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
        "nanguard": __version__,
        "backend": jax.default_backend(),
        "process_index": jax.process_index(),
    }
    return Report(**fields, environment=environment)
