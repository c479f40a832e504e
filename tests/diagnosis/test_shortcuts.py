"""numpy may stand in for a primitive only if it gives the same bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import nanguard
from nanguard._execution import shortcuts
from nanguard._program import build
from nanguard._program.ir import Const

FLOATS = np.float32([[np.nan, -0.0, 1e-42], [np.inf, -np.inf, 3]])
INTEGERS = np.int32([[2**31 - 1, -(2**31), 0], [-1, 300, 7]])

MOVES = [
    lambda x: lax.broadcast_in_dim(x[:1], (2, 4, 3), (0, 2)),
    lambda x: jnp.concatenate([x, x[:, ::2]], 1),
    lambda x: lax.slice(x, (0, 0), (2, 3), (1, 2)),
    lambda x: lax.reshape(x, (3, 2), (1, 0)),
    lambda x: lax.stop_gradient(jnp.copy(x.T.reshape(1, 6).squeeze(0))),
    lambda x: jnp.stack([lax.dynamic_slice(x, (1, 9), (1, 2)), x[:1, ::-2]], 1),
    lambda x: lax.dynamic_update_slice(x, x[:1, :2], (9, 1)),
    lambda x: lax.select(INTEGERS > 0, x, x[::-1]),
]
COUNTS = [
    lambda x: (x + x, x - x[::-1], x[0, 0] + x[1, 1], jnp.maximum(x, 5), jnp.minimum(x, 5)),
    lambda x: (x * x, x.sum(1), (x > 0).any(0), (x > 0).all(), x[:0].sum(0), (x[:0] > 0).all()),
    lambda x: (x == 0, x != 0, x < 7, x <= 7, x > 7, x >= 7),
    lambda x: (~x, x & x[::-1], x | x[::-1], ~(x > 0) & (x < 0) | (x == 7)),
    lambda x: (x.astype(bool), x.astype(np.int8), x.astype(np.uint32), (x > 0).astype(np.int32)),
]


def ops_and_operands(fn, x):
    program = build.for_replay(jax.make_jaxpr(fn)(x), compiled=True)
    values = {program.inputs[0]: jnp.asarray(x)}
    for op in program.ops:
        operands = [x.value if isinstance(x, Const) else values[x] for x in op.inputs]
        values.update(zip(op.outputs, op.apply(operands), strict=True))
        yield op, operands


@pytest.mark.parametrize(
    ("fn", "x"),
    [(fn, FLOATS.astype(dtype)) for fn in MOVES for dtype in (np.float32, jnp.bfloat16, "c8")]
    + [(fn, INTEGERS.astype(dtype)) for fn in MOVES + COUNTS for dtype in (np.int32, np.uint32)],
)
def test_shortcut_gives_the_bits_of_the_primitive(fn, x):
    taken = [pair for pair in ops_and_operands(fn, x) if shortcuts.of(pair[0])]
    assert taken
    for op, operands in taken:
        arrays = [np.asarray(x, a.aval.dtype) for x, a in zip(operands, op.inputs, strict=True)]
        found = np.asarray(shortcuts.of(op)(*arrays))
        expected = np.asarray(op.apply(operands)[0])
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), op.name
        assert found.tobytes() == expected.tobytes(), op.name


def test_float_arithmetic_is_left_to_xla():
    def fn(x):
        return x + x, x > x, jnp.maximum(x, x), x.astype(np.float16), x.astype(np.int32)

    assert not any(shortcuts.of(op) for op, _ in ops_and_operands(fn, FLOATS))


@pytest.mark.parametrize("device", [None, 1])
def test_report_names_the_device_of_a_moved_value(device):
    x = jax.device_put(jnp.arange(4.0) - 1, device and jax.devices()[device])
    origin = nanguard.diagnose(jax.jit(lambda x: jnp.log(x.reshape(2, 2).T)), x).origin
    assert origin.operands[0].residency == f"cpu:{device or 0}"


def test_report_names_the_device_of_a_written_value():
    origin = nanguard.diagnose(jax.jit(lambda x: x + jnp.full(4, np.nan)), jnp.ones(4)).origin
    assert origin.result.residency == "cpu:0"
