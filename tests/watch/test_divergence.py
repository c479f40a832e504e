import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard
from nanguard._runs import trends
from tests.helpers import assert_blames_culprit, assert_same_bits, failure, named
from tests.watch import runs

pytestmark = pytest.mark.slow

routes = pytest.mark.parametrize("route", runs.ROUTES)
FOR_EVER = range(100, 999)


@routes
@pytest.mark.parametrize("lag", [0, 2])
def test_a_runaway_leads_the_report_and_a_state_from_before_it_is_kept(route, lag):
    step = runs.watched(route, lag=lag, keep_stable=True)
    error = failure(runs.train, step, 999, hot=FOR_EVER)
    report, (number, (args, kwargs)) = error.report, error.stable
    assert (report.cause, report.onset) == ("divergence", 101)
    assert_blames_culprit(report)
    values = report.history["return[1]"]["values"]
    assert f"was {values[100]:.4g} before step 101, and {values[-2]:.4g} by" in report.hint
    assert str(report).index("divergence") < str(report).index("Symptom")
    assert report.growth[0].input.startswith("state[")
    assert (number, kwargs) == (64, {})
    assert_same_bits(args, (runs.train(jax.jit(runs.step), 64), runs.batch(64), runs.CALM))
    assert nanguard.Report.from_dict(report.to_dict()) == report
    assert pickle.loads(pickle.dumps(error)).stable is None


@pytest.mark.parametrize(("onset", "number"), [(0, 0), (3, 0), (30, 16), (62, 32), (1100, 1088)])
def test_the_stable_state_is_the_latest_from_before_the_onset(onset, number):
    step = nanguard.watch(jax.jit(runs.step), keep_stable=True)
    error = failure(runs.train, step, 2000, hot=range(onset, 2000))
    assert error.stable[1][0][0]["count"] == error.stable[0] == number


def test_there_is_no_stable_state_unless_one_was_kept_before_the_failure():
    assert failure(runs.train, nanguard.watch(runs.step), 99, hot=range(99)).stable is None
    assert failure(nanguard.watch(jnp.log, keep_stable=True), -1.0).stable is None


def test_the_stable_state_goes_in_the_bundle_if_it_fits(tmp_path, monkeypatch):
    def crash(folder, size):
        step = nanguard.watch(
            jax.jit(lambda w: (w * 1e4, w[0])), keep_stable=True, bundle_dir=folder
        )

        def train(w):
            while True:
                w, _ = step(w)

        failure(train, jnp.ones(size))
        return nanguard.load_bundle(*folder.iterdir())

    monkeypatch.setenv("NANGUARD_BUNDLE_LIMIT_MB", "1")
    assert_same_bits(crash(tmp_path / "small", 2).stable, (0, ((jnp.ones(2),), {})))
    large = crash(tmp_path / "large", 150_000)
    assert large.stable is None and large.inputs is not None


def test_an_outlier_is_no_divergence_even_while_the_loss_rises():
    step = nanguard.watch(jax.jit(runs.step))
    report = failure(runs.train, step, 99, hot=[50, 51], scaled={53: [5]}, by=1e25).report
    assert (report.cause, report.onset, report.growth[0].input) == ("overflow", None, "batch['x']")
    assert "an outlier" in report.hint and "at [5, " in report.hint


def test_a_bias_that_starts_at_zero_is_not_growing_until_it_runs_away():
    step = nanguard.watch(jax.jit(runs.step), history=200)
    runs.train(step, 60)
    assert [series["growing_since"] for series in step.history.values()] == [None] * 3
    step = nanguard.watch(jax.jit(runs.step), history=200)
    report = failure(runs.train, step, 999, hot=FOR_EVER).report
    assert 100 <= report.history["return[0]['bias']"]["growing_since"] <= 103
    assert "First to leave their trend: return[0]" in report.hint


