import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard
from tests.helpers import BAD, GOOD, logarithm, mesh, sharded


def normalise(x):
    square = x * x  # culprit
    return x / jnp.sqrt(square.sum())


def test_an_absorbed_overflow_comes_first():
    x = np.float16([1, 300, 400])
    assert nanguard.diagnose(jax.jit(normalise), x) is None
    audit = nanguard.audit(jax.jit(normalise), x)
    worst, other = audit.lines
    assert audit.outputs_finite
    assert worst.source.endswith("# culprit")
    assert (worst.inf, worst.headroom, worst.dtype, other.inf) == (2, 0, "float16", 0)
    assert "2 Inf" in str(audit).splitlines()[3]
    json.dumps(audit.to_dict(), allow_nan=False)


def test_headroom_and_which_narrow_types_would_overflow():
    (line,) = nanguard.audit(lambda x: x * 1000, GOOD).lines
    assert (line.absmax, line.would_overflow) == (4000, ("float8_e4m3fn",))
    assert line.headroom == pytest.approx(np.finfo(np.float32).max / 4000)
    assert "float16" in nanguard.audit(lambda x: x * 1e5, GOOD).lines[0].would_overflow


@pytest.mark.parametrize(
    "fn", [lambda x: x * x, lambda x: x.reshape(4, 1, 1) @ x.reshape(4, 1, 1)], ids=["mul", "dot"]
)
def test_underflow_leaves_out_true_zeros(fn):
    assert nanguard.audit(fn, jnp.float16([1e-4, 0, 1, 2])).lines[0].underflow == 0.25


@pytest.mark.parametrize("mask", [-math.inf, np.finfo(np.float16).min])
def test_written_masks_are_left_out(mask):
    audit = nanguard.audit(
        lambda x: jax.nn.softmax(jnp.where(x > 21, x, mask)), np.float16(GOOD + 20)
    )
    assert [(line.nan, line.inf, line.underflow, line.absmax) for line in audit.lines] == [
        (0, 0, 0, 24)
    ]


def test_births_are_counted_over_iterations_and_not_again_when_carried():
    def body(total, x):
        return total + logarithm(x), None

    audit = nanguard.audit(lambda xs: jax.lax.scan(body, 0.0, xs)[0], np.tile(BAD, 3))
    assert not audit.outputs_finite
    assert [line.nan for line in audit.lines] == [3, 0]


def test_shard_map_and_the_backward_pass():
    mapped = jax.shard_map(logarithm, mesh=mesh(), in_specs=jax.P("data"), out_specs=jax.P("data"))
    audit = nanguard.audit(jax.value_and_grad(lambda x: jnp.nansum(mapped(x))), sharded(BAD))
    assert (audit.outputs_finite, audit.lines[0].nan) == (True, 1)
    assert {line.phase for line in audit.lines} == {"forward", "backward"}


def test_an_untraceable_function_is_refused():
    with pytest.raises(nanguard.NanguardError, match="cannot trace"):
        nanguard.audit(np.asarray, GOOD)


def test_layers_that_share_a_line_are_listed_apart():
    def layers(x):
        for name, factor in (("first", 2), ("second", 300), ("third", 0.5)):
            with jax.named_scope(name):
                x = x * factor
        return x

    audit = nanguard.audit(layers, np.float16([1, 100]))
    assert [line.scope for line in audit.lines] == ["second", "third", "first"]
    assert "second" in str(audit).splitlines()[3]


@pytest.mark.parametrize("in_loop", [False, True])
def test_updates_that_round_away_come_first(in_loop):
    def update(w, g):
        large = jnp.exp(g.astype(jnp.float32) + 50)
        return w - 1e-4 * g, large  # culprit

    def looped(w, g):
        return jax.lax.scan(update, w, g[None])

    w, g = jnp.bfloat16([1, 1, 1, 0]), jnp.bfloat16([1, 1, 0, 1])
    worst = nanguard.audit(looped if in_loop else update, w, g).lines[0]
    assert worst.source.endswith("# culprit") and worst.rounded_away == 0.5


def test_results_that_are_nan_in_any_width_are_not_called_accurate():
    audit = nanguard.audit(lambda x: (jnp.log(x), x / 3), jnp.array([-1.0, 2.0]))
    assert "within" not in str(audit).splitlines()[0]


def test_a_value_that_only_a_loops_test_reads_is_forward_work():
    def settle(x):
        return jax.lax.while_loop(lambda c: c[0] != c[1], lambda c: (c[0] / 2, c[0]), (x, x + 1))[0]

    assert {line.phase for line in nanguard.audit(settle, jnp.float32(3)).lines} == {"forward"}
