import functools

import diffrax
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from numpyro.infer import SVI, Trace_ELBO

import nanguard
from tests import training
from tests.helpers import assert_blames_culprit, assert_same_bits, failure, named

ADAM = optax.adam(1e-2)


def log_energy(hidden):
    return jnp.log(jnp.sum(hidden * hidden, axis=-1))  # culprit


def linen():
    class Encoder(nn.Module):
        @nn.compact
        def __call__(self, x):
            return log_energy(nn.Dense(3, use_bias=False)(x))

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return Encoder(name="encoder")(x)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, x):
        grads = jax.grad(lambda p: jnp.mean(state.apply_fn({"params": p}, x) ** 2))(state.params)
        return state.apply_gradients(grads=grads)

    params = Model().init(jax.random.key(0), jnp.ones((1, 4)))["params"]
    state = TrainState.create(apply_fn=Model().apply, params=params, tx=ADAM)
    return step, state, lambda step, state, x: step(state, x), lambda state: state.params


class NnxModel(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(4, 3, use_bias=False, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return log_energy(self.linear(x))


def flax_nnx(**settings):
    @nnx.jit(**settings)
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(x) ** 2))(model))

    def advance(step, state, x):
        assert step(*state, x) is None
        return state

    model = NnxModel()
    state = model, nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    return step, state, advance, lambda state: state[0].linear.kernel[...]


class EquinoxModel(eqx.Module):
    linear: eqx.nn.Linear
    activation: object

    @jax.named_scope("EquinoxModel")
    def __call__(self, x):
        return log_energy(self.activation(self.linear(x)))


def equinox(**settings):
    @eqx.filter_jit(**settings)
    def step(model, opt, x, label):
        grads = eqx.filter_grad(lambda model: jnp.mean(jax.vmap(model)(x) ** 2))(model)
        updates, opt = ADAM.update(grads, opt)
        return eqx.apply_updates(model, updates), opt

    model = EquinoxModel(eqx.nn.Linear(4, 3, use_bias=False, key=jax.random.key(0)), jnp.tanh)
    state = model, ADAM.init(eqx.filter(model, eqx.is_array))
    return step, state, lambda step, s, x: step(*s, x, "text"), lambda s: s[0].linear.weight


def descend(w, x):
    return w - 0.01 * jax.grad(lambda w: jnp.mean(log_energy(x @ w) ** 2))(w)


def refs():
    @jax.jit
    def step(weights, x):
        weights[...] = descend(weights[...], x)

    def advance(step, weights, x):
        step(weights, x)
        return weights

    return step, jax.new_ref(jnp.eye(4)), advance, lambda weights: weights[...]


def pmap(**settings):
    def step(w, x):
        return jax.lax.pmean(descend(w, x), "devices")

    def advance(step, w, x):
        return step(w, x.reshape(4, 2, 4))

    return jax.pmap(step, "devices", **settings), jnp.stack([jnp.eye(4)] * 4), advance, lambda w: w


def svi():
    def model(x):
        mean = numpyro.sample("mean", dist.Normal(0, 1))
        numpyro.sample("seen", dist.Normal(mean, 1, validate_args=False), obs=log_energy(x))

    def guide(x):
        numpyro.sample("mean", dist.Normal(numpyro.param("centre", 0.0), 0.1))

    svi = SVI(model, guide, numpyro.optim.Adam(0.1), Trace_ELBO())
    state = svi.init(jax.random.key(0), jnp.ones((8, 4)))
    return jax.jit(svi.update), state, lambda step, state, x: step(state, x)[0], svi.get_params


# How to build each, a leaf that its report must name, and its origin's scope.
FRAMEWORKS = {
    "linen": (linen, "return.params['encoder']['Dense_0']['kernel']", "Model/encoder"),
    "nnx": (flax_nnx, "model.linear.kernel", "NnxModel"),
    "nnx donated": (lambda: flax_nnx(donate_argnums=(0, 1)), "model.linear.kernel", "NnxModel"),
    "equinox": (equinox, "return[0].linear.weight", "EquinoxModel"),
    "equinox donated": (lambda: equinox(donate="all"), "return[0].linear.weight", "EquinoxModel"),
    "refs": (refs, "weights", ""),
    "pmap": (pmap, "return", ""),
    "pmap donated": (lambda: pmap(donate_argnums=0), "return", ""),
    "numpyro": (svi, "return[1]", ""),
}


def train(build, wrap, numbers, poisoned=()):
    step, state, advance, parameters = build()
    step = wrap(step)
    for number in numbers:
        state = advance(step, state, jnp.asarray(training.batch(number, number in poisoned)["x"]))
    return parameters(state)


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_watched_training_ends_with_the_same_parameters(name):
    build = FRAMEWORKS[name][0]
    assert_same_bits(train(build, nanguard.watch, range(20)), train(build, lambda f: f, range(20)))


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_planted_fault_is_blamed_in_the_frameworks_own_words(name):
    build, leaf, scope = FRAMEWORKS[name]
    error = failure(train, build, nanguard.watch, range(9), {5})
    assert_blames_culprit(error.report, scope=scope)
    assert error.report.step == 5
    assert leaf in [array.path for array in error.report.arrays]
    assert nanguard.check_finite(error.inputs)