def test_the_loss_is_quoted_and_not_a_weight_that_ran_away_before_it():
    step = nanguard.watch(jax.jit(lambda s: (jax.tree.map(lambda w: 9 * w, s), 1e6 + s["w"] ** 2)))

    def train(state):
        while True:
            state, _ = step(state)

    report = failure(train, {"bias": jnp.ones(1), "w": jnp.ones(())}).report
    assert report.hint.startswith("return[1] was") and "return[0]['bias']" not in report.history


def test_a_total_that_grows_by_itself_is_no_divergence():
    step, total = nanguard.watch(jax.jit(lambda total, x: total + jnp.exp(x))), 0.0
    for _ in range(300):
        total = step(total, 1.0)
    assert failure(step, total, 100.0).report.cause == "overflow"


NOISE = np.exp(np.random.default_rng(0).normal(0, 0.3, 600))
T = np.arange(600)
SERIES = {
    "noise": (NOISE**4, None),
    "a square from zero": (T**2.0, None),
    "a new dataset": (np.where(T < 300, 1, 3) * NOISE, None),
    "a hump that is over": (np.where(abs(T - 300) < 9, 1e9, 1) * NOISE, None),
    "fast": (np.exp(3 * (T - 590).clip(0)) * NOISE, (589, 592)),
    "slow": (np.exp(0.05 * (T - 400).clip(0)) * NOISE, (400, 430)),
    "after a long fall": (np.exp(-T / 50 + (T - 580).clip(0)) * NOISE, (579, 583)),
    "after a new dataset": (np.where(T < 300, 1, 3) * np.exp((T - 580).clip(0)), (580, 582)),
    "a jump that stays": (np.where(T < 500, 1, 1e20) * NOISE, (500, 500)),
    "downwards": (-np.exp((T - 580).clip(0)), None),
    "a fall through zero": (1 - T / 100 + NOISE / 50, None),
    "up from below zero": (np.exp((T - 580).clip(0)) - 5 - NOISE, (582, 584)),
    "from sign to sign": ((-3.0) ** (T - 580).clip(0) * NOISE, (580, 583)),
    "a higher level that has settled": (np.where(T < 450, 1, 300) * NOISE, None),
}


@pytest.mark.parametrize(("values", "bounds"), SERIES.values(), ids=SERIES)
def test_the_onset_is_where_a_series_leaves_its_own_trend(values, bounds):
    found = trends.onset(values)
    assert found is None if bounds is None else bounds[0] <= found <= bounds[1]


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f])
def test_the_last_thousand_values_are_kept_and_fewer_are_logged(wrap, events):
    step = nanguard.watch(
        wrap(lambda i, x: {"loss": -x, "all": x * np.ones(2)}), step=lambda i, x: 2 * i
    )
    for i in range(1100):
        step(i, np.float32(i))
    assert list(step.history) == ["return['loss']"]
    series = step.history["return['loss']"]
    assert (series["steps"], series["values"]) == (
        [*range(200, 2200, 2)],
        [*range(-100, -1100, -1)],
    )
    report = failure(step, 1100, np.float32("nan")).report
    assert report.history["return['loss']"]["values"][-2:] == [-1099, "nan"]
    assert len(named(events, "failure")[0]["history"]["return['loss']"]["values"]) == 100


def test_with_history_all_series_share_their_steps_and_no_value_is_lost():
    step = nanguard.watch(jax.jit(runs.step), history=4)
    runs.train(step, 10)
    assert {tuple(series["steps"]) for series in step.history.values()} == {(6, 7, 8, 9)}
    assert step.history["return[1]"]["earlier"]["steps"] == [0, 1, 2, 3, 4, 5]


def test_scalars_of_any_type_and_of_pmap_are_kept():
    with jax.enable_x64():
        step = nanguard.watch(jax.jit(lambda x: (x * 1e200, x.astype(jnp.bfloat16), x * 1j)))
        step(2.0)
    assert [series["values"] for series in step.history.values()] == [[2e200], [2]]
    step = nanguard.watch(jax.pmap(lambda x: jax.lax.pmean(x, "i"), "i"))
    step(jnp.arange(4.0))
    assert step.history["return"]["values"] == [1.5]


