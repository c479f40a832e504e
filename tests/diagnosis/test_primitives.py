"""Each record's poles, domain and limits, against the primitive itself."""

import itertools

import numpy as np
import pytest
from jax import lax

from nanguard._program.primitives import RECORDS

POINTS = [-2.5, -2, -1, -0.5, 0, 0.5, 1, 2.5]
ARITIES = dict.fromkeys(("div", "rem", "pow"), 2)
# XLA's values of these outside the positive numbers follow no one rule.
UNTESTED = {"igamma", "igammac", "polygamma", "zeta", "regularized_incomplete_beta", "integer_pow"}
NAMES = [
    name
    for name, record in RECORDS.items()
    if record.family == "arithmetic" and name not in UNTESTED and hasattr(lax, name)
]


@pytest.mark.parametrize("name", [name for name in NAMES if RECORDS[name].has_edge])
def test_a_primitive_fails_just_where_its_record_says(name):
    record = RECORDS[name]
    points = np.float32([*itertools.product(POINTS, repeat=ARITIES.get(name, 1))])
    for operands, result in zip(points, np.asarray(getattr(lax, name)(*points.T)), strict=True):
        if not np.isfinite(result):
            assert record.has_pole_at(*operands) != record.is_undefined_at(*operands), operands
        assert np.isnan(result) or not record.is_undefined_at(*operands), operands


@pytest.mark.parametrize("name", [name for name in NAMES if RECORDS[name].limits])
def test_rounding_takes_a_function_to_each_of_its_limits(name):
    results = getattr(lax, name)(np.float32([-200, 1e-9, np.pi, 200]))
    assert set(RECORDS[name].limits) <= set(np.asarray(results).tolist())
