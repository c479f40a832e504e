"""One quick case for each cause, and for each kind of sentence. The oracle checks them all."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import nanguard
from tests.diagnosis import oracle

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")


def diagnosed(fn, *args):
    args = [np.float32(x) if isinstance(x, list) else x for x in args]
    report = nanguard.diagnose(jax.jit(fn), *args)
    oracle.check(report, fn, *args)
    return report


def masked_log(x):
    return jax.grad(lambda x: jnp.where(x > 0, jnp.log(x), 0).sum())(x)


def heat(u, dt, length=200):
    def advance(u, _):
        return (u := u + dt * (jnp.roll(u, 1) - 2 * u + jnp.roll(u, -1))), u.max()

    return lax.scan(advance, u, length=length)


SPIKE = np.float32(np.arange(16) == 3)
CAUSES = {
    "bad_input": (lambda x: x * 2, [1, np.nan], "older than this call"),
    "bad_constant": (lambda x: jnp.where(x > 0, x, jnp.nan), [1, -1], "NaN is a constant at"),
    "outside_domain": (lambda x: jnp.sqrt(x - 3), [1, 4], "1 - 3 = -2"),
    "pole": (lambda x: jnp.log(nn.softmax(x)), [0, 150], "underflow on the same line"),
    "singular_derivative": (lambda x: jax.grad(jnp.linalg.norm)(x), [0, 0], "derivative of sqrt"),
    "masked_gradient": (masked_log, [0, 2], "The `where` at"),
    "mask": (lambda x: nn.softmax(jnp.where(x > 5, x, -jnp.inf)), [1, 2], "-Inf is a constant"),
    "empty_reduction": (lambda x: jax.ops.segment_max(x, np.arange(2), 3), [1, 2], "no elements"),
    "overflow": (lambda x: jnp.exp(x * 50), [1, 2], "exp overflows float32"),
    "divergence": (lambda u: heat(u, 0.8), SPIKE, "factor of 2.2 in each"),
    "integer_overflow": (lambda n: jnp.sqrt(n * 40000), np.int32([70000]), "does not fit int32"),
    "index_out_of_range": (lambda i: jnp.take(jnp.ones(4), i), np.int32([4]), "The index 4"),
    "singular_matrix": (lambda a: jnp.linalg.cholesky(a), [[1, 2], [2, 1]], "from -1 to 3"),
    "library_gave_up": (lambda x: x.std(ddof=1), [1], "no more elements than `ddof`"),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_each_cause(cause):
    fn, x, words = CAUSES[cause]
    report = diagnosed(fn, x)
    assert (report.cause, words in report.hint) == (cause, True), str(report)


def unit(x):
    return jnp.linalg.norm(jnp.tanh(x[0]) * x / x[0])


def brightness(a):
    difference = (a[0] - a[1]).astype(jnp.float32)
    return jnp.log(1 - jnp.linalg.norm(difference) / 100)


def attend(keep):
    return nn.softmax(jnp.ones_like(keep) + (1 - keep) * -1e9)


def scaled_loss(w):
    return jax.grad(lambda w: 65536.0 * ((w * 4).astype(jnp.float32) ** 2).mean())(w)


def gain(target):
    centred = target - target.mean()
    return centred.sum() / (centred**2).sum()


@pytest.mark.parametrize(
    ("fn", "x", "said", "unsaid"),
    [
        (lambda x: jnp.arctanh(unit(x)), [12, 0], "tanh(12) = 1", ""),
        (lambda x: 1 / (1 - unit(x)), [12, 0], "tanh(12) = 1", ""),
        (lambda x: jnp.arctanh(jnp.tanh(x).astype(jnp.bfloat16)), [4], "tanh(4) = 0.9993", ""),
        (lambda x: jnp.arctanh(x[1] + 0 * jnp.tanh(x[0])), [12, 1], "infinite at 1", "limit"),
        (brightness, np.uint8([[3, 9], [5, 7]]), "about -2, does not fit uint8", ""),
        (lambda a: jnp.log(brightness(a) - 1e3), np.uint8([[5, 9], [3, 7]]), "", "uint8"),
        (lambda a: jnp.exp((a[0] - a[1]) + 100.0), np.uint8([3, 5]), "exp overflows", "wrapped"),
        (lambda x: 1 / x.sum(), [1, -1], "arises on", "sum of zeros"),
        (lambda x: jnp.log(jnp.exp(-x * x) / 2.5), [20], "`jnp.log(jnp.exp(x))` as `x`", "softmax"),
        (lambda x: jnp.log(1 + jnp.tanh(x)), [-20], "tanh(-20) = -1", "softplus"),
        (lambda x: jnp.log(1 - jnp.tanh(x)), [20], "tanh(20) = 1", "softplus"),
        (lambda x: jnp.log(nn.sigmoid(x + 1) - nn.sigmoid(x)), [30], "logistic", "softplus"),
        (
            lambda k: jnp.exp(1.0 * jax.random.randint(k, (9,), 100, 200)),
            jax.random.key(0),
            "",
            "mul at",
        ),
        (lambda x: x.sum(), np.full(4096, 20, np.float16), "`sum`, on float16[4096]", "a scale"),
        (lambda x: jnp.i0(x), [1, 148], "`i0`, on 148", "74"),
        (lambda x: jnp.arccos(x), [2], "", "your call"),
        (gain, [0, 0], "the argument target at [0]", "cancellation"),
        (lambda x: 1 / (x[0] - x[1]), [2, 2], "equal numbers", "cancellation"),
        (lambda x: lax.expm1(x), [200], "x came in holding 200", "before"),
        (attend, np.float16([1, 0]), "is -Inf in float16, as is any beyond", "written"),
        (scaled_loss, np.ones(2, np.float16), "lower the scale", "before the cast"),
    ],
)
def test_what_is_said_and_what_is_not(fn, x, said, unsaid):
    hint = diagnosed(fn, x).hint
    assert said in hint and not (unsaid and unsaid in hint), hint


def test_a_saturated_tanh_is_the_cause_also_if_only_the_compiled_step_fails():
    def step(x, count):
        return jnp.sqrt(1 - jnp.tanh(x) * count / 3)

    report = nanguard.diagnose(jax.jit(step), 20.0, np.int32(3))
    if report is None:
        pytest.skip("this backend does not fuse the multiply and the subtraction")
    assert (report.verdict, report.cause) == ("compiled_only", "outside_domain")


def test_an_allowed_inf_of_an_argument_is_not_called_a_constant():
    reports = []
    step = jax.jit(lambda bias, x: (x + bias) - (x + bias).max())
    nanguard.watch(step, allow_inf="bias", on_error=reports.append)(np.float32([-np.inf]), 1.0)
    assert "The -Inf came in with the argument bias at [0]." in reports[0].hint


def test_rows_are_the_batchs_only_if_nothing_else_could_be_the_batch():
    def density(weights, x):
        return (jnp.log(weights) * x[:, None]).sum()

    (what_if,) = diagnosed(density, [0, 0.5, 0.5], np.ones(8, np.float32)).what_ifs
    assert what_if.change.startswith("without row 0 of weights")


@pytest.mark.parametrize("precision", ["BF16_BF16_F32", "highest"])
def test_a_narrow_matmul_is_tried_at_the_highest_precision(precision):
    def distances(x, floor):
        squares = (x * x).sum(1)
        return jnp.sqrt(squares[:, None] + squares - 2 * x @ x.T + floor)

    x, is_narrow = np.random.default_rng(0).normal(2, size=(32, 3)), precision != "highest"
    with jax.default_matmul_precision(precision):  # the first is what a TPU does by default
        report = nanguard.diagnose(jax.jit(distances), np.float32(x), 1e-4 if is_narrow else -1.0)
    if report is None:
        pytest.skip("this version of XLA multiplies in float32 all the same")
    assert [x.finite for x in report.what_ifs if "precision" in x.change] == [True] * is_narrow
    assert ('precision="highest"' in report.hint) == is_narrow


# Loops


@pytest.mark.parametrize(
    ("dt", "words"), [(0.8, "the value stays within 1."), (2.0, "it makes the factor 3.")]
)
def test_a_time_step_is_shown_to_scale_the_growth(dt, words):
    report = diagnosed(lambda u, dt, gain: heat(u, dt)[0] * gain, SPIKE, dt, 3.0)
    assert f"dt scales that growth: halved, {words}" in report.hint
    assert "gain" not in report.hint
    assert report.rate == pytest.approx(4 * dt - 1, rel=0.02)


@pytest.mark.parametrize("kind", ["scan", "while"])
def test_the_onset_is_found_late_in_a_long_loop(kind):
    def advance(i, x):
        return x * jnp.where(i < 5000, 1.0, -3.0)

    def rollout(x, count):
        return lax.fori_loop(0, 9000 if kind == "scan" else count, advance, x)

    report = nanguard.diagnose(jax.jit(rollout), 1.0, 9000)
    assert (report.cause, report.onset, report.rate) == ("divergence", 5000, pytest.approx(3))
    assert "divergence, from loop iteration 5000" in str(report)
    assert nanguard.Report.from_dict(report.to_dict()) == report


def test_a_loop_is_blamed_for_an_overflow_after_it():
    report = diagnosed(lambda u: (heat(u, 0.8, 80)[0] ** 2).mean(), SPIKE)
    assert (report.cause, report.origin.iterations) == ("divergence", ())


@pytest.mark.parametrize(
    "advance",
    [lambda x, i: x + 0.1, lambda x, i: x + 1e-4 * i, lambda x, i: jnp.where(i == 900, 1e3, x)],
    ids=["steady", "a power", "one jump"],
)
def test_growth_that_is_not_geometric_is_no_divergence(advance):
    def rollout(x):
        return lax.scan(lambda x, i: (advance(x, i), jnp.exp(x)), x, jnp.arange(2000.0))

    assert nanguard.diagnose(jax.jit(rollout), 1e-3).cause == "overflow"


@pytest.mark.parametrize(
    "rollout",
    [
        lambda x: lax.fori_loop(0, 200, lambda i, c: c * 1.1 + (1e20 * (i == 150)) ** 2, x),
        lambda x: jnp.exp(lax.fori_loop(0, 30, lambda _, c: c + c * (1 - c / 1000) / 2, x)),
        lambda x: lax.fori_loop(0, 100, lambda _, c: (c[0] + 1, jnp.exp(c[0])), (x, x)),
    ],
    ids=["an outlier", "it levels off", "no feedback"],
)
def test_a_loop_whose_growth_is_not_at_fault_is_no_divergence(rollout):
    assert nanguard.diagnose(jax.jit(rollout), np.float32(0.01)).cause == "overflow"


@pytest.mark.parametrize(
    ("cause", "kind", "lie"),
    [
        ("outside_domain", "negative", {"operands": [1.0, 4.0]}),
        ("bad_input", "argument", {"index": (0,)}),
        ("pole", "underflow", {"line": 1}),
        ("singular_matrix", "eigenvalues", {"low": -2.0}),
        ("divergence", "unstable", {"sizes": (1.0, 1e9)}),
        ("library_gave_up", "call", {"given": ["float32[2]"]}),
    ],
)
def test_the_oracle_catches_a_false_fact(cause, kind, lie):
    fn, x, _ = CAUSES[cause]
    report = diagnosed(fn, x)
    facts = [(*x[:2], x[2] | lie) if x[1:2] == (kind,) else x for x in report._facts]
    with pytest.raises(AssertionError):
        oracle.check(dataclasses.replace(report, _facts=facts), fn, np.float32(x))
