"""Gets at the same few leaves in call after call, at little cost to the host."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.tree_util import PyTreeDef

Picker = Callable[[Sequence[Any]], Sequence[Any]]


def picker(positions: Sequence[int]) -> Picker:
    if len(positions) <= 2:
        return lambda leaves: [leaves[i] for i in positions]
    pick = operator.itemgetter(*positions)
    return lambda leaves: pick([*leaves])  # for so many, `Leaves` had better be flattened


class Routes(dict[int, list[Callable[[Any], Any]]]):
    """For trees of one structure: the steps from the root to each leaf that has been asked for."""

    def __init__(self, structure: PyTreeDef) -> None:
        self.structure: Any = structure

    def __missing__(self, position: int) -> list[Callable[[Any], Any]]:
        steps, node, left = list[Callable[[Any], Any]](), self.structure, position
        while (data := node.node_data()) is not None:
            children, index = node.children(), 0
            while left >= children[index].num_leaves:
                left, index = left - children[index].num_leaves, index + 1
            steps.append(_child(index, *data))
            node = children[index]
        self[position] = steps
        return steps


def _child(index: int, kind: type, keys: Any) -> Callable[[Any], Any]:
    if kind in (dict, list, tuple):
        return operator.itemgetter(keys[index] if kind is dict else index)
    return lambda node: [*jax.tree_util.default_registry.flatten_one_level(node)[0]][index]  # type: ignore[index]


class Leaves(Sequence[Any]):
    """A tree's leaves, for a caller that mostly wants one or two. It is not flattened for those."""

    __slots__ = ("_routes", "_tree")

    def __init__(self, tree: Any, routes: Routes) -> None:
        self._tree, self._routes = tree, routes

    def __len__(self) -> int:
        return self._routes.structure.num_leaves  # type: ignore[no-any-return]

    def __getitem__(self, position: Any) -> Any:
        node = self._tree
        for step in self._routes[position]:
            node = step(node)
        return node

    def __iter__(self) -> Iterator[Any]:
        return iter(jax.tree_util.tree_leaves(self._tree))
