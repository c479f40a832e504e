"""Leaves that are picked without flattening are the ones that flattening gives."""

import collections
import dataclasses

import jax
import pytest

from nanguard._arrays.picking import Leaves, Routes, picker

Pair = collections.namedtuple("Pair", "left right")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    name: str = dataclasses.field(metadata={"static": True})
    weights: object


@pytest.mark.parametrize("positions", [[], [0], [8, 3], [1, 2, 5], *([i] for i in range(1, 9))])
def test_any_kind_of_node(positions):
    ordered = collections.OrderedDict(z=4, a=5)
    tree = {"b": [None, (), Pair(2, Layer("x", [3, ordered]))], "a": (0, 1)}, 6, {3: 8, 1: 7}
    assert list(picker(positions)(Leaves(tree, Routes(jax.tree.structure(tree))))) == positions
