"""Leaves of pytrees that were registered without keys."""

import jax
import numpy as np
import pytest

import nanguard
from tests.helpers import BAD, GOOD, failure


@jax.tree_util.register_pytree_node_class
class Pair:
    def __init__(self, weights, bias):
        self.weights, self.bias = weights, bias

    def tree_flatten(self):
        return (self.weights, self.bias), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@jax.tree_util.register_pytree_node_class
class Packed:
    def __init__(self, *parts):
        self.parts = parts

    def tree_flatten(self):
        return self.parts, None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@jax.jit
def roots(tree):
    return jax.tree.map(jax.numpy.sqrt, tree)


@pytest.mark.parametrize(("cls", "name"), [(Pair, ".bias"), (Packed, "[1]")])
def test_a_child_is_named_by_its_attribute_or_its_position(cls, name):
    report = failure(nanguard.watch(roots), {"a": cls(GOOD, GOOD * np.nan)}).report
    assert (report.arrays[0].path, report.origin.input) == (
        f"return['a']{name}",
        f"tree['a']{name}",
    )


@pytest.mark.parametrize("glob", ["return.bias", "return[<flat index 1>]", "*<flat index 1>*"])
def test_a_glob_may_use_either_name(glob):
    step = nanguard.watch(roots, ignore=[glob])
    assert np.isnan(step(Pair(GOOD, BAD)).bias).any()
    assert failure(step, Pair(BAD, GOOD)).report.arrays[0].path == "return.weights"


def test_a_bundle_that_holds_the_names_of_jax_is_replayed(tmp_path, monkeypatch):
    with monkeypatch.context() as released:
        released.setattr("nanguard._arrays.naming._NO_KEY", "never")
        error = failure(
            nanguard.watch(jax.jit(lambda tree: roots(tree)), bundle_dir=tmp_path), Pair(GOOD, BAD)
        )
    assert "flat index" in error.report.arrays[0].path
    bundle = nanguard.load_bundle(next(tmp_path.iterdir()))
    assert bundle.replay(roots, like=lambda: (Pair(GOOD, GOOD),)).arrays[0].path == "return.bias"
