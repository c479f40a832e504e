"""Random programs with one planted fault among masked decoys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nanguard

pytestmark = pytest.mark.slow

# Each maps a finite 4x4 `x` to a finite one, and lets a NaN through.
HARMLESS = [
    "x = jnp.sin(x) + 0.5",
    "x = x @ jnp.full((4, 4), 0.25)",
    "x = x.T[::-1]",
    "x = x - x.mean(axis=0)",
    "x = jnp.cumsum(x, axis=1) / 4",
    "x = x.at[1].add(x[2])",
    "x = x[jnp.array([2, 0, 3, 1])]",
    "x = jnp.sort(x, axis=0)",
    "x = jnp.concatenate([x[2:], x[:2]])",
]
DECOYS = [
    "x = jnp.where(ROW < 9, x, jnp.log(-1 - x * x))",
    "x = x + jnp.sqrt(ROW - 1 + 0 * jnp.nan_to_num(x))[1:].sum()",
    "x = x + jax.nn.softmax(jnp.where(ROW.T <= ROW, jnp.nan_to_num(x), -jnp.inf))",
    "x = x + 1 / (1 + jnp.exp(200 + 0 * x))",
    "x = x + jnp.maximum(jnp.log(0 * x), 0)",
    "x = x + jnp.log(ROW - 2 + 0 * jnp.nan_to_num(x))[jnp.array([3, 3, 3, 3])]",
]
FAULTS = [
    "x = x + jnp.log(jnp.where(SPOT, -1.0, 1.0) * (1 + x * x))",
    "x = x + jnp.sqrt(jnp.where(SPOT, -1.0, 1.0) * (1 + x * x))",
    "x = x + (x - x) / jnp.where(SPOT, x - x, 1.0)",
    "x = x + jnp.sin(jnp.exp(jnp.where(SPOT, 100.0, 0.0) + jnp.tanh(x)))",
]
WRAPPERS = [
    "{}(x)",
    "jax.jit({})(x)",
    "jax.checkpoint({})(x)",
    "jax.vmap({})(x[None])[0]",
    "jax.lax.scan(lambda x, _: ({}(x), None), x, length=2)[0]",
    "jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, {}(c[1])), (0, x))[1]",
    "jax.lax.cond(flag, {}, jnp.zeros_like, x)",
]

statements = st.tuples(st.sampled_from(HARMLESS + DECOYS), st.sampled_from(WRAPPERS))
nestings = st.lists(st.sampled_from(WRAPPERS), min_size=1, max_size=2)


def source_lines(statement, wrappers):
    if not wrappers:
        return [statement]
    body = [f"    {line}" for line in source_lines(statement, wrappers[1:])]
    return ["def part(x):", *body, "    return x", f"x = {wrappers[0].format('part')}"]


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    before=st.lists(statements, max_size=2),
    decoy=st.sampled_from(DECOYS),
    fault=st.sampled_from(FAULTS),
    nesting=nestings,
    after=st.lists(statements, max_size=2),
)
def test_the_planted_line_is_always_blamed(before, decoy, fault, nesting, after):
    parts = [(line, [wrapper]) for line, wrapper in before + after]
    parts[len(before) : len(before)] = [(decoy, []), (fault, nesting)]
    body = [f"    {line}" for part in parts for line in source_lines(*part)]
    lines = ["def step(x, flag):", *body, "    return x"]
    names = {"jax": jax, "jnp": jnp, "ROW": np.float32(np.arange(4)[:, None])}
    names["SPOT"] = np.arange(16).reshape(4, 4) == 6
    exec(compile("\n".join(lines), "generated.py", "exec"), names)

    report = nanguard.diagnose(jax.jit(names["step"]), jnp.eye(4), True)

    assert report.origin is not None, report.reason
    assert report.origin.file == "generated.py"
    assert lines[report.origin.line - 1].strip() == fault
