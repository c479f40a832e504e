"""Runs a jitted function, or a framework's wrapper of one, with the screen compiled into it."""

import contextvars
import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import tree_leaves

from nanguard import _frameworks
from nanguard._arrays import screening
from nanguard._arrays.picking import Leaves
from nanguard._arrays.predicates import is_deleted
from nanguard._arrays.scalars import Limits
from nanguard._compat import jits
from nanguard._errors import Inputs, UsageError
from nanguard._options import Options
from nanguard._program import build
from nanguard._runners import dump, fitting, fusing
from nanguard._runners.call import Call, Caller
from nanguard._runners.fused_call import FusedCall
from nanguard._runners.signature import Flat, Signature
from nanguard._runners.tape import Entry, Tape
from nanguard._signals import is_interrupt
from nanguard._trouble import Contained, brief

# While a framework's wrapper runs: what `FusedRunner.run` was given.
_outer: contextvars.ContextVar[tuple[Inputs, Caller]] = contextvars.ContextVar("outer")


class CannotFuse(Exception):
    """The guarded program could not be built, which may be nanguard's fault. Nothing has run."""


class FusedRunner:
    """A `Runner` that calls the guarded program in place of the user's jit.

    Attributes:
        keeps: Whether the inputs go on the tape.
        options_for: Gives the options as they fit a signature's `Roles`.
        reruns: For each plan that has run, a function of limits and leaves that runs it again.
    """

    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        self.fn, self.options, self._wrapper = fn, options, None
        jitted, adapter = fn, None if jits.is_jitted(fn) else _frameworks.adapter_for(fn)
        if adapter is not None:
            jitted = getattr(fn, adapter.jit_attribute)
            jitted = getattr(jitted, "__nanguard_bare__", jitted)
        self.function = jits.function_of(jitted)
        if adapter is not None:
            self._wrapper = copy.copy(fn)
            self.function = adapter.function_for(self._wrapper, self.function)
            object.__setattr__(self._wrapper, adapter.jit_attribute, self._in_place_of_jit())
        self.signature = Signature(jits.settings_of(jitted))
        self.fusion = fusing.fusion_of(self.function, self.signature, options)
        self._takes_limits = bool(options.spikes)
        self.compiled = jits.with_extra_result(
            jitted, self.fusion.guarded, extra_argument=self._takes_limits
        )
        self.lag = options.lag
        loses_inputs = self.signature.donates or self.lag > 0
        # A skip hands them back, provided that the function has a state.
        hands_back = options.on_error == "skip" and "state" in options.must_match and not self.lag
        self.keeps = loses_inputs and options.keep_inputs is not False and not hands_back
        self.tape = Tape(lag=self.lag, rewinds=True, on_device=options.keep_inputs is True)
        self.reruns: dict[fusing.Plan, Callable[..., Any] | None] = {}
        self.options_for = functools.cache(functools.partial(fitting.fitted, options))
        self.poller = screening.Poller()
        self._may_enter_late = not (loses_inputs or options.spikes or options.keeps_stable)
        self._enters_late = False
        self._dumps = dump.is_wanted(options)

    def run(self, arguments: Inputs, caller: Caller) -> Any:
        if self._wrapper is None:
            return caller.take(self._call(arguments, caller, None))
        token = _outer.set((arguments, caller))
        try:
            return self._wrapper(*arguments[0], **arguments[1])
        finally:
            _outer.reset(token)

    def _in_place_of_jit(self) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            outer, caller = _outer.get()
            return caller.take(self._call((args, kwargs), caller, outer))

        return call

    def _call(self, arguments: Inputs, caller: Caller, outer: Inputs | None) -> Call:
        flat, entry = self._record(*arguments) if self.keeps else (None, None)
        args, kwargs = arguments
        if not (enters_late := self._enters_late):
            leaves = flat.leaves if flat else tree_leaves(self.signature.traced(args, kwargs))
            limits = caller.enter(leaves, donates=self.signature.donates)
            if self._takes_limits:
                args = (limits.beside(leaves), *args)
        try:
            if self._dumps:
                dump.if_new(self.compiled, self.fusion, self.signature, (args, kwargs))
            if caller.is_audited:
                number = self.fusion.number_of(self.compiled.trace(*args, **kwargs))
                trace = self.fusion.plans[number].trace
                caller.preview(lambda: (trace, tree_leaves(self.signature.traced(*arguments))))
            outputs = self.compiled(*args, **kwargs)
        except Exception as error:
            suspect, self.fusion.may_be_at_fault = self.fusion.may_be_at_fault, False
            if suspect and not is_interrupt(error) and self._may_be_ours(error, args, kwargs):
                raise CannotFuse(brief(error)) from error
            raise
        self.fusion.may_be_at_fault = False
        call = FusedCall(self, arguments, outer, flat, entry, *outputs)
        if enters_late:
            unflattened = Leaves(self.signature.traced(args, kwargs), call.plan.routes[0])
            limits = caller.enter(unflattened, donates=False)
        call.limits = limits
        return call

    def _may_be_ours(self, error: Exception, args: Any, kwargs: Any) -> bool:
        """XLA's errors from a compilation and from a run look alike, so this compiles again."""
        if not isinstance(error, jax.errors.JaxRuntimeError):
            return not isinstance(error, UsageError | FloatingPointError)
        with Contained(expected=Exception) as compiling:
            self.compiled.lower(*args, **kwargs).compile()
        return compiling.reason is not None and not any(
            map(is_deleted, tree_leaves((args, kwargs)))
        )

    def _record(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Flat | None, Entry | None]:
        with Contained("could not keep a step's inputs"):
            flat = self.signature.flatten(args, kwargs)
            if self.lag or any(flat.donated):  # `filter_jit` always donates an empty argument
                return flat, self.tape.record(flat.leaves, flat.donated)
        return None, None

    def learn_to_rerun(self, plan: fusing.Plan, arguments: Inputs, limits: Limits) -> None:
        """Call in the context of the call that the plan was made for."""
        self.reruns[plan] = None
        # If a call leaves its arguments as they are, the guard can look at them while it runs.
        self._enters_late = self._may_enter_late and not any(
            x.trace.ref_positions for x in self.reruns
        )
        if not plan.can_rerun:
            return
        with Contained("cannot run a step again, so will copy what it donates before each call"):
            prints = build.acts_outside if plan.acts_outside else None
            takes_limits = self._takes_limits
            bounds = [limits.beside(tree_leaves(arguments))] if takes_limits else []
            args = (*bounds, *arguments[0])
            program = jits.program_of(self.compiled, args, arguments[1], without=prints)

            def rerun(limits: Limits, leaves: list[Any]) -> tuple[list[Any], list[jax.Array]]:
                leaves = [limits.beside(leaves), *leaves] if takes_limits else leaves
                result, (_, screen, _) = program(leaves)
                return jax.tree.leaves(result), [screen]

            self.reruns[plan] = rerun
