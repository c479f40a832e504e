"""Which element feeds which: a decoy that is dropped on the way must never be blamed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import nanguard
from tests.helpers import assert_blames_culprit

pytestmark = pytest.mark.slow

X = np.float32(np.arange(64).reshape(8, 8) + 1)
KERNEL = np.ones((1, 1, 2, 2), np.float32)

# Each keeps the last element's descendants and drops the first's.
ROUTES = {
    "slice": lambda x: x[4:],
    "dot": lambda x: (x @ X)[4:],
    "batched dot": lambda x: jnp.einsum("bi,bj->jbi", x, X)[:, 4:],
    "sum": lambda x: x.sum(axis=0)[4:],
    "max": lambda x: x.max(axis=1)[4:],
    "cumsum": lambda x: jnp.cumsum(x[::-1], axis=0)[:4],
    "gather": lambda x: x[np.array([7, 5])],
    "scatter": lambda x: x.at[np.array([0])].set(1.0),
    "segment sum": lambda x: jax.ops.segment_sum(x, np.arange(8) // 4, 2)[1],
    "update slice": lambda x: lax.dynamic_update_slice(x, jnp.ones((2, 2)), (0, 0)),
    "pad": lambda x: lax.pad(x, 0.0, [(-1, 1, 0), (0, 0, 1)]),
    "conv": lambda x: lax.conv(x[None, None], KERNEL, (1, 1), "VALID")[..., 4:, :],
    "pool": lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 2), (2, 2), "VALID")[2:],
    "fft": lambda x: jnp.fft.fft(x)[4:],
    "batched solve": lambda x: jnp.linalg.solve(jnp.tile(jnp.eye(8), (8, 1, 1)), x[..., None])[4:],
    "sort": lambda x: jnp.sort(x, axis=1)[4:],
    "scan": lambda x: lax.scan(lambda c, row: (row, c + row), X[0], x)[1][4:],
    "associative scan": lambda x: lax.associative_scan(jnp.add, x, reverse=True)[4:],
    "tril": lambda x: jnp.tril(x[:, ::-1], -1),
    "half precision": lambda x: x.astype(jnp.bfloat16)[4:],
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_only_the_element_that_arrives_is_blamed(route):
    def step(x):
        x = jnp.sqrt(x - 1.5)
        x = jnp.log(7.9 - x)  # culprit
        return route(x)

    report = nanguard.diagnose(jax.jit(step), X)
    assert_blames_culprit(report, primitive="log", index=(7, 7), kind="nan")


def test_an_unknown_primitive_passes_blame_on():
    def step(x):
        x = jnp.log(x - 2)  # culprit
        return jax.pure_callback(np.negative, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    assert_blames_culprit(nanguard.diagnose(jax.jit(step), X))


def test_a_cached_inner_jit_gets_this_callers_line():
    def step(x):
        harmless = jnp.linalg.norm(x)
        scaled = x * 1e30
        return harmless + jnp.linalg.norm(scaled)  # culprit

    assert_blames_culprit(nanguard.diagnose(jax.jit(step), X), kind="inf")


def test_a_custom_jvp_rule_is_backward_work():
    @jax.custom_jvp
    def root(x):
        return jnp.sqrt(x)

    @root.defjvp
    def root_jvp(primals, tangents):
        slope = 0.5 / jnp.sqrt(primals[0])  # culprit
        return root(primals[0]), slope * tangents[0]

    report = nanguard.diagnose(jax.jit(jax.grad(lambda x: root(x).sum())), X - 1)
    assert_blames_culprit(report, phase="backward", primitive="div", values=(0.5, 0.0))


@pytest.mark.parametrize("last", [jnp.sqrt, jnp.exp, jnp.tanh, jnp.linalg.norm, jnp.square])
def test_a_forward_fault_is_forward_when_grad_drops_the_loss(last):
    def loss(x):
        return last(jnp.log(x).sum())  # culprit

    assert_blames_culprit(nanguard.diagnose(jax.jit(jax.grad(loss)), -X), phase="forward")


def test_a_reversed_scan_reports_the_index_into_its_inputs():
    def body(total, x):
        return total + jnp.log(x), None  # culprit

    step = jax.jit(lambda xs: lax.scan(body, 0.0, xs, reverse=True)[0])
    assert_blames_culprit(nanguard.diagnose(step, np.float32([1, -1, 1, 1, 1])), iterations=(1,))


def test_a_late_iteration_of_a_long_scan():
    def body(total, i):
        return total + 1 / (i - 9000), total  # culprit

    step = jax.jit(lambda: lax.scan(body, 0.0, jnp.arange(10_000.0)))
    assert_blames_culprit(nanguard.diagnose(step), iterations=(9000,))


def test_the_origin_carries_scope_stack_and_operands():
    def step(x):
        with jax.named_scope("encoder"), jax.named_scope("norm"):
            return jax.nn.standardize(x * 0, epsilon=0.0)  # culprit

    report = nanguard.diagnose(jax.jit(step), X)
    assert_blames_culprit(report, scope="encoder/norm", primitive="rsqrt")
    assert report.origin.stack[-1].function == "standardize"
    assert report.origin.operands[0].max == 0
    assert [step.kind for step in report.trail] == ["nan"]


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y,
        lambda y: (y, y.sum()),
        lambda y: jnp.argmax(nanguard.check_finite(y)),
        lambda y: lax.cond(True, lambda: y, lambda: -y),
    ],
    ids=["returned", "returned and used", "checked", "chosen"],
)
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f])
def test_the_element_is_right_when_the_guilty_result_is_itself_the_bad_array(use, wrap):
    origin = nanguard.diagnose(wrap(lambda x: use(jnp.log(x))), jnp.float32([1, 2, -3])).origin
    assert (origin.index, origin.kind, origin.values) == ((2,), "nan", (-3,))
