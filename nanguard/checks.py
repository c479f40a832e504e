"""The checks that users call: on values, in or out of `jax.jit`."""

import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from nanguard import _compat, _settings
from nanguard._arrays import naming, screening, statistics
from nanguard._errors import NumericalInstabilityException, StaticAssertionError, UsageError
from nanguard._events import emitting
from nanguard._inline import staging
from nanguard._inline.staging import Check, Evidence
from nanguard._program import source_lines
from nanguard._render import text
from nanguard._reporting import new_report
from nanguard.report import ArraySummary, Frame

__all__ = ["check", "check_finite", "inspect", "static_assert", "summarize"]

_T = TypeVar("_T")
_STRICT = screening.Selection()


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
    report = functools.partial(_raise_not_finite, source_lines.caller(), str(op_context))
    traced = [(path, leaf) for path, leaf in leaves if isinstance(leaf, jax.core.Tracer)]
    concrete = [(path, leaf) for path, leaf in leaves if not isinstance(leaf, jax.core.Tracer)]
    if _compat.is_top_level():
        if not _STRICT.passes(concrete):
            report(Evidence(_STRICT.confirm(concrete), [], []))
    elif arrays := _STRICT.confirm(concrete):
        report(Evidence(arrays, [], []))
    if traced:
        paths, values = zip(*traced, strict=True)
        failed = ~jnp.isfinite(_STRICT.screen(traced))
        staging.emit(Check(str(op_context), paths, report, _STRICT), failed, values)
    return x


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
    if getattr(statistics.as_array(predicate), "dtype", None) != np.bool_:
        raise UsageError(
            f"check needs a boolean predicate, such as `x > 0`, and got {_describe(predicate)}."
        )
    leaves = [leaf for name, value in values.items() for leaf in _contents(value, name)]
    arrays = [(path, leaf) for path, leaf in leaves if _is_numeric(leaf)]
    fixed = [f"{path} = {leaf}" for path, leaf in leaves if not _is_numeric(leaf)]
    paths, operands = [path for path, _ in arrays], [leaf for _, leaf in arrays]
    report = functools.partial(_raise_assertion, source_lines.caller(), str(message), fixed)
    assertion = Check(str(message), paths, report, None, describe=functools.partial(_show, fixed))
    staging.emit(assertion, ~jnp.all(predicate), operands)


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
    return statistics.read_refs(naming.named_leaves(root, tree))


def _is_array(leaf: Any) -> bool:
    return statistics.as_array(leaf) is not None


def _is_numeric(leaf: Any) -> bool:
    has_values = isinstance(leaf, jax.Array | np.ndarray | np.generic)
    return has_values and (leaf.dtype == np.bool_ or jnp.issubdtype(leaf.dtype, jnp.number))


def _describe(value: Any) -> str:
    return f"dtype {value.dtype}" if hasattr(value, "dtype") else type(value).__name__


def _show(fixed: list[str], evidence: Evidence) -> str:
    pairs = zip(evidence.arrays, evidence.values, strict=True)
    shown = [f"{summary.path} = {statistics.excerpt(value)}" for summary, value in pairs]
    return "; ".join(shown + fixed) or "none were given"


def _raise_not_finite(caller: Frame, context: str, evidence: Evidence) -> None:
    reason = (
        f"check_finite at {text.place(caller.file, caller.line)} sees only the value. Put "
        "@nanguard.watch on the jitted function that computes it"
    )
    _raise(caller, context, evidence, reason=reason)


def _raise_assertion(caller: Frame, message: str, fixed: list[str], evidence: Evidence) -> None:
    _raise(caller, message, evidence, verdict="assertion", reason=_show(fixed, evidence))


def _raise(caller: Frame, context: str, evidence: Evidence, **fields: Any) -> None:
    context = staging.join_context(context, evidence.note)
    report = new_report(function=caller.function, context=context, arrays=evidence.arrays, **fields)
    emitting.emit_report("nanguard.failure", report)
    emitting.flush()
    raise NumericalInstabilityException(report)
