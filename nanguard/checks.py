"""The checks that users call: on values, in or out of `jax.jit`."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from nanguard import _settings
from nanguard._arrays import naming, screening, statistics
from nanguard._arrays.predicates import as_array, read_refs
from nanguard._compat import jits
from nanguard._diagnosis import investigate
from nanguard._errors import (
    CannotReplay,
    NumericalInstabilityException,
    StaticAssertionError,
    UsageError,
)
from nanguard._failure import Failure, Outcome, Past, Replay
from nanguard._inline import enclosure, primitive
from nanguard._inline.check import Check, Received
from nanguard._options import Options
from nanguard._program import source_lines
from nanguard._render import text
from nanguard._trouble import hides_frames
from nanguard._watch.policy import Policy
from nanguard.report import ArraySummary, Frame

__all__ = ["check", "check_finite", "inspect", "static_assert", "summarize"]

_T = TypeVar("_T")
_STRICT = screening.Selection()


@hides_frames
def check_finite(x: _T, op_context: str = "") -> _T:
    """Return `x`, or raise if any float or complex leaf of it holds NaN or Inf.

    Integer, boolean, PRNG-key and abstract leaves pass. Inside a watched step the check joins the
    step's screen and its failure is diagnosed. In any other trace it becomes a callback that runs
    only on failure.

    Args:
        x: A pytree of JAX arrays, numpy arrays and Python scalars.
        op_context: Text for the report, such as the name of the layer.

    Raises:
        NumericalInstabilityException: With the statistics of each bad leaf.
    """
    if _settings.checks_are_off():
        return x
    leaves = _STRICT.select(_contents(x))
    context, respond = str(op_context), _responder()
    # A watch that is being traced takes its checks from the program, even those of known values.
    is_staged = getattr(enclosure.innermost(), "trace", None) is not None
    traced = dict(leaf for leaf in leaves if is_staged or isinstance(leaf[1], jax.core.Tracer))
    concrete = [(path, leaf) for path, leaf in leaves if path not in traced]
    may_be_bad = not (jits.is_top_level() and _STRICT.passes(concrete))
    if may_be_bad and (arrays := _STRICT.confirm(concrete)):
        respond(Received(context, arrays))
    if traced:
        failed = screening.is_tripped(_STRICT.screen(traced.items()))
        primitive.emit(Check(context, list(traced), respond, _STRICT), failed, [*traced.values()])
    return x


@hides_frames
def check(predicate: Any, message: str, /, **values: Any) -> None:
    """Assert at run time, in or out of `jax.jit`, that every element of `predicate` is true.

    Args:
        predicate: A boolean, or an array of them.
        message: Text for the report. It is not a format string.
        **values: Pytrees to show in the report.

    Raises:
        NumericalInstabilityException: With the verdict `"assertion"`.
    """
    if _settings.checks_are_off():
        return
    if getattr(as_array(predicate), "dtype", None) != np.bool_:
        raise UsageError(
            f"check needs a boolean predicate, such as `x > 0`, and got {_describe(predicate)}."
        )
    leaves = [leaf for name, value in values.items() for leaf in _contents(value, name)]
    arrays = dict(leaf for leaf in leaves if _is_numeric(leaf[1]))
    remarks = [f"{path} = {leaf}" for path, leaf in leaves if path not in arrays]
    assertion = Check(str(message), list(arrays), _responder(), None, remarks=remarks)
    primitive.emit(assertion, ~jnp.all(predicate), list(arrays.values()))


@hides_frames
def static_assert(condition: Any, message: str = "") -> None:
    """Assert while tracing, on shapes, dtypes and static arguments. It costs nothing at run time.

    Raises:
        NanguardError: If the condition is false. It is an `AssertionError` too.
    """
    if _settings.checks_are_off():
        return
    if isinstance(condition, jax.core.Tracer):
        raise UsageError(
            "static_assert was given a traced value, which is not known until the program runs. "
            "Use nanguard.check for that."
        )
    if not np.all(condition):
        raise StaticAssertionError(message or "static_assert failed")


def summarize(x: Any) -> list[ArraySummary]:
    """Describe each array and number in a pytree: type, residency and finite statistics.

    Statistics are computed where the data lives, shard by shard. For an array that spans several
    processes, all of them must make this call.
    """
    leaves = _contents(x)
    return [statistics.summarize_leaf(*leaf) for leaf in leaves if _is_array(leaf[1])]


def inspect(x: Any) -> str:
    """Return `summarize(x)` as text."""
    return "\n".join(map(str, summarize(x))) or "no arrays"


def _contents(tree: Any, root: str = "x") -> naming.NamedLeaves:
    return read_refs(naming.named_leaves(root, tree))


def _is_array(leaf: Any) -> bool:
    return as_array(leaf) is not None


def _is_numeric(leaf: Any) -> bool:
    has_values = isinstance(leaf, jax.Array | np.ndarray | np.generic)
    return has_values and (leaf.dtype == np.bool_ or jnp.issubdtype(leaf.dtype, jnp.number))


def _describe(value: Any) -> str:
    return f"dtype {value.dtype}" if hasattr(value, "dtype") else type(value).__name__


def _responder() -> Callable[[Received], None]:
    return functools.partial(_respond, source_lines.caller(), threading.get_ident())


def _respond(caller: Frame, traced_on: int, received: Received) -> None:
    """Leave the failure to the watched function that is running, or else raise it."""
    reason = (
        f"check_finite at {text.place(caller.file, caller.line)} sees only the value. Put "
        "@nanguard.watch on the jitted function that computes it"
    )

    def recover() -> Replay:
        raise CannotReplay(reason)

    failure = Failure(
        function=caller.function,
        arrays=received.arrays,
        recover=recover,
        boundary=received.context,
        lane=received.lane,
        assertion=received.assertion,
    )
    around = enclosure.innermost(traced_on)
    if around is None or around.trace is not None:
        Policy().respond(failure, Past(), Outcome("raise"), Options(name=caller.function))
    elif around.stops:
        around.failed = received
        around.stop = NumericalInstabilityException(
            investigate.undiagnosed(failure, Past(), reason)
        )
        raise around.stop
    else:
        around.failed = around.failed or received
