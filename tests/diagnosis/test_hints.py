"""What hints say of a fault. The edits that they advise are run in `tests/fixes`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from jax.scipy import stats

import nanguard
from tests import training
from tests.diagnosis import oracle
from tests.helpers import BAD, GOOD, failure

pytestmark = pytest.mark.slow

MASK = np.array([False, True, True])


def steadiness(floor):
    return jax.grad(lambda x: (x[0] * lax.rsqrt(jnp.maximum((x * x).sum(0), floor))).sum())


def max_pool(padding):
    return lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2,), (2,), [(0, padding)])


def largest(x):
    return jax.ops.segment_max(x, np.array([0, 0, 2]), 3)


def masked_matmul(x):
    return jax.grad(lambda w: jnp.where(MASK, x[:, None] @ w, 0).sum())(jnp.ones(1))


def summed_gradient(f):
    return jax.grad(lambda x: f(x).sum())


HINTS = {
    "pole": [
        ("logistic(20) = 1", [20], lambda x: jnp.log1p(-nn.sigmoid(x))),
        ("log_softmax(x)", [0, 150], lambda x: jnp.log(nn.softmax(x))),
        ("log_sigmoid(x)", [-150], lambda x: jnp.log(nn.sigmoid(x))),
        ("logsumexp", [-150, -151], lambda x: jnp.log(jnp.exp(x).sum())),
        ("norm.logcdf", [-20], lambda x: jnp.log(stats.norm.cdf(x))),
        ("log_sigmoid((x", [-120], lambda x: jnp.log(stats.logistic.cdf(x))),
        ("jnp.sum(jnp.log(a))", [1e-30] * 2, lambda x: jnp.log(x.prod())),
        ("log_sigmoid(-x)", [20], lambda x: jnp.log(1 - nn.sigmoid(x))),
        ("softplus(-2 * x)", [10], lambda x: jnp.log(1 - jnp.tanh(x) ** 2)),
        ("expm1", [-1e-9], lambda x: 1 / (1 - jnp.exp(x))),
        ("sin(x / 2)", [1e-4], lambda x: jnp.log(1 - jnp.cos(x))),
        ("xlogy", [0.5, 0], lambda p: p * jnp.log(p)),
        ("jnp.where(p == 0, 1, q)", [0.5, 0], summed_gradient(lambda p: p * jnp.log(p))),
        ("has a limit", [0, 2], lambda x: x / (1 - jnp.exp(-x))),
        ("divisor == 0, 1, divisor", [0, 0], lambda x: x / x.sum()),
        ("in float32 avoids", np.float16([0, 1]), lambda x: x / (x + 1e-8)),
    ],
    "outside_domain": [
        ("jnp.var", [1000.01, 1000.02, 1000.04], lambda x: ((x * x).mean() - x.mean() ** 2) ** 0.5),
        ("jnp.maximum(x, 0)", [1, 1 + 2**-23], lambda x: jnp.sqrt(x[0] - x[1])),
        ("jnp.clip", [1 + 2**-23], jnp.arccos),
        ("at_edge", [1 + 2**-23], jax.value_and_grad(lambda x: jnp.arccos(x).sum())),
    ],
    "overflow": [
        ("softplus(x)", [100], lambda x: jnp.log1p(jnp.exp(x)) * 2),
        ("logsumexp", [100, 99], lambda x: jnp.log(jnp.exp(x).sum())),
        ("jax.nn.softmax(x)", [100, 99], lambda x: (e := jnp.exp(x)) / e.sum()),
        ("jax.nn.sigmoid(x)", [-150], summed_gradient(lambda x: 1 / (1 + jnp.exp(-x)))),
        ("jnp.where(mask == 0", [100, 1, 2], lambda x: jnp.exp(x) * np.float32(MASK)),
        ("x / scale", [3e20, 4e20], jnp.linalg.norm),
        ("look at that scale", [2**17], lambda x: x.astype(jnp.float16)),
    ],
    "integer_overflow": [("astype(jnp.float32)", np.int32([70000]), lambda n: (n * 40000) ** 0.5)],
    "mask": [
        ("where=x != -jnp.inf", [1, 2, 3], lambda x: nn.softmax(jnp.where(x > 5, x, -jnp.inf))),
        ("w == 0, 0, x", [0, 2, 3], lambda w: w * jnp.where(MASK, 1.0, -jnp.inf)),
    ],
    "empty_reduction": [
        ("pad by less", [1, 2], max_pool(2)),
        ("jnp.isinf(largest)", [1, 2, 3], largest),
    ],
    "index_out_of_range": [
        ("4 is out of range for an axis of size 4", np.int32([1, 4]), lambda i: jnp.take(GOOD, i))
    ],
    "singular_matrix": [("lstsq", [[1, 1], [1, 1]], lambda a: jnp.linalg.solve(a, jnp.ones(2)))],
    "singular_derivative": [
        ("derivative of sqrt", [0, 4], summed_gradient(jnp.sqrt)),
        ("derivative of acos", [1, 0], summed_gradient(jnp.arccos)),
        ("a floor that is large enough", [[0, 3], [0, 4]], lambda x: steadiness(1e-30)(x)[1]),
        (
            "A second derivative",
            [[2, 0], [0, 2]],
            jax.hessian(lambda a: jnp.log(jnp.linalg.eigvalsh(a)).sum()),
        ),
    ],
    "masked_gradient": [
        ("second `where`", [0, 2], summed_gradient(lambda x: jnp.where(x > 0, jnp.log(x), 0))),
        ("second `where`", [np.nan, 2, 3], masked_matmul),
    ],
}


@pytest.mark.parametrize(
    ("cause", "words", "x", "broken"),
    [pytest.param(cause, *case, id=case[0]) for cause in HINTS for case in HINTS[cause]],
)
def test_a_fault_gets_its_cause_and_its_hint(cause, words, x, broken):
    def step(x):
        return broken(x)

    x = np.float32(x) if isinstance(x, list) else x
    report = nanguard.diagnose(jax.jit(step), x)
    assert (report.cause, words in report.hint) == (cause, True), str(report)
    oracle.check(report, step, x)


def test_the_jitter_that_is_advised_is_enough_and_no_more_than_rounding():
    points = np.linspace(0, 1, 30)
    kernel = np.exp(-0.5 * (points[:, None] - points) ** 2)
    hint = nanguard.diagnose(jax.jit(jnp.linalg.cholesky), np.float32(kernel)).hint
    jitter = float(re.search(r"Adding (\S+) to", hint)[1])
    factor = jnp.linalg.cholesky(np.float32(kernel + jitter * np.eye(30)))
    np.testing.assert_allclose(factor @ factor.T, kernel, atol=1e-3)
    assert "Adding" not in nanguard.diagnose(jax.jit(jnp.linalg.cholesky), -np.eye(2)).hint


@pytest.mark.parametrize(
    "derivative",
    [jax.grad, jax.jacfwd, jax.hessian, lambda f: jax.jacfwd(jax.jacfwd(jax.jit(f)))],
    ids=["reverse", "forward", "hessian", "forward twice"],
)
@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: x**0.7, "singular_derivative"),
        (
            lambda x: lax.scan(lambda c, _: (jnp.sqrt(c), None), x, length=2)[0],
            "singular_derivative",
        ),
        (lambda x: x**-0.5, "pole"),
        (jnp.log, "pole"),
    ],
    ids=["power", "root in a loop", "negative power", "log"],
)
def test_a_derivative_is_called_singular_only_where_the_value_is_finite(derivative, fn, cause):
    report = nanguard.diagnose(jax.jit(derivative(fn)), 0.0)
    assert report.cause == cause, str(report)


def test_a_where_that_keeps_some_bad_elements_is_not_the_cause():
    def loss(w, x):
        return jnp.where(MASK, jnp.exp(w * x), 0).sum()

    assert (
        nanguard.diagnose(jax.jit(jax.grad(loss)), 1.0, np.float32([99, 1, 99])).cause == "overflow"
    )


@pytest.mark.parametrize(
    ("fn", "x", "words"),
    [
        (lambda x: 1 / (x[:, None] - x), [0, 1], "0 - 0 = 0"),
        (lambda x: 1 / nn.one_hot(x, 3).sum(0), [0, 1], "0 == 2 = False"),
        (lambda x: lax.rsqrt(jax.ops.segment_sum(x, np.arange(2), 3)), [1, 1], "nothing is added"),
        (lambda x: 1 / jnp.clip(x, 0.0), [0, 1], "the argument x at [0]"),
        (lambda x: x[1:1].mean(), [0, 1], "an empty array"),
        (lambda x: jnp.log(1 - jnp.clip(nn.sigmoid(x), 0, 1 - 1e-8)), [20], "log_sigmoid(-x)"),
        (lambda x: jax.grad(jnp.arctan2)(x[0], x[0]), [0], "derivative of atan2"),
        (lambda x: x.std(ddof=1), [1], "std writes this NaN"),
    ],
)
def test_the_hint_names_the_true_source(fn, x, words):
    assert words in nanguard.diagnose(jax.jit(fn), np.float32(x)).hint


def test_a_division_inside_a_library_gets_no_advice():
    assert (
        "where" not in nanguard.diagnose(jax.jit(lambda x: jnp.corrcoef(x)), np.ones((2, 3))).hint
    )


def test_float32_is_not_said_to_fail_if_the_code_names_a_narrow_dtype():
    def draw(key):
        return jnp.log(jax.random.uniform(key, (600,), jnp.bfloat16)).mean()

    assert not nanguard.diagnose(jax.jit(draw), jax.random.key(0)).what_ifs


def test_a_hint_does_not_guess_at_an_overflow():
    hint = nanguard.diagnose(jax.jit(lambda x: x * 1e30), GOOD * 1e10).hint
    assert hint == "The result is beyond float32's largest value, 3.4e+38."


def test_a_captured_array_is_named_with_its_bad_element():
    tables = {"loss": GOOD, "gain": np.float64([[1, 2], [np.nan, 4]])}
    report = nanguard.diagnose(jax.jit(lambda i: jnp.asarray(tables["gain"]).T[i] * 2), 0)
    assert report.cause == "bad_constant"
    assert "tables['gain'] holds nan at [1, 0]" in report.hint


def test_allow_inf_is_offered_for_the_log_of_a_true_zero_and_works(monkeypatch):
    weights = np.float32([0.5, 0.5, 0])
    nanguard.enable()
    hint = failure(jax.jit(lambda w: jnp.log(w)), weights).report.hint
    assert "EXCLUDE" not in hint
    monkeypatch.setenv(*re.search(r'(NANGUARD_ALLOW_INF)="(.*)"', hint).groups())
    nanguard.enable()
    step = jax.jit(lambda w: jnp.log(w))
    assert step(weights)[2] == -np.inf
    assert failure(step, -weights).report.cause == "outside_domain"


@pytest.mark.parametrize(
    "fn", [jnp.exp, lambda x: jnp.log(nn.softmax(x))], ids=["overflow", "underflow"]
)
def test_allow_inf_is_not_offered_for_an_accident(fn):
    assert "allow_inf" not in nanguard.diagnose(jax.jit(fn), GOOD * 99).hint


def test_nothing_is_offered_to_silence_a_loss_or_state():
    nanguard.enable()
    loss, train = jax.jit(lambda x: jnp.log(x).sum()), jax.jit(training.step)
    simulate = jax.jit(lambda x: jnp.log(x))
    loss(GOOD)
    state, _ = train(training.new_state(), training.batch(0))
    errors = [
        failure(loss, BAD),
        failure(train, state, training.batch(1, poisoned=True)),
        failure(simulate, simulate(GOOD / 2)),
    ]
    assert not [error for error in errors if "NANGUARD_" in error.report.hint]


@pytest.mark.parametrize(
    "x",
    [BAD, np.float32([[1, 1], [-1, 1], [-1, 1], [-1, 1]])],
    ids=["no batch", "most rows"],
)
def test_batch_rows_are_mentioned_only_if_a_few_are_to_blame(x):
    assert not nanguard.diagnose(jax.jit(lambda x: jnp.log(x).sum()), x).what_ifs


def test_a_zero_in_a_captured_array_is_not_placed_on_the_line_that_reads_it():
    weights = jnp.array([0.5, 0.0])
    report = nanguard.diagnose(jax.jit(lambda x: x * jnp.log(weights)), 1.0)
    assert "The 0 is in the captured array weights, at [1]." in report.hint
