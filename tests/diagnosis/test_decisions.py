"""A bad value that steers the step, an integer that wraps, and a value that a library writes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import ode
from jax.scipy import stats

import nanguard
from tests.diagnosis import oracle
from tests.helpers import BAD, GOOD, assert_blames_culprit, failure, named

pytestmark = pytest.mark.slow

TABLE = np.float32([1, 2, -np.inf, 4])


def _halvings(error, most=99):
    """Counts the turns of a loop that runs until its error is small."""
    return lax.while_loop(
        lambda c: (c[0] < most) & (c[1] > 1e-3), lambda c: (c[0] + 1, c[1] / 2), (0.0, error)
    )[0]


STEERED = {
    "where": lambda y: jnp.where(y.sum() > -9, 1.0, -jnp.inf),
    "sentinel": lambda y: jnp.where(jnp.isfinite(y), y, -jnp.inf),
    "cond": lambda y: lax.cond(y.sum() > -9, lambda: 1.0, lambda: jnp.inf),
    "cond that computes": lambda y: lax.cond(y.sum() > -9, jnp.exp, jnp.sqrt, -GOOD),
    "argmin": lambda y: jnp.asarray(TABLE)[jnp.argmin(y)],
    "argsort": lambda y: jnp.asarray(TABLE)[jnp.argsort(y)][-1:],
    "top k": lambda y: jnp.asarray(TABLE)[lax.top_k(jnp.abs(y), 1)[1]],
    "index, then log": lambda y: jnp.log(jnp.float32([1, 2, 0, 4])[jnp.argmin(y)]),
    "where, then log": lambda y: jnp.log(jnp.where(y > -9, 1.0, 0.0) * 2),
    "mask, then divide": lambda y: 1 / (y > -9).astype(y.dtype),
    "any": lambda y: jnp.where(jnp.isnan(y).any(), jnp.nan, 1.0),
    "loop ends early": lambda y: lax.while_loop(
        lambda c: c[0] < 9, lambda c: (c[0] + 1, 1.0), (y.sum(), jnp.inf)
    )[1],
    "loop runs on": lambda y: lax.while_loop(
        lambda c: ~(y.sum() > 0) & (c[0] < 50), lambda c: (c[0] + 1, c[1] * 99), (0, 1.0)
    )[1],
    "loop never starts, then divide": lambda y: 1 / _halvings(y.sum() + 9),
    "loop never starts, by an array": lambda y: (
        1
        / lax.while_loop(
            lambda c: jnp.abs(c[1]).max() > 1e-3, lambda c: (c[0] + 1, c[1] / 2), (0, y + 9)
        )[0]
    ),
    "loop never starts, by its constant": lambda y: jnp.log(
        lax.while_loop(lambda c: c < y.sum() + 9, lambda c: c + 5, -1.0)
    ),
}


@pytest.mark.parametrize("use", STEERED.values(), ids=STEERED)
def test_a_nan_that_chose_the_bad_output_is_the_origin(use):
    def step(x):
        y = jnp.log(x)  # culprit
        return use(y)

    assert nanguard.diagnose(jax.jit(step), GOOD) is None
    report = nanguard.diagnose(jax.jit(step), BAD)
    assert_blames_culprit(report, primitive="log", kind="nan", index=(2,))
    assert "allow_inf" not in report.hint
    oracle.check(report, step, BAD)


@pytest.mark.parametrize("rate", [-1.0, 1.0], ids=["at once", "in its first step"])
def test_a_nan_that_stops_a_solver_is_the_origin_of_the_solvers_own_division(rate):
    def slope(y, t, rate):
        return jnp.sqrt(rate - jnp.where(t > 0.02, 2, 0)) * y  # culprit

    def step(rate):
        return ode.odeint(slope, jnp.ones(2), jnp.arange(2.0), rate, rtol=0.01)

    assert nanguard.diagnose(jax.jit(step), 3.0) is None
    report = nanguard.diagnose(jax.jit(step), rate)
    assert_blames_culprit(report, primitive="sqrt")
    assert report.cause == "outside_domain"


def test_a_nan_that_stops_a_solver_is_the_origin_of_its_bad_gradient():
    def slope(y, t, rate):
        return jnp.log(rate) * y  # culprit

    def loss(rate):
        return ode.odeint(slope, jnp.ones(2), jnp.arange(2.0), rate)[-1].sum()

    report = nanguard.diagnose(jax.jit(jax.grad(loss)), jnp.array([2.0, -1.0]))
    assert_blames_culprit(report, primitive="log", index=(1,))
    assert report.cause == "outside_domain"


def test_a_solvers_own_division_is_no_derivative_of_its_other_lines():
    def loss(rate):  # the NaN is written, so the solver's division is the first to be computed
        return ode.odeint(lambda y, t, k: k * y * jnp.nan, 1.0, jnp.arange(2.0), rate)[-1]

    assert nanguard.diagnose(jax.jit(jax.grad(loss)), 2.0).cause != "singular_derivative"


def test_a_nan_that_is_made_in_a_loops_first_test_is_the_origin():
    def is_far(x, a):
        return jnp.abs(x - jnp.sqrt(a)) > 0.3  # culprit

    def step(a):
        return 1 / lax.while_loop(lambda x: is_far(x, a), lambda x: x + 0.5, 0.0)

    assert nanguard.diagnose(jax.jit(step), 4.0) is None
    report = nanguard.diagnose(jax.jit(step), -4.0)
    assert_blames_culprit(report, primitive="sqrt", values=(-4.0,))
    assert report.cause == "outside_domain"


FINISHED = {
    "its count ended it as well": lambda y: _halvings(y.sum(), most=0),
    "it had computed the value": lambda y: lax.while_loop(
        lambda c: c[1] > 0, lambda c: (c[0] - 1, y.sum()), (1.0, 1.0)
    )[0],
    "it would not have touched the value": lambda y: lax.while_loop(
        lambda c: c[1] > 1, lambda c: (c[0].at[1].add(1), c[1] / 2), (jnp.zeros(2), y.sum())
    )[0][0],
    "it would only have doubled it": lambda y: lax.while_loop(
        lambda c: c[1] > 1, lambda c: (c[0] * 2, c[1] / 2), (0.0, y.sum())
    )[0],
    "the NaN is written": lambda y: _halvings(jnp.nan),
    "its test does not read it": lambda y: lax.while_loop(
        lambda c: c[0] > 1, lambda c: (c[0] - 1, c[1] * 2), (0.0, y)
    )[0],
}


@pytest.mark.parametrize("loop", FINISHED.values(), ids=FINISHED)
def test_a_nan_in_a_loop_that_did_its_work_stays_innocent(loop):
    def step(x):
        count = loop(jnp.log(x))
        return 1 / count  # culprit

    assert_blames_culprit(nanguard.diagnose(jax.jit(step), BAD), primitive="div")


def test_a_nan_that_picks_an_inf_argument_is_not_offered_allow_inf():
    report = nanguard.diagnose(jax.jit(lambda x, p: p[jnp.argmin(jnp.log(x))]), BAD, TABLE)
    assert (report.origin.primitive, "allow_inf" in report.hint) == ("log", False)


def test_of_a_complex_result_the_real_part_is_followed():
    report = nanguard.diagnose(jax.jit(lambda z, k: (z / k).real), np.complex64([12]), np.zeros(1))
    assert "0 / 0" not in report.hint


INNOCENT = {
    "replaced": lambda y, fault: jnp.where(jnp.isnan(y), 0, y) + fault,
    "replaced with the fault": lambda y, fault: jnp.where(jnp.isnan(y), fault, y),
    "masked out as well": lambda y, fault: jnp.where((BAD > 0) & (y > -9), y, fault),
    "chose a finite value": lambda y, fault: jnp.where(y > 0, 1.0, 2.0) * fault,
}


@pytest.mark.parametrize("use", INNOCENT.values(), ids=INNOCENT)
def test_a_nan_that_is_handled_stays_innocent(use):
    def step(x):
        y = jnp.log(x)
        fault = jnp.sqrt(-x * x)  # culprit
        return use(y, fault)

    assert_blames_culprit(nanguard.diagnose(jax.jit(step), BAD))


def test_the_switch_stops_at_an_inf_that_a_nan_chose_and_not_at_padding(events):
    nanguard.enable()
    sentinel = jax.jit(lambda x: STEERED["sentinel"](jnp.log(x)))
    padded = jax.jit(lambda x: jnp.logaddexp(*jnp.where(x > 0, x, -jnp.inf)[2:3].repeat(2)))
    density = jax.jit(lambda x: stats.uniform.logpdf(x, 0, 5))
    assert failure(sentinel, BAD).report.origin.primitive == "log"
    assert padded(BAD) == density(BAD)[2] == -np.inf
    assert [event["kind"] for event in named(events, "warning")] == ["inf_allowed"] * 2


def test_the_switch_stops_at_an_inf_that_a_loop_computed_with():
    nanguard.enable()
    doubled = jax.jit(lambda x: lax.scan(lambda c, _: (c * 2, None), x, length=2)[0])
    kept = jax.jit(lambda x: lax.scan(lambda c, _: (jnp.maximum(c, TABLE), None), x, length=2)[0])
    assert kept(TABLE)[2] == -np.inf
    assert failure(doubled, TABLE).report.cause == "bad_input"


def test_an_inf_that_a_library_returns_is_born_in_its_call():
    def step(x):
        density = stats.expon.logpdf(x)  # culprit
        return density - density.mean()

    report = nanguard.diagnose(jax.jit(step), BAD)
    assert_blames_culprit(report, kind="inf", index=(2,))
    assert report.cause == "library_gave_up"
    assert "-3 < 0 is true" in report.hint
    assert report.origin.inside.file.endswith("expon.py")


WRAPS = {
    "squares of samples": (lambda x: x * x, lambda y: jnp.sqrt(y.mean()), np.int16([200, 210])),
    "narrowing cast": (lambda x: x.astype(jnp.int8), lambda y: 1 / y, np.int32([256, 3])),
    "count": (lambda x: lax.reduce_sum(x, (0,)), jnp.log, np.int8([100, 100])),
    "flat index": (lambda x: x * 2**30, lambda y: jnp.take(GOOD, y), np.int32([3, 0])),
}


@pytest.mark.parametrize("name", WRAPS)
def test_an_integer_that_wraps_is_the_origin(name):
    wrap, use, x = WRAPS[name]

    def step(x):
        return use(wrap(x))

    report = nanguard.diagnose(jax.jit(step), x)
    assert report.cause == "integer_overflow"
    assert report.origin.result.dtype.startswith("int")
    oracle.check(report, step, x)


def test_a_wrap_that_a_hash_means_is_no_origin():
    def step(x):
        bucket = (x * 65536 * 65536 + 7) % 7
        return jnp.log(bucket)  # culprit

    report = nanguard.diagnose(jax.jit(step), np.int32([3]))
    assert_blames_culprit(report)
    assert report.cause == "pole"


@pytest.mark.parametrize(
    ("harmless", "x"),
    [
        (lambda x: jnp.log(1 - jnp.tanh(x).astype(jnp.float32)), jnp.full(4, 5, jnp.bfloat16)),
        (lambda x: jnp.log(jnp.exp(x)), np.float32([100, 1])),
    ],
    ids=["excess precision", "rewritten"],
)
def test_a_line_that_fails_only_op_by_op_is_not_blamed(harmless, x):
    @jax.jit
    def step(x, variance):
        first = harmless(x).sum()
        return first + lax.rsqrt(variance).sum()  # culprit

    if np.isfinite(harmless(x)).all() or not np.isfinite(step(x, GOOD)):
        pytest.skip("this compiler rounds as op-by-op execution does")
    report = nanguard.diagnose(step, x, 0 * GOOD)
    assert_blames_culprit(report)
    assert (report.verdict, report.cause) == ("computed", "pole")


def settle(x):
    start = jnp.sqrt(x)  # culprit
    return lax.while_loop(lambda c: ~jnp.all(c < 1e-3), lambda c: 0.5 * c, start)


def settle_by_flag(x):
    def halve(carry):
        smaller = jnp.sqrt(carry[0]) ** 2 / 2  # culprit
        return smaller, (smaller < 1e-3).all()

    return lax.while_loop(lambda carry: ~carry[1], halve, (x, False))[0]


@pytest.mark.parametrize("loop", [settle, settle_by_flag, lambda x: jax.vmap(settle)(x[:, None])])
def test_a_loop_that_a_nan_keeps_running_ends_with_a_report(loop):
    watched = nanguard.watch(jax.jit(loop), at="ops")
    np.testing.assert_array_equal(watched(GOOD), loop(GOOD))
    assert_blames_culprit(failure(watched, BAD).report, primitive="sqrt")
    assert not nanguard.audit(loop, GOOD).endless_loops
    audit = nanguard.audit(loop, BAD)
    assert audit.lines[0].source.endswith("# culprit")
    assert "kept the loop at test_decisions.py" in str(audit)


def test_a_long_loop_that_only_carries_a_nan_runs_to_its_end():
    def step(x):
        return lax.while_loop(lambda c: c[0] < 3000, lambda c: (c[0] + 1, c[1]), (0, jnp.log(x)))

    assert nanguard.watch(jax.jit(step), at="ops", on_error="warn")(BAD)[0] == 3000
    assert not nanguard.audit(step, BAD).endless_loops


def test_the_trail_names_the_operation_that_makes_nan_in_a_later_iteration():
    def model(layers, x):
        return lax.scan(lambda x, w: ((x @ w) * 300, None), x, layers)[0].astype(jnp.float32).mean()

    args = jnp.tile(jnp.float16([[1, 1], [-1, 1]]), (5, 1, 1)), jnp.float16([[1, 2]])
    report = nanguard.diagnose(jax.jit(model), *args)
    assert [step.primitive for step in report.trail if step.kind == "nan"][:1] == ["dot_general"]
    oracle.check(report, model, *args)