def amplified(x, w):
    with jax.named_scope("deep"):
        y = jax.lax.scan(lambda y, _: (y * w, None), x, length=2)[0]
    return y**10


@pytest.mark.parametrize(
    ("fn", "arguments", "first", "said"),
    [
        (amplified, (2.0, 90.0), (None, "scan", "deep"), "took in nothing above 90"),
        (lambda w, x: w - (w @ x) ** 2, ([1, 1e25], [1, 1]), ("w", None, ""), "holding 1e+25 at"),
        (lambda x: (jnp.exp(x) + 1) ** 2, ([1, 60],), (None, "exp", ""), "took 60 to 1.142e+26"),
    ],
)
def test_growth_leads_back_to_where_values_were_first_large(fn, arguments, first, said):
    arrays = [
        jnp.float32(x).reshape(-1, *[1] * (i and np.ndim(x))) for i, x in enumerate(arguments)
    ]
    report = nanguard.diagnose(jax.jit(fn), *arrays)
    stage = report.growth[0]
    assert (report.cause, stage.input, stage.primitive, stage.scope) == ("overflow", *first)
    assert said in report.hint


def _with_a_logged_schedule(state, x):
    beta = jnp.minimum(1e-4 * 1.2 ** jnp.maximum(state["count"] - 40, 0), 1.0)
    total = state["total"] + jnp.exp(x).sum()
    return {"total": total * 0.5, "count": state["count"] + 1}, {"beta": beta, "loss": total}


def _until_an_overflow(step):
    state = {"total": jnp.full((), 4.0), "count": jnp.zeros((), int)}
    for number in range(81):
        state, _ = step(state, jnp.full(4, 99.0 * (number == 80)))
    return state


@pytest.mark.parametrize("history", [0, 100])
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "plain"])
def test_a_schedule_that_is_only_logged_is_no_divergence(wrap, history):
    step = nanguard.watch(wrap(_with_a_logged_schedule), history=history)
    report = failure(_until_an_overflow, step).report
    assert (report.cause, report.onset) == ("overflow", None)


def test_a_schedule_that_is_only_logged_does_not_make_a_rollback_go_further_back():
    step = nanguard.watch(jax.jit(_with_a_logged_schedule), on_error="rollback")
    assert _until_an_overflow(step)["count"] == 80


def test_a_rate_that_is_passed_in_and_logged_is_no_divergence():
    step = nanguard.watch(jax.jit(lambda w, x, rate: (w - rate * jnp.exp(x), {"rate": rate})))

    def train(w):
        for number in range(81):
            w, _ = step(w, jnp.full(2, 99.0 * (number == 80)), 1e-9 * 1.2**number)

    assert failure(train, jnp.ones(2)).report.cause == "overflow"


def test_a_runaway_counts_also_if_it_reaches_the_bad_result_only_through_later_calls():
    def step(w, average, rate):
        return w * rate, (average + w) / 2, {"loss": w @ w, "metric": jnp.exp(average)}

    def train(step, w, average):
        for number in range(400):
            w, average, _ = step(w, average, 1.1 if number >= 100 else 1.0)

    watched = nanguard.watch(jax.jit(step), keep_stable=True)
    error = failure(train, watched, jnp.ones(2), jnp.ones(2))
    assert error.report.cause == "divergence"
    assert error.stable[0] <= 100


@pytest.mark.parametrize("keep_stable", [False, True])
@pytest.mark.parametrize("route", ["donating", "plain"])
def test_a_loss_that_rises_with_its_data_is_no_divergence(route, keep_stable):
    def train(step, state):
        for number in range(400):
            batch = runs.batch(number)
            batch["x"] *= 2.0 ** max(number - 100, 0)
            state, _ = step(state, batch, runs.CALM * (number < 100))

    error = failure(train, runs.watched(route, keep_stable=keep_stable), runs.new_state())
    assert error.report.history["return[1]"]["growing_since"] == 101
    assert (error.report.cause, error.report.onset) == ("overflow", None)
    assert not keep_stable or error.stable[0] == 128


