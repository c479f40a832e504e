"""Builds the guarded program: the user's jitted function, with the screen as one more result."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax.tree_util import PyTreeDef

from nanguard import _frameworks
from nanguard._arrays import naming, sizes
from nanguard._arrays.picking import Routes
from nanguard._arrays.scalars import Scalars
from nanguard._compat import effects, jits
from nanguard._options import Options
from nanguard._program import build
from nanguard._program.trace import Trace, holds
from nanguard._roles import Roles
from nanguard._runners import fitting
from nanguard._runners.call import LeafTypes
from nanguard._runners.guarded_program import GuardedProgram
from nanguard._runners.signature import Signature
from nanguard._trouble import was_raised_here


@dataclasses.dataclass(eq=False)
class Plan:
    """What the guard knows of the program for one signature.

    Attributes:
        boundaries: The names of its checks and `at=` boundaries, in program order.
        donated: The paths of the arguments that it donates.
        held_back: If the program skips by itself, its `Skip.held_back`.
        routes: To the leaves of its traced arguments, and to those of its result.
        acts_outside: Whether it prints or calls back.
        can_rerun: Whether it could run again, with those left out, and give the same results.
    """

    trace: Trace
    result_tree: PyTreeDef
    options: Options
    roles: Roles
    boundaries: list[str]
    checked: LeafTypes
    scalars: Scalars
    donated: frozenset[str]
    held_back: Mapping[int, int] | None
    routes: tuple[Routes, Routes]
    acts_outside: bool
    can_rerun: bool
    was_dumped: bool = False


# A plan's number leaves the compiled step as the one key of a dict with no leaves, so that the
# cache of `jax.jit` does the look-up. Not the plan itself: JAX keeps keys after the jit is gone.
PlanNumber = dict[int, None]


class Fusion:
    """One function, as it is traced under one set of options. Get one from `fusion_of`.

    Attributes:
        guarded: The function to jit. It returns `(result, (PlanNumber, screen, extras))`. With
            `spikes`, its first argument is their limits.
        may_be_at_fault: Set from the end of the user's Python until the program has run.
    """

    may_be_at_fault = False

    def __init__(
        self, function: Callable[..., Any], signature: Signature, options: Options
    ) -> None:
        self._function = weakref.ref(function)
        self._signature, self._options = signature, options
        self.plans: list[Plan] = []
        self.guarded = lambda *args, **kwargs: self._stage(args, kwargs)
        self.guarded.__name__ = getattr(function, "__name__", "guarded")

    def number_of(self, guarded: Any) -> int:
        """The plan of a jit of `guarded`, from its `trace`."""
        (number,) = guarded.out_info[1][0]
        return int(number)

    def _stage(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        options = self._options
        limits, args = (args[0], args[1:]) if options.spikes else (None, args)
        try:
            trace, result_tree, run = self._trace(args, kwargs)
        except Exception as error:
            self.may_be_at_fault = was_raised_here(error)
            raise
        if options.vet:
            options.vet(trace)
        self.may_be_at_fault = True
        step = GuardedProgram(trace, given := self._signature.flatten(args, kwargs), options)
        step.run(functools.partial(run, *args, **kwargs), result_tree)
        fitting.refuse_misfits(options, step.roles, is_first=not self.plans)
        checked = fitting.fitted(options, step.roles).selection.select(step.visible_outputs())
        if options.history:
            step.extras["sizes"] = sizes.measure([leaf for _, leaf in checked])
        screen = step.screen_and_skip(limits)
        plan = Plan(
            step.trace,
            result_tree,
            options,
            step.roles,
            boundaries=step.boundaries,
            checked=[(path, jnp.result_type(leaf)) for path, leaf in checked],
            scalars=step.scalars,
            donated=frozenset(itertools.compress(trace.argument_paths, given.donated)),
            held_back=step.held_back,
            routes=(Routes(given.tree), Routes(result_tree)),
            acts_outside=bool(trace.jaxpr.effects) and holds(trace.jaxpr, build.acts_outside),
            can_rerun=effects.are_repeatable(trace.jaxpr.effects),
        )
        self.plans.append(plan)
        result = result_tree.unflatten(step.outputs[: result_tree.num_leaves])
        return result, ({self.plans.index(plan): None}, screen, step.extras)

    def _trace(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Trace, PyTreeDef, jits.Jitted]:
        """Run the user's Python, unless JAX has its trace already. Also gives a jit of it."""
        function: Any = self._function()
        adapter, signature = _frameworks.adapter_for(function), self._signature
        inputs = naming.argument_leaves(function, *signature.traced(args, kwargs))
        paths: list[Any] = [[path for path, _ in inputs], ()]

        @functools.wraps(function, updated=())
        def named(*args: Any, **kwargs: Any) -> Any:
            assert adapter is not None
            traced = signature.traced(args, kwargs)
            result, *paths[:] = adapter.call_and_name(function, (args, kwargs), traced)
            return result

        run = jits.with_statics(signature.settings, named if adapter else function)
        traced = run.trace(*args, **kwargs)
        return Trace(jits.traced_jaxpr(traced), paths[0], paths[1], True), traced.out_tree, run


_fusions: dict[int, dict[object, Fusion]] = {}  # by the function's `id`


def fusion_of(function: Callable[..., Any], signature: Signature, options: Options) -> Fusion:
    """JAX compiles once for all jits of one function, so all their guards share one `Fusion`."""
    if id(function) not in _fusions:
        _fusions[id(function)] = {}
        weakref.finalize(function, _fusions.pop, id(function)).atexit = False
    policy: Any = options.on_error if options.restores else "raise"
    # What only the host needs could hold the function, which this table must not keep alive.
    step = None if callable(options.step) else options.step
    options = dataclasses.replace(options, on_error=policy, step=step, logger=None, bundle_dir=None)
    fusion = Fusion(function, signature, options)
    return _fusions[id(function)].setdefault((signature.settings, repr(options)), fusion)


def forget(function: Callable[..., Any]) -> None:
    """Have JAX trace the function again for every guard of it."""
    fusions = _fusions.get(id(function), {})
    while fusions:
        jits.plain_jit(fusions.popitem()[1].guarded).clear_cache()
