"""Programs as large trainers write them: explicit meshes, offloading, and kernels of their own."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import nanguard
from nanguard._bundle import exported
from nanguard._diagnosis.origin import op_by_op, tags
from nanguard._program import build
from nanguard._program.interpreter import Tagged
from tests.helpers import BAD, assert_blames_culprit, failure, mesh, named

pytestmark = pytest.mark.slow


def region(x):
    return jnp.log(x)  # culprit


def layers(x):
    return jax.lax.scan(lambda y, w: (region(y) + w, y), x, jnp.full(2, 9.0))[1][1]


@pytest.mark.parametrize("inner", [region, layers])
@pytest.mark.parametrize("in_loop", [False, True])
def test_an_auto_region_on_an_explicit_mesh(inner, in_loop):
    def step(x):
        auto = jax.sharding.auto_axes(inner, out_sharding=jax.P("data"))
        y = jax.lax.scan(lambda y, _: (auto(y), None), x, length=1)[0] if in_loop else auto(x)
        return y.sum()

    with jax.set_mesh(mesh(jax.sharding.AxisType.Explicit)):
        report = nanguard.diagnose(jax.jit(step), jax.device_put(BAD, jax.P("data")))
    assert_blames_culprit(report, index=(2,))
    assert report.cause == "outside_domain"


@pytest.mark.parametrize("options", [{}, {"at": "ops"}, {"history": 2}], ids=str)
def test_activations_that_are_offloaded_to_the_host(options, events):
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["hidden"],
        offload_src="device",
        offload_dst="pinned_host",
    )

    @functools.partial(jax.checkpoint, policy=policy)
    def layer(x, w):
        hidden = checkpoint_name(x @ w, "hidden")
        return jnp.sqrt(hidden * hidden), None  # culprit

    step = jax.jit(jax.grad(lambda ws, x: jax.lax.scan(layer, x, ws)[0].sum()))
    report = failure(nanguard.watch(step, **options), jnp.ones((3, 4, 4)), jnp.zeros((2, 4))).report
    assert not named(events, "warning")
    assert_blames_culprit(report, phase="backward")


def test_a_kernel_that_cannot_be_opened_is_opaque():
    def dropout(x, out):
        pltpu.prng_seed(1)
        out[...] = x[...] + (pltpu.prng_random_bits(x.shape) > 0)

    def step(x):
        y = pl.pallas_call(dropout, out_shape=jax.typeof(x), interpret=pltpu.InterpretParams())(x)
        return jnp.log(-y)  # culprit

    assert_blames_culprit(nanguard.diagnose(jax.jit(step), jnp.ones((8, 128))))


def test_a_step_with_a_kernel_that_jax_does_not_vouch_for_is_exported():
    artifact, _ = exported.serialize(lambda x: jax.ffi.ffi_call("mine", jax.typeof(x))(x), [BAD])
    assert "@mine" in jax.export.deserialize(bytearray(artifact)).mlir_module()


def test_a_long_reason_is_whole():
    def step(x):
        if isinstance(x, jax.core.Tracer):
            raise ValueError("It began. " + "And it went on. " * 40 + "\nIt ended.")
        return jnp.log(x)

    assert "on. It ended." in nanguard.diagnose(step, BAD).reason


@pytest.mark.parametrize("bad_at", [3, 40])
@pytest.mark.parametrize("is_scan", [False, True])
def test_a_loop_with_a_long_body(bad_at, is_scan):
    def body(i, x):
        for _ in range(40):
            x = jnp.sin(x) + 1
        return x + 1 / (i - jnp.array([-1, bad_at]))  # culprit

    def step(x, count):
        return jax.lax.fori_loop(0, bad_at + 2 if is_scan else count, body, x)

    report = nanguard.diagnose(jax.jit(step), jnp.ones(2), bad_at + 2)
    assert_blames_culprit(report, primitive="div", iterations=(bad_at,), index=(1,))


def test_what_a_loop_stacks_is_spread_over_the_devices():
    def step(rows):
        stacked = jax.lax.scan(lambda _, row: (None, row - 2), None, rows)[1]
        return jnp.log(stacked)  # culprit

    rows = jax.device_put(jnp.ones((4, 1 << 14)), jax.NamedSharding(mesh(), jax.P(None, "data")))
    report = nanguard.diagnose(jax.jit(step), rows)
    assert_blames_culprit(report)
    assert "sharded" in report.origin.operands[0].residency


def test_large_results_share_the_tags_that_they_inherit_unchanged():
    x = jnp.ones(1 << 21).at[5].set(jnp.inf)
    given = Tagged(x, tags.of_source(x, tags.DTYPE(3)))
    program = build.for_replay(jax.make_jaxpr(lambda x: (-x, jnp.sin(x)))(x), compiled=True)
    labels = tags.Labels(tags.DTYPE(7), tags.DTYPE(7))
    (negated,), (sine,) = (op_by_op.apply(op, [given], labels) for op in program.ops)
    assert negated.tag is given.tag
    assert sine.tag[5] == 3 != given.tag[5]  # the Inf has become NaN