def test_a_rise_that_cannot_be_tested_is_told_as_that():
    def train(step, w):
        for number in range(400):
            w, _ = step(w, jnp.ones(2) * (3 if number > 99 else 1))

    step = nanguard.watch(jax.jit(lambda w, x: (w * x[0], w @ w)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nanguard._runs.snapshots._MOST_BATCH_BYTES", 4)
        report = failure(train, step, jnp.ones(3)).report
    assert (report.cause, report.onset) == ("overflow", None)
    assert "could not be tested: a batch of this size is kept only with keep_stable" in report.hint


def drift(w, x, push):
    return w * push, {"loss": jnp.mean(w**2) * (1 + jnp.mean(x) / 10)}


def drifting(step, push, steps):
    """From step 700 the loss grows slowly, and then the weights are ruined at once."""
    w = jnp.ones(3)
    for number in range(702 + steps):
        factor = 1.0 if number < 700 else push if number < 700 + steps else 1e30
        w, _ = step(w, runs.batch(number)["x"], factor)
    return w


@pytest.mark.parametrize(("push", "steps"), [(1.002, 3000), (1.015, 400)])
def test_a_slow_rise_is_warned_of_and_a_state_from_just_before_it_is_kept(push, steps, events):
    step = nanguard.watch(jax.jit(drift), spikes="loss", keep_stable=True)
    error = failure(drifting, step, push, steps)
    (warning,) = named(events, "warning")
    assert (warning["kind"], warning["leaf"]) == ("rising", "return[1]['loss']")
    assert 8 < push ** (2 * (warning["step"] - 700)) < 32
    assert error.report.cause == "divergence"
    assert abs(error.stable[0] - 700) < 64
    assert error.stable[1][0][0][0] < 1.1


@pytest.mark.parametrize(
    ("steps", "back_to"), [(200, 896), (400, 640)], ids=["far", "absurdly far"]
)
def test_a_rollback_undoes_a_slow_rise_at_once_only_if_that_went_absurdly_far(
    steps, back_to, events
):
    drifting(nanguard.watch(jax.jit(drift), spikes="loss", on_error="rollback"), 1.015, steps)
    assert [event["to_step"] for event in named(events, "rolled_back")] == [back_to]


def test_a_slow_rise_is_undone_when_the_short_way_back_has_not_helped(events):
    def step(w, x, push):
        new, metrics = drift(w, x, push)
        return new, metrics["loss"] + jnp.sqrt(20 - w[0]) * 0

    step, w = nanguard.watch(jax.jit(step), on_error="rollback"), jnp.ones(3)
    for number in range(960):
        w, _ = step(w, runs.batch(number)["x"], 1.015 if number >= 700 else 1.0)
    assert [event["to_step"] for event in named(events, "rolled_back")][:2] == [896, 512]


def test_a_rate_that_is_passed_as_an_array_is_not_taken_for_state():
    step = nanguard.watch(jax.jit(lambda state, x, rate: runs.step(state, x, rate)))
    as_array = lambda state, x, rate: step(state, x, jnp.float32(rate))  # noqa: E731
    assert failure(runs.train, as_array, 999, hot=FOR_EVER).report.cause == "divergence"


def test_a_norm_that_grows_from_zero_does_not_make_a_nan_batch_cost_more_than_its_step():
    def step(state, batch, rate):
        new, loss = runs.step(state, batch, rate)
        return new, {"fit": 1 / (1 + loss), "norm": jnp.sum(state["w"] ** 2)}

    watched = nanguard.watch(jax.jit(step), on_error="rollback", diagnose_timeout=0)
    assert runs.train(watched, 15, scaled={10: [0]}, by=np.nan)["count"] == 14
