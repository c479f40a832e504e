"""Each rule, and the trials that stand in for one, against running the primitive itself."""

import importlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import Primitive

import nanguard
from nanguard._diagnosis.origin import rules, search, suspects, tagger, tags
from nanguard._program import build
from nanguard._program.interpreter import Tagged
from nanguard._program.primitives import RECORDS
from tests.helpers import assert_blames_culprit

X = np.float32(np.random.default_rng(0).uniform(1, 2, (4, 4)))
GROUPS = np.int32([2, 2])


def pool(x, operation=lax.max, start=-np.inf):
    return lax.reduce_window(x, start, operation, (2, 2), (2, 2), "VALID")


def on_host(fn):
    return lambda x: jax.pure_callback(fn, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


partitioned = custom_partitioning(lambda x: x[::-1] * 2)
partitioned.def_partition(lambda *_: None, sharding_rule="i j -> i j")

FUNCTIONS = {
    "elementwise": lambda x: jnp.sin(x) * x.T,
    "max": lambda x: jnp.maximum(x, x.T),
    "clamp": lambda x: lax.clamp(np.float32(0), x, np.float32(3)),
    "select": lambda x: jnp.where(X > 1.5, x, x.T),
    "reductions": lambda x: x.sum(0) + x.max(1),
    "cumsum": lambda x: jnp.cumsum(x, 1),
    "moves": lambda x: jnp.concatenate([x[::-1], x.T])[1:6].reshape(-1),
    "dynamic slices": lambda x: lax.dynamic_update_slice(
        x, lax.dynamic_slice(x, (1, 1), (2, 2)), (0, 0)
    ),
    "gather": lambda x: x[np.array([3, 1, 1])],
    "scatter": lambda x: x.at[np.array([0, 2])].add(x[1:3]),
    "segment max": lambda x: jax.ops.segment_max(x, np.array([0, 1, 1, 0]), 2),
    "dot": lambda x: x[:2] @ x[:, 2:],
    "ragged rows": lambda x: lax.ragged_dot(x, np.stack([X, X.T]), GROUPS),
    "ragged weights": lambda x: lax.ragged_dot(X[:, :2], x.reshape(2, 2, 4), GROUPS),
    "ragged gradient": lambda x: jax.grad(lambda w: (lax.ragged_dot(X, w, GROUPS) * x).sum())(
        np.stack([X, X])
    ),
    "conv": lambda x: lax.conv(x[None, None], X[None, None, :2, :2], (1, 1), "VALID"),
    "sum pool": lambda x: pool(x, lax.add, 0.0),
    "max pool": pool,
    "max pool backward": lambda x: jax.vjp(pool, X)[1](x[1:3, :2])[0],
    "max pool forward mode": lambda x: jax.jvp(pool, (X,), (x,))[1][:1],
    "custom pool": lambda x: pool(x, lambda a, b: a * b + a + b, 0.0),
    "fft": lambda x: jnp.abs(jnp.fft.fft(x)),
    "solve": lambda x: jnp.linalg.solve(X + 4 * np.eye(4), x),
    "solve from the right": lambda x: lax.linalg.triangular_solve(X, x[:, :], left_side=False)[
        :, 3
    ],
    "tridiagonal": lambda x: lax.linalg.tridiagonal_solve(
        X[0] * [0, 1, 1, 1], X[1] + 4, X[2] * [1, 1, 1, 0], x
    ),
    "bitcast": lambda x: x.view(jnp.uint32).T.view(jnp.float32),
    "bitcast by bytes": lambda x: x.view(jnp.uint8)[::-1].view(jnp.float32),
    "layout": lambda x: with_layout_constraint(x, Layout((1, 0))),
    "coo product": lambda x: sparse.BCOO.fromdense(X * (X > 1.6), nse=int((X > 1.6).sum())) @ x,
    "csr product": lambda x: sparse.BCSR.fromdense(X * (X > 1.6), nse=int((X > 1.6).sum())) @ x,
    "callback": on_host(lambda x: np.roll(x, 1, 0) + x),
    "partitioned": partitioned,
    "linear call": lambda x: jax.custom_derivatives.linear_call(
        lambda _, y: y.T, lambda _, y: y.T, (), x
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("fn", FUNCTIONS.values(), ids=FUNCTIONS)
def test_each_bad_result_is_blamed_on_an_element_that_alone_makes_it_bad(fn):
    program = build.for_replay(jax.make_jaxpr(fn)(X), compiled=True)

    @jax.jit
    def blamed(x):
        labels = np.arange(16, dtype=tags.DTYPE).reshape(4, 4)
        return tagger.Tagger({}, tagger.Question()).run(
            program, [Tagged(x, tags.of_source(x, labels))]
        )[0]

    def spoiled(places):
        return np.where(np.isin(np.arange(16).reshape(4, 4), places), np.nan, X)

    checked = 0
    for seed in range(8):
        value, tag = map(np.asarray, blamed(spoiled(np.random.default_rng(seed).choice(16, 3))))
        for label in np.unique(tag[np.isnan(value)]):
            assert label < 16
            assert np.isnan(np.asarray(blamed(spoiled([label])).value)[tag == label]).all()
            checked += 1
    assert checked


def test_many_masked_elements_do_not_hide_the_one_that_passes_an_unknown_primitive():
    def step(x):
        return on_host(np.negative)(jnp.log(x))[-1]  # culprit

    report = nanguard.diagnose(jax.jit(step), -np.ones(1000, np.float32))
    assert_blames_culprit(report, index=(999,))


def test_an_origin_that_trials_cannot_settle_is_said_to_be_uncertain():
    def step(x):
        return on_host(np.negative)(lax.map(jnp.log, x))[-1]

    report = nanguard.diagnose(jax.jit(step), -np.ones(2 * suspects.MOST_SUSPECTS, np.float32))
    assert report.origin is None
    assert "uncertain" in report.reason
    assert "pure_callback" in report.reason


def test_an_unknown_primitive_can_be_the_origin_beside_a_masked_nan():
    def step(x):
        masked = jnp.log(x)
        return jax.pure_callback(np.sqrt, jax.typeof(x), masked)[1:]  # culprit

    with np.errstate(invalid="ignore"):
        report = nanguard.diagnose(jax.jit(step), np.float32([-1, 0.5, 2]))
    assert_blames_culprit(report, primitive="pure_callback", index=(1,))
    assert report.cause == "unknown"


def test_an_element_is_found_among_more_than_there_are_labels(monkeypatch):
    monkeypatch.setattr(search, "_MOST_BLOCKS", 8)
    x = np.ones((30, 30), np.float32)
    x[2, 3] = x[27, 11] = -1
    assert nanguard.diagnose(jax.jit(lambda x: jnp.log(x)[20:].sum()), x).origin.index == (27, 11)


OPENED = {*build._CALLEES, *build._REPLAY_CALLEES}
OPENED |= {"cond", "while", "scan", "shard_map", "pallas_call", "custom_linear_solve"}
# They take no float or give none, or are gone before a replay: with Refs, effects and hijax.
NO_FLOATS = """
    accum_grad_in_ref addupdate after_all axis_index call_hi_primitive call_hi_primitive_linearized
    check create_linear create_token custom_jvp_call_jaxpr custom_lin dce_sink debug_callback
    debug_print dim_as_value dimension_size empty empty2 empty_ref free_ref freeze from_edtype get
    inspect_sharding io_callback iota iota_2x32_shape lu_pivots_to_permutation mulhi new_ref
    philox2x32 philox4x32 pin platform_index pxor random_bits random_clone random_fold_in
    random_poisson random_seed random_split random_unwrap random_wrap raw_bits rng_bit_generator
    run_state shape_assertion swap threefry2x32 threefry4x32 to_edtype unpin unreachable zeros_like
"""
LEFT_TO_TRIALS = """
    all_gather_done all_gather_reduced all_gather_reduced_start all_gather_start all_to_all_done
    all_to_all_start broadcast_to call_exported cholesky_update dot_product_attention_bwd
    dot_product_attention_bwd_wrapper dot_product_attention_fp8_bwd
    dot_product_attention_fp8_bwd_wrapper dot_product_attention_fp8_fwd
    dot_product_attention_fp8_fwd_wrapper dot_product_attention_fwd
    dot_product_attention_fwd_wrapper ffi_call global_array_to_host_local_array
    host_local_array_to_global_array ormqr pbroadcast_dynamic pmax_scatter pmin_scatter
    ppermute_done ppermute_start precv preduced psend psum_done psum_invariant_start pure_callback
    ragged_all_to_all random_gamma reduce_scatter_done reduce_scatter_start reduce_window
    reduced_vary_cast relayout rng_uniform scaled_dot scaled_matmul scaled_matmul_wrapper
    select_and_scatter symmetric_product tie tridiagonal_solve unreduced_pmax unreduced_pmin
    unreduced_psum unreduced_reduce_scatter vary_unreduced_cast
    dot_general_ext dynamic_update_slice_async_done dynamic_update_slice_async_start pbroadcast_done
    pbroadcast_start psum_start unreduced_psum_start unreduced_reduce_scatter_start
    vary_unreduced_cast_p
"""


def test_every_primitive_of_jax_is_handled_or_knowingly_left_to_trials():
    modules = [jax.lax, jax.lax.linalg, importlib.import_module("jax.extend.core.primitives")]
    modules += [
        m
        for n, m in list(sys.modules.items())
        if n.startswith(("jax._src.lax.", "jax._src.cudnn."))
    ]
    found = {x.name for m in modules for x in vars(m).values() if isinstance(x, Primitive)}
    assert len(found) > 150
    known = {*rules._RULES, *RECORDS, *OPENED, *NO_FLOATS.split(), *LEFT_TO_TRIALS.split()}
    assert sorted(found - known) == []
