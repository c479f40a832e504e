"""A program as data: slicing it, and evaluating it under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from nanguard._program import build
from nanguard._program.interpreter import evaluate
from tests.helpers import GOOD, mesh


def in_a_scan(x):
    def body(carry, row):
        first, second, other = carry
        return (second + row, first * 2, jnp.cos(other)), jnp.cos(row)

    (first, _, other), rows = lax.scan(body, (x, x + 1, x), x)
    return first, other, rows


def in_a_while(x):
    def body(carry):
        return carry[0] * 2, carry[1] + 1, jnp.cos(carry[2])

    first, _, other = lax.while_loop(lambda carry: carry[1] < x[2], body, (x, 0.0, x))
    return first, other


def in_a_branch(x):
    return lax.cond(x[0] > 0, lambda a, b: (a * 2, jnp.cos(b)), lambda a, b: (a, b), x, jnp.cos(x))


def on_each_device(x):
    specs = {"in_specs": jax.P("data"), "out_specs": jax.P("data")}
    return jax.shard_map(lambda a, b: (a * 2, jnp.cos(b)), mesh=mesh(), **specs)(x, jnp.cos(x))


@pytest.mark.parametrize("fn", [in_a_scan, in_a_while, in_a_branch, on_each_device])
def test_a_slice_drops_what_its_result_does_not_need_from_inside_control_flow(fn):
    program = build.for_replay(jax.make_jaxpr(fn)(GOOD), compiled=True)
    part = program.slice((), program.outputs[:1])
    assert "cos" not in {op.name for op in part.walk()}
    np.testing.assert_array_equal(jax.jit(lambda x: evaluate(part, [x]))(GOOD)[0], fn(GOOD)[0])


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda xs, dxs: (straight_through(*xs), dxs[0]))


def with_a_rule(x):
    return lax.scan(lambda c, row: (straight_through(c * row), c), x[0], x, reverse=True)[1].sum()


@pytest.mark.parametrize(
    "transform", [jax.jit, jax.grad, jax.jacfwd, lambda f: lambda x: jax.vmap(jax.grad(f))(x[None])]
)
def test_a_program_for_derivatives_transforms_as_its_function_does(transform):
    program = build.for_derivatives(jax.make_jaxpr(with_a_rule)(GOOD))
    found = transform(lambda x: evaluate(program, [x])[0])(GOOD)
    np.testing.assert_array_equal(found, transform(with_a_rule)(GOOD))


def test_a_program_that_has_lost_a_derivative_rule_refuses_to_be_differentiated():
    program = build.for_replay(jax.make_jaxpr(with_a_rule)(GOOD), compiled=True)
    assert jax.jit(lambda x: evaluate(program, [x])[0])(GOOD) == with_a_rule(GOOD)
    with pytest.raises(TypeError, match="custom derivatives"):
        jax.grad(lambda x: evaluate(program, [x])[0])(GOOD)
