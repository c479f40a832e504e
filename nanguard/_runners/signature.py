"""Which of a jitted function's arguments are static, and which are donated."""

from typing import Any, NamedTuple

import jax
from jax.tree_util import PyTreeDef

from nanguard._compat.jits import JitSettings
from nanguard._errors import Inputs

Statics = tuple[dict[int, Any], dict[str, Any]]


class Flat(NamedTuple):
    """A call's arguments, in a form that later edits to their dicts and lists cannot reach."""

    leaves: list[Any]
    tree: PyTreeDef
    statics: Statics
    donated: list[bool]

    def arguments(self, leaves: list[Any]) -> Inputs:
        return Signature.join(self.tree.unflatten(leaves), self.statics)


class Signature:
    """Splits a call's arguments into traced and static ones, and joins them again."""

    def __init__(self, settings: JitSettings) -> None:
        self.settings = settings
        self._has_statics = bool(settings.static_argnums or settings.static_argnames)
        self.donates = bool(settings.donate_argnums or settings.donate_argnames)
        self._last: tuple[PyTreeDef | None, list[bool]] = None, []

    def traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        """The arguments, with None for each static one."""
        if not self._has_statics:
            return args, kwargs
        numbered, named = self.statics(args, kwargs)
        return self.join((args, kwargs), (dict.fromkeys(numbered), dict.fromkeys(named)))

    def statics(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Statics:
        if not self._has_statics:
            return {}, {}
        numbered = {i: args[i] for i in _positions(self.settings.static_argnums, len(args))}
        return numbered, {k: kwargs[k] for k in self.settings.static_argnames if k in kwargs}

    @staticmethod
    def join(traced: Inputs, statics: Statics) -> Inputs:
        args = tuple(statics[0].get(i, arg) for i, arg in enumerate(traced[0]))
        return args, traced[1] | statics[1]

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Flat:
        leaves, tree = jax.tree_util.tree_flatten(self.traced(args, kwargs))
        donated = self._donated(tree, args, kwargs) if self.donates else [False] * len(leaves)
        return Flat(leaves, tree, self.statics(args, kwargs), donated)

    def _donated(
        self, tree: PyTreeDef, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[bool]:
        last = self._last  # another thread may replace it
        if last[0] is None or tree != last[0]:
            positions = _positions(self.settings.donate_argnums, len(args))
            flags = [i in positions for i in range(len(args))]
            flags += [name in self.settings.donate_argnames for name in sorted(kwargs)]
            pairs = zip(
                flags, (sub for half in tree.children() for sub in half.children()), strict=True
            )
            last = self._last = tree, [flag for flag, sub in pairs for _ in range(sub.num_leaves)]
        return last[1]


def _positions(numbers: tuple[int, ...], count: int) -> list[int]:
    return [number % count for number in numbers if -count <= number < count]
