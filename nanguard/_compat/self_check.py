"""Checks that JAX still records what a diagnosis reads, since a change there would raise nothing.

Lines, scopes and phases are known by names that JAX is free to change. With one of them gone, a
report would call the backward pass forward, or miss a `where`.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, subjaxprs

from nanguard._compat import jaxprs
from nanguard._errors import CannotReplay


def run() -> None:
    if missing := _missing():
        raise CannotReplay(
            f"jax {jax.__version__} does not record {' or '.join(missing)} as nanguard expects, "
            "so a report could be wrong. Upgrade nanguard"
        )


@functools.cache
def _missing() -> list[str]:
    @jax.checkpoint
    def sample(x: Any) -> Any:
        with jax.named_scope("sample"):
            return jnp.where(x > 0, jnp.sin(x), x)

    with jax.disable_jit(False):
        equations = list(_equations(jax.make_jaxpr(jax.grad(sample))(1.0).jaxpr))
    calls = [call for eqn in equations for call in jaxprs.call_frames(eqn)]
    stacks = list(map(jaxprs.scopes_and_transforms, equations))
    scopes, transforms = ({name for stack in stacks for name in stack[i]} for i in (0, 1))
    found = {
        "source lines": any(code.co_filename == __file__ for code, _ in calls),
        "calls of jnp.where": jaxprs.is_in_where(calls),
        "named scopes": "sample" in scopes,
        "jax.checkpoint": jaxprs.REMAT_SCOPE in scopes,
        "derivatives": {"jvp", "transpose"} <= transforms,
    }
    return [name for name, is_found in found.items() if not is_found]


def _equations(jaxpr: Any) -> Iterator[JaxprEqn]:
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from _equations(inner)