@pytest.mark.parametrize("name", [name for name in FRAMEWORKS if name != "numpyro"])
@pytest.mark.parametrize("lag", [0, 2])
def test_skip_leaves_out_the_bad_step(name, lag):
    build = FRAMEWORKS[name][0]
    skipped = train(build, nanguard.watch(on_error="skip", lag=lag), range(6), {2})
    assert_same_bits(skipped, train(build, lambda f: f, [0, 1, 3, 4, 5]))


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.parametrize("name", ["nnx", "nnx donated", "refs"])
def test_live_objects_hold_the_last_good_state_when_the_exception_leaves(name, lag):
    step, state, advance, parameters = built = FRAMEWORKS[name][0]()
    failure(train, lambda: built, nanguard.watch(lag=lag), range(9), {5})
    assert_same_bits(parameters(state), train(FRAMEWORKS[name][0], lambda f: f, range(5)))
    assert nanguard.check_finite(advance(step, state, training.batch(0)["x"])) is state


def test_skip_with_nnx_metrics_and_dropout():
    @nanguard.watch(on_error="skip")
    @nnx.jit
    def step(dropout, metric, x):
        metric.update(values=(loss := dropout(log_energy(x)).sum() + log_energy(x).sum()))
        return loss

    dropout, metric = nnx.Dropout(0.1, rngs=nnx.Rngs(0)), nnx.metrics.Average()
    losses = [step(dropout, metric, training.batch(n, poisoned=n == 1)["x"]) for n in range(3)]
    assert not np.isfinite(losses[1])
    assert metric.compute() == pytest.approx((losses[0] + losses[2]) / 2)
    assert dropout.rngs.count[...] == 3


def test_a_captured_ref_is_checked():
    total = jax.new_ref(jnp.zeros(8))

    @nanguard.watch
    @jax.jit
    def step(x):
        total[...] += log_energy(x)

    step(training.batch(0)["x"])
    assert_blames_culprit(failure(step, training.batch(0, poisoned=True)["x"]).report)


def test_a_diffrax_solve_may_pad_with_inf():
    def field(t, y, floor):
        return -jnp.sqrt(y - floor)  # culprit

    @jax.jit
    def solve(floor):
        settings = {"saveat": diffrax.SaveAt(steps=True), "max_steps": 16, "args": floor}
        return diffrax.diffeqsolve(
            diffrax.ODETerm(field), diffrax.Euler(), 0, 1, 0.125, jnp.ones(2), **settings
        ).ys

    assert "allow_inf=['return']" in failure(nanguard.watch(solve), -9.0 + 8.9).report.hint
    watched = nanguard.watch(solve, allow_inf=True)
    assert np.isinf(watched(-0.1)).any()
    assert_same_bits(watched(-0.1), solve(-0.1))
    assert_blames_culprit(failure(watched, 0.9).report)


def test_a_healthy_transformer_with_an_inf_mask_passes_at_every_operation():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            scores = nn.Dense(8)(nn.LayerNorm()(x)) @ x.T
            scores = scores + jnp.where(jnp.tri(4, dtype=bool), 0, -jnp.inf)
            weights = jax.nn.softmax(scores)
            return (weights @ x).sum() + jax.scipy.special.xlogy(x * 0, jnp.ones(8)).sum()

    x = jax.random.normal(jax.random.key(0), (4, 8))
    params = Block().init(jax.random.key(1), x)
    bare = jax.jit(jax.value_and_grad(Block().apply))
    np.testing.assert_allclose(
        nanguard.watch(bare, at="ops")(params, x)[0], bare(params, x)[0], 1e-6
    )


@pytest.mark.parametrize(
    ("name", "drop"),
    [
        ("nnx", lambda patch: patch.setattr("nanguard._frameworks.Nnx.jit_attribute", "gone")),
        ("equinox", lambda patch: patch.setattr("nanguard._frameworks.Equinox.jit_attribute", "x")),
        ("equinox donated", lambda patch: patch.delattr("equinox._compile_utils.hashable_combine")),
    ],
)
def test_a_private_name_that_a_framework_drops(name, drop, monkeypatch, events, as_released):
    build, leaf, _ = FRAMEWORKS[name]
    drop(monkeypatch)
    report = failure(train, build, nanguard.watch(name=name), range(6), {4}).report
    assert_blames_culprit(report)
    assert (report.step, leaf in [array.path for array in report.arrays]) == (4, True)
    assert [event["kind"] for event in named(events, "warning")] == ["not_fused"]


def test_at_on_a_plain_nnx_step_updates_the_model():
    def plain(step):
        return nanguard.watch(step.__wrapped__, at="ops")

    expected = train(flax_nnx, lambda step: step.__wrapped__, range(3))
    np.testing.assert_allclose(train(flax_nnx, plain, range(3)), expected, rtol=1e-5)
    assert_blames_culprit(failure(train, flax_nnx, plain, range(3), {2}).report)


@pytest.mark.parametrize("name", ["nnx", "nnx donated", "equinox donated"])
def test_diagnose_neither_updates_nor_donates_a_model(name):
    step, state, advance, parameters = FRAMEWORKS[name][0]()
    before, reports = np.array(parameters(state)), []
    for poisoned in (False, True):
        x = jnp.asarray(training.batch(0, poisoned)["x"])
        advance(lambda *args: reports.append(nanguard.diagnose(step, *args)), state, x)
    assert reports[0] is None
    assert_blames_culprit(reports[1])
    assert_same_bits(parameters(state), before)
