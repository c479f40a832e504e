"""What each leaf of a step is for: state, batch, PRNG key, loss scale or schedule.

`Roles` answers that once for each signature. `matching` pairs results with arguments by their
structure, and `data_flow` reads the program, for the questions that structure cannot settle.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from nanguard._arrays import naming, scalars
from nanguard._arrays.predicates import as_array, is_inexact, is_key, is_one_number
from nanguard._errors import UsageError
from nanguard._program.trace import Trace
from nanguard._roles import data_flow, matching
from nanguard._trouble import Contained

# A function that is not jitted has no program until it is traced, so this is called only at need.
GetTrace = Callable[[], Trace]

_KEY_SIZES = ((2,), (4,))  # the last axis of a raw key, in JAX's generators
_MAKE_A_KEY = ("random_wrap",)
# NNX draws each key by folding a count into a fixed one. A step that is folded in must go back.
_TAKE_A_COUNT, _RANDOM = ("random_fold_in", "random_seed"), re.compile("rng|key", re.IGNORECASE)


class Roles:
    """The roles of one signature's leaves, by path. It keeps none of their values.

    Args:
        inputs: The arguments' leaves, in the order of the call.
        outputs: What the call returned or changed. A leaf that the user never sees has no path.
        given: The user's `state=`.
        replicas: How many times `pmap` gives each scalar; 0 for any other function.

    Attributes:
        inputs: The paths of the inputs, and `outputs` those of the outputs, in their order.
        scalars: The outputs that are one float each, and `scalar_inputs` the inputs of one number.
        state: For each output that is state, the input that it replaces. It may be a guess.
        doubt: Why `state` is not sure enough for a skip, and what to do; None if it is.
        weights: The inputs of the state that are floats, an optimiser's moments among them.
        integers: Those that are signed integers or booleans, such as a step or a mask.
        batch: The arguments that the step returns no new version of.
    """

    def __init__(
        self,
        inputs: naming.NamedLeaves,
        outputs: Sequence[tuple[str | None, Any]],
        given: Mapping[str, str] | None = None,
        replicas: int = 0,
    ) -> None:
        visible = [(path, leaf) for path, leaf in outputs if path]
        self.inputs, self.outputs = [path for path, _ in inputs], [path for path, _ in outputs]
        self.scalars = [path for path, leaf in visible if scalars.is_scalar(leaf, replicas)]
        self.scalar_inputs = [path for path, leaf in inputs if is_one_number(leaf, replicas)]
        ins, outs = matching.structures(inputs), matching.structures(visible)
        self.state, self.doubt = matching.match(inputs, visible, ins, outs, given)
        returned, leaves = set(outs.values()), dict(visible)
        self.batch = frozenset(
            name
            for name, structure in ins.items()
            if naming.prefixes(name) == [name] and structure not in returned and name not in outs
        )
        arrays = {out: x for out in self.state if (x := as_array(leaves[out])) is not None}
        self._moving = {
            self.state[out] for out in arrays if _moves_on(out, self.state[out], arrays)
        }
        floats = {self.state[out] for out, x in arrays.items() if is_inexact(x)}
        self.weights = frozenset(floats - self._moving)
        whole = {self.state[out] for out, x in arrays.items() if _is_signed_or_bool(x.dtype)}
        self.integers = frozenset(whole - self._moving)
        bits = {self.state[out]: x for out, x in arrays.items() if x.dtype == np.uint32}
        self._may_be_random = {
            _MAKE_A_KEY: {path for path, x in bits.items() if x.shape[-1:] in _KEY_SIZES},
            _TAKE_A_COUNT: set(filter(_RANDOM.search, bits)),
        }
        self._schedules: frozenset[str] | None = None

    @classmethod
    def of_trace(cls, trace: Trace) -> Self:
        jaxpr = trace.pure_jaxpr
        inputs = list(zip(trace.input_paths, jaxpr.in_avals, strict=True))
        return cls(inputs, list(zip(trace.output_paths, jaxpr.out_avals, strict=True)))

    def require_state(self) -> None:
        if self.doubt:
            raise UsageError(self.doubt)

    def returns_the_state_of(self, other: "Roles") -> bool:
        return self is other or set(self.state.values()) >= set(other.state.values())

    def held_back(self, get_trace: GetTrace) -> frozenset[str]:
        """The inputs that a skip or a rollback hands back as they were.

        PRNG keys and loss scales move on: restoring them would repeat the failure for ever.
        """
        self.require_state()
        for primitives, paths in self._may_be_random.items():
            if paths:
                with Contained():  # without a program, its type or its name has to do
                    paths = paths & data_flow.inputs_of(primitives, get_trace())
                self._moving |= paths
        self._may_be_random = {}
        return frozenset(self.state.values()) - self._moving

    def restored(
        self, old: Mapping[str, Any], new: Mapping[str, Any], get_trace: GetTrace
    ) -> dict[str, Any]:
        """What goes in place of the `new` outputs, by path, to give back the `old` inputs."""
        values, held_back = {}, self.held_back(get_trace)
        for output, argument in self.state.items():
            if argument in held_back:
                values[output] = _typed_like(new[output], old[argument])
            elif is_inexact(scale := new[output]):
                values[output] = jnp.where(
                    jnp.isfinite(scale), scale, _typed_like(scale, old[argument])
                )
        return values

    def schedules(self, get_trace: GetTrace) -> frozenset[str]:
        """The outputs whose rise is no sign of a divergence, such as a logged learning rate."""
        if self._schedules is None:
            self._schedules = frozenset()
            with Contained():  # without a program, none is known
                self._schedules = data_flow.schedules(get_trace())
        return self._schedules


def _is_signed_or_bool(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "ib"


def _typed_like(new: Any, old: Any) -> Any:
    """An input as the step would have returned it: a first state may be made of host values."""
    if isinstance(new, jax.Array) and not (isinstance(old, jax.Array) and old.dtype == new.dtype):
        return jnp.asarray(old, new.dtype)
    return old


def _moves_on(output: str, argument: str, outputs: Mapping[str, Any]) -> bool:
    """Whether it is a typed key or a loss scale. Flax keeps `fin_steps` beside its scale."""
    parent, leaf = naming.prefixes(output)[-2:][0], outputs[output]
    is_scale = naming.says_loss_scale(argument) or f"{parent}.fin_steps" in outputs
    return is_key(leaf) or (is_scale and not leaf.shape)
