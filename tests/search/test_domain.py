"""Whatever is tried lies in the domain."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from nanguard._search import domain, edits

X = np.float32(np.random.default_rng(0).normal(size=(3, 3)))


def tried(example, within=None):
    leaf = domain.leaf_for("x", 0, np.asarray(example), within)
    points = itertools.islice(edits.points([leaf], np.random.default_rng(0)), 400)
    with np.errstate(all="ignore"):
        return np.stack([point[leaf] for point in points])


@pytest.mark.parametrize(
    ("example", "within", "low", "high", "is_whole"),
    [
        (np.float32([-1, 3]), None, -300, 300, False),
        (np.float32([0.5, 3]), None, 0, 300, False),
        (np.float32([0.5, 0.25]), None, 0, 1, False),
        (np.float32([0, 0]), None, 0, 1, False),
        (np.float32([1, 0, 1]), None, 0, 1, True),
        (np.array([True, True]), None, 0, 1, True),
        (np.int32([3, 9]), None, 0, 9, True),
        (np.int8([-3, -9]), None, -9, 0, True),
        (np.float16([3, 5000]), None, 0, 65504, False),
        (np.float32([1, 0, 1]), (-2, 4), -2, 4, False),
        (np.float32([2, 3]), (1, np.inf), 1, 300, False),
        (np.uint8([2, 3]), (-5, 1000), 0, 255, True),
        (np.float16([2, 3]), (1e-12, 4), float(jnp.finfo("float16").tiny), 4, False),
    ],
)
def test_the_bounds_are_reached_and_never_passed(example, within, low, high, is_whole):
    x = tried(example, within)
    assert (x.min(), x.max(), (x == x.round()).all()) == (low, high, is_whole)


def test_rows_that_sum_to_one_still_do_and_may_hold_a_zero():
    x = tried(np.abs(X) / np.abs(X).sum(-1, keepdims=True))
    np.testing.assert_allclose(x.sum(-1), 1, rtol=1e-6)
    assert (x.min(), x.max()) == (0, 1)


def test_rows_of_length_one_keep_it():
    x = tried(X / np.linalg.norm(X, axis=-1, keepdims=True))
    np.testing.assert_allclose(np.linalg.norm(x, axis=-1), 1, rtol=1e-6)


def test_a_symmetric_matrix_stays_so_unless_it_is_only_constant():
    symmetric, constant = tried(X + X.T), tried(np.ones((3, 3), bool))
    assert (symmetric == symmetric.mT).all() and (constant != constant.mT).any()


def test_written_nan_and_inf_stay_where_they_are():
    x = tried(np.float32([np.nan, 2, -np.inf, -1]))
    assert np.isnan(x[:, 0]).all() and np.isneginf(x[:, 2]).all() and np.isfinite(x[:, 1::2]).all()
