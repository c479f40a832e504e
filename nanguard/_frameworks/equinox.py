"""Equinox: `filter_jit`, which splits each call into arrays and everything else."""

import sys
from typing import Any

import jax

from nanguard._arrays import naming
from nanguard._errors import Inputs
from nanguard._frameworks.adapter import Adapter, Named, names_by_identity


class Equinox(Adapter):
    """`equinox.filter_jit`. Its function returns a marker, the arrays, and the static rest."""

    module = "equinox._jit"
    jit_attribute = "_cached"

    def call_and_name(self, function: Any, given: Inputs, traced: Inputs) -> Named:
        donated, kept, static = given[0]
        parts = map((donated | kept).get, ("fun", "first", "rest"))
        combine = sys.modules["equinox._compile_utils"].hashable_combine
        fn, first, (rest, kwargs) = map(combine, parts, static)
        named = naming.argument_leaves(fn, (first, *rest)[:-1], kwargs)
        named += naming.named_leaves("self", fn)
        result = function(*given[0], **given[1])
        outputs = [path for path, _ in naming.named_leaves("return", result[1])]
        return result, names_by_identity(jax.tree.leaves(traced), named, "args"), [None, *outputs]
