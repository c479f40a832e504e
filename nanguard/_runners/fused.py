"""Runs a jitted function, or a framework's wrapper of one, with the screen compiled into it."""

import contextvars
import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax

from nanguard import _frameworks
from nanguard._arrays import screening
from nanguard._compat import jits
from nanguard._errors import Inputs, UsageError
from nanguard._options import Options
from nanguard._program import build
from nanguard._runners import dump, fusing
from nanguard._runners.call import Call, Settle
from nanguard._runners.fused_call import FusedCall
from nanguard._runners.signature import Flat, Signature
from nanguard._runners.tape import Entry, Rerun, Tape
from nanguard._trouble import Contained, brief

# While a framework's wrapper runs: the arguments that the user gave it, and who gets the call.
_outer: contextvars.ContextVar[tuple[Inputs, Settle]] = contextvars.ContextVar("outer")


class CannotFuse(Exception):
    """The guarded program could not be built, which may be nanguard's fault. Nothing has run."""


class FusedRunner:
    """A `Runner` that calls the guarded program in place of the user's jit.

    Attributes:
        keeps: Whether the inputs go on the tape.
        reruns: For each plan that has run, how to run it again; None if it cannot.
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
        self.compiled = jits.with_extra_result(jitted, self.fusion.guarded)
        self.lag = options.lag
        loses_inputs = self.signature.donates or self.lag > 0
        # A skip hands them back; but the switch also meets functions that have no state to skip.
        hands_back = options.on_error == "skip" and not (self.lag or options.from_switch)
        self.keeps = loses_inputs and options.keep_inputs is not False and not hands_back
        self.tape = Tape(lag=self.lag, rewinds=True, on_device=options.keep_inputs is True)
        self.reruns: dict[fusing.Plan, Rerun | None] = {}
        self.reader = screening.Reader()
        self._dumps = dump.is_wanted(options)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], settle: Settle) -> Any:
        if self._wrapper is None:
            return settle(self._call(args, kwargs, None))
        token = _outer.set(((args, kwargs), settle))
        try:
            return self._wrapper(*args, **kwargs)
        finally:
            _outer.reset(token)

    def _in_place_of_jit(self) -> Callable[..., Any]:
        return lambda *args, **kwargs: _outer.get()[1](self._call(args, kwargs, _outer.get()[0]))

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], outer: Inputs | None) -> Call:
        flat, entry = self._record(args, kwargs) if self.keeps else (None, None)
        outputs: list[Any] = []
        was_interrupted = False
        try:
            if self._dumps:
                dump.if_new(self.compiled, self.fusion, self.signature, (args, kwargs))
            # Python raises Ctrl-C between a call and an assignment, but not inside this line.
            outputs.extend(map(operator.call, [functools.partial(self.compiled, *args, **kwargs)]))
        except KeyboardInterrupt:
            if not outputs:
                raise
            was_interrupted = True
        except Exception as error:
            suspect, self.fusion.may_be_at_fault = self.fusion.may_be_at_fault, False
            is_users = isinstance(
                error, UsageError | FloatingPointError | jax.errors.JaxRuntimeError
            )
            if suspect and not is_users:
                raise CannotFuse(brief(error)) from error
            raise
        self.fusion.may_be_at_fault = False
        call = FusedCall(self, (args, kwargs), outer, flat, entry, *outputs.pop())
        call.was_interrupted = was_interrupted
        return call

    def _record(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Flat | None, Entry | None]:
        with Contained("could not keep a step's inputs"):
            flat = self.signature.flatten(args, kwargs)
            if self.lag or any(flat.donated):  # `filter_jit` always donates an empty argument
                return flat, self.tape.record(flat.leaves, flat.donated)
        return None, None

    def learn_to_rerun(self, plan: fusing.Plan, arguments: Inputs) -> None:
        """Call in the context of the call that the plan was made for."""
        self.reruns[plan] = None
        if not plan.can_rerun:
            return
        with Contained("cannot run a step again, so will copy what it donates before each call"):
            prints = build.acts_outside if plan.acts_outside else None
            program = jits.program_of(self.compiled, *arguments, without=prints)

            def rerun(leaves: list[Any]) -> tuple[list[Any], list[jax.Array]]:
                result, (_, screen, _) = program(leaves)
                return jax.tree.leaves(result), [screen]

            self.reruns[plan] = rerun
