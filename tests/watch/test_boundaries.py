import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import nanguard
from tests import training
from tests.helpers import (
    BAD,
    GOOD,
    assert_blames_culprit,
    assert_same_bits,
    failure,
    logarithm,
    mesh,
    named,
)
from tests.test_checks import real_exception

pytestmark = pytest.mark.slow


def laundered(x):
    with jax.named_scope("encoder_1"):
        logits = logarithm(x)
    return x * jnp.argmax(logits)


def custom(f):
    wrapped = jax.custom_vjp(f)
    wrapped.defvjp(lambda x: (f(x), None), lambda _, g: (g,))
    return wrapped


def twice(f):
    return lambda x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(x)), (0, x))[1]


CONTEXTS = {
    "jit": jax.jit,
    "grad": lambda f: jax.grad(lambda x: f(x).sum()),
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([jnp.abs(x), x])),
    "scan": lambda f: lambda x: lax.scan(lambda c, _: (c + f(x), None), x, length=2)[0],
    "while": twice,
    "cond": lambda f: lambda x: lax.cond(x[0] > 0, f, jnp.negative, x),
    "remat": lambda f: jax.grad(lambda x: (jax.checkpoint(f)(x) ** 2).sum()),
    "custom_vjp": custom,
    "shard_map": lambda f: jax.shard_map(
        f, mesh=mesh(), in_specs=jax.P("data"), out_specs=jax.P("data")
    ),
}
contexts = pytest.mark.parametrize("context", CONTEXTS.values(), ids=CONTEXTS)
routes = pytest.mark.parametrize("via", ["callback", "checkify"])


@pytest.mark.parametrize("at", ["ops", "op:log", "scope:encoder*", ["inputs", "op:mul"]])
def test_a_boundary_catches_what_argmax_launders(at):
    assert nanguard.diagnose(jax.jit(laundered), BAD) is None
    for bare in (jax.jit(laundered), laundered):
        step = nanguard.watch(bare, at=at)
        assert_same_bits(step(GOOD), bare(GOOD))
        report = failure(step, BAD).report
        assert_blames_culprit(report)
        assert report.arrays[0].first_bad == (2,)


@routes
@contexts
def test_boundaries_reach_inside(context, via, events):
    bare = jax.jit(context(laundered))
    step = nanguard.watch(bare, at="ops", via=via)
    assert_same_bits(step(GOOD), bare(GOOD))
    assert_blames_culprit(failure(step, BAD).report)
    assert len(named(events, "failure")) == 1


@routes
@contexts
def test_an_inner_check_under_an_outer_watch(context, via, events):
    def checked(x):
        return x * jnp.argmax(nanguard.check_finite(logarithm(x), "logits"))

    step = nanguard.watch(jax.jit(context(checked)), via=via)
    assert_same_bits(step(GOOD), jax.jit(context(laundered))(GOOD))
    report = failure(step, BAD).report
    assert_blames_culprit(report)
    assert "logits" in report.context
    assert len(named(events, "failure")) == 1


@contexts
def test_a_watch_inside_someone_elses_trace_by_callback(context, events):
    outer = jax.jit(context(nanguard.watch(laundered, at="ops")))
    assert_same_bits(outer(GOOD), jax.jit(context(laundered))(GOOD))
    report = real_exception(outer, BAD).report
    if context is CONTEXTS["shard_map"]:
        assert "Put watch outside" in report.reason
    else:
        assert_blames_culprit(report)
    assert (report.step, len(named(events, "failure"))) == (None, 1)


@contexts
def test_a_watch_inside_someone_elses_trace_by_checkify(context):
    inner = context(nanguard.watch(laundered, at="ops", via="checkify"))
    with pytest.raises(nanguard.NanguardError, match='Use via="callback"'):
        jax.jit(inner)(GOOD)
    outer = jax.jit(checkify.checkify(inner))
    assert "callback" not in outer.lower(GOOD).as_text()
    error, result = outer(GOOD)
    assert error.get() is None
    np.testing.assert_array_equal(result, jax.jit(context(laundered))(GOOD))
    assert "nanguard (in laundered)" in outer(BAD)[0].get()


def test_the_first_boundary_in_program_order_is_reported():
    def step(x):
        first = jnp.log(x)  # culprit
        second = jnp.sqrt(x)
        return jnp.argmax(second), jnp.argmax(first)

    assert_blames_culprit(failure(nanguard.watch(jax.jit(step), at="ops"), BAD).report)


def test_the_backward_pass_is_covered():
    def length(x):
        return jnp.sqrt(jnp.sum(x * x))  # culprit

    step = nanguard.watch(jax.jit(lambda x: jnp.nan_to_num(jax.grad(length)(x))), at="ops")
    assert_blames_culprit(failure(step, jnp.zeros(3)).report, phase="backward")


def test_inputs_are_checked_even_if_they_are_masked():
    step = nanguard.watch(jax.jit(lambda batch: jnp.nan_to_num(batch["x"])), at="inputs")
    assert failure(step, {"x": GOOD * np.nan}).report.origin.input == "batch['x']"


@pytest.mark.parametrize(("at", "exists"), [("op:exp", "log"), ("scope:decoder", "encoder_1")])
def test_a_selector_that_matches_nothing_lists_what_exists(at, exists):
    with pytest.raises(nanguard.NanguardError, match=f"What exists: .*{exists}"):
        nanguard.watch(jax.jit(laundered), at=at)(GOOD)


def test_boundaries_with_donation():
    step = nanguard.watch(jax.jit(training.step, donate_argnums=0), at="ops")
    report = failure(training.train, step, 9, poisoned={4}).report
    assert_blames_culprit(report)
    assert report.step == 4
