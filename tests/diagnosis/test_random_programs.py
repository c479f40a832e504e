"""Random programs with one planted fault among masked decoys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nanguard
from nanguard._diagnosis.origin import inner_loops, skimming
from nanguard._execution import executor
from tests.diagnosis import oracle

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
    "x = jnp.tanh(x.astype(jnp.bfloat16)).astype(jnp.float32)",
    "x = jnp.maximum(x, x.max(axis=1, keepdims=True) - 1)",
    "x = x + lax.top_k(x, 1)[0]",
    "x = lax.dynamic_update_slice(x, x[:1] + x[1:2], (flag * 1, 0))",
    "x = lax.ragged_dot(x, jnp.full((2, 4, 4), 0.25), jnp.array([1, 3]))",
    "x = lax.conv(x[None, None], jnp.ones((1, 1, 2, 2)) / 4, (1, 1), 'SAME')[0, 0]",
    "x = lax.reduce_window(x, 0.0, lax.add, (2, 1), (1, 1), 'SAME')",
    "x = jnp.linalg.solve(2 * jnp.eye(4), x)",
    "x = jnp.abs(jnp.fft.fft(x)) / 4",
    "x = x.view(jnp.uint32).T.view(jnp.float32)",
    "x = lax.linalg.tridiagonal_solve(jnp.zeros(4), jnp.ones(4), jnp.zeros(4), x)",
    "x = jax.grad(lambda y: (y * jnp.sin(y)).sum())(x)",
]
DECOYS = [
    "x = jnp.where(ROW < 9, x, jnp.log(-1 - x * x))",
    "x = x + jnp.sqrt(ROW - 1 + 0 * jnp.nan_to_num(x))[1:].sum()",
    "x = x + jax.nn.softmax(jnp.where(ROW.T <= ROW, jnp.nan_to_num(x), -jnp.inf))",
    "x = x + 1 / (1 + jnp.exp(200 + 0 * x))",
    "x = x + jnp.maximum(jnp.log(0 * x), 0)",
    "x = x + jnp.log(ROW - 2 + 0 * jnp.nan_to_num(x))[jnp.array([3, 3, 3, 3])]",
    "x = x + jnp.where((ROW > 9) & (jnp.log(-1 - x * x) > 0), jnp.inf, 0)",
    "x = x + (jnp.log(-1 - x * x) > 0)",
]
FAULTS = [
    "x = x + jnp.log(jnp.where(SPOT, -1.0, 1.0) * (1 + x * x))",
    "x = x + jnp.sqrt(jnp.where(SPOT, -1.0, 1.0) * (1 + x * x))",
    "x = x + (x - x) / jnp.where(SPOT, x - x, 1.0)",
    "x = x + jnp.sin(jnp.exp(jnp.where(SPOT, 100.0, 0.0) + jnp.tanh(x)))",
    "x = x + 0 * (jnp.where(SPOT, 300, 1) + jnp.tanh(x)).astype(jnp.float16) ** 2",
    "x = x + (jnp.where(SPOT, 900, 1) + jnp.tanh(x)).astype(jnp.float8_e4m3fn).astype(x.dtype)",
    "x = x + jnp.take(x.ravel(), jnp.where(SPOT, 16, 0))",
    "x = x + jnp.sqrt(jnp.where(SPOT, 50000, 1) * (50000 * flag) * 1.0)",
    "x = x + 0 * jax.grad(lambda y: jnp.sqrt(y).sum())(~SPOT * (1 + x * x))",
    "x = x + 0 * jax.jvp(jnp.sqrt, (~SPOT * (1 + x * x),), (x,))[1]",
    "x = x + jax.grad(lambda y: jnp.where(SPOT, 0, jnp.log(y)).sum())(~SPOT * (1 + x * x))",
    "x = x + 0 * jnp.where(SPOT, -jnp.inf, x)",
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

statements = st.tuples(st.sampled_from(HARMLESS + DECOYS), st.sampled_from(WRAPPERS)).filter(
    lambda pair: not ("ragged_dot" in pair[0] and "vmap" in pair[1])  # JAX has no such rule
)
nestings = st.lists(st.sampled_from(WRAPPERS), min_size=1, max_size=2)


def source_lines(statement, wrappers):
    if not wrappers:
        return [statement]
    body = [f"    {line}" for line in source_lines(statement, wrappers[1:])]
    return ["def part(x):", *body, "    return x", f"x = {wrappers[0].format('part')}"]


@pytest.fixture(params=["op by op", "with tags", "skimmed", "bare"])
def loops(request, monkeypatch):
    """These loops are short and small. Have each way of running a large one take them."""
    if request.param == "bare":
        monkeypatch.setattr(inner_loops, "is_worth_compiling", lambda op, path: op.length)
    elif request.param != "op by op":
        monkeypatch.setattr(executor, "FEW_ITERATIONS", 0)
    if request.param in ("skimmed", "bare"):
        monkeypatch.setattr(skimming, "LEAST_SIZE", 0)


@pytest.mark.usefixtures("loops")
@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    before=st.lists(statements, max_size=2),
    decoy=st.sampled_from(DECOYS),
    fault=st.sampled_from(FAULTS),
    nesting=nestings,
    after=st.lists(statements, max_size=2),
)
def test_the_planted_line_is_always_blamed_and_every_claim_is_true(
    before, decoy, fault, nesting, after
):
    parts = [(line, [wrapper]) for line, wrapper in before + after]
    parts[len(before) : len(before)] = [(decoy, []), (fault, nesting)]
    body = [f"    {line}" for part in parts for line in source_lines(*part)]
    lines = ["def step(x, flag):", *body, "    return x"]
    names = {"jax": jax, "lax": jax.lax, "jnp": jnp, "ROW": np.float32(np.arange(4)[:, None])}
    names["SPOT"] = np.arange(16).reshape(4, 4) == 6
    exec(compile("\n".join(lines), "generated.py", "exec"), names)

    report = nanguard.diagnose(jax.jit(names["step"]), jnp.eye(4), True)

    assert report.origin is not None, report.reason
    assert report.origin.file == "generated.py"
    assert lines[report.origin.line - 1].strip() == fault
    oracle.check(report, names["step"], jnp.eye(4), True)
