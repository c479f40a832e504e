"""Samplers under the switch, whose first gradient is taken outside any jit."""

import blackjax
import jax
import jax.numpy as jnp
import numpyro
import pytest

import nanguard
from tests.helpers import assert_blames_culprit, failure, named


def density(w):
    return -jnp.linalg.norm(w)  # culprit


def model():
    numpyro.factor(
        "prior", density(numpyro.sample("w", numpyro.distributions.Normal().expand([2])))
    )


def sample(model, start=None):
    kernel = numpyro.infer.HMC(model, num_steps=3, trajectory_length=None, adapt_mass_matrix=False)
    chain = numpyro.infer.MCMC(kernel, num_warmup=30, num_samples=10)
    chain.run(jax.random.key(0), init_params=start)
    return chain.get_samples()


@pytest.mark.parametrize(
    "start",
    [lambda w: blackjax.hmc.init(w, density), lambda w: sample(model, {"w": w})],
    ids=["blackjax", "numpyro"],
)
def test_a_nan_in_the_first_gradient_is_blamed_on_the_density(start):
    nanguard.enable()
    report = failure(start, jnp.zeros(2)).report
    assert_blames_culprit(report, phase="backward")


def test_a_start_that_warm_up_discards_stops_no_chain(events, monkeypatch):
    def model():
        rate = numpyro.sample("rate", numpyro.distributions.Normal(10.0))
        numpyro.deterministic("log_rate", jnp.log(rate))

    for name in ("CI", "PYTEST_XDIST_WORKER"):  # with these, NumPyro runs the chain as one jit
        monkeypatch.delenv(name, raising=False)
    nanguard.enable()
    assert jnp.isfinite(sample(model, {"rate": jnp.array(-1.0)})["log_rate"]).all()
    assert "unchecked" in [event["kind"] for event in named(events, "warning")]
