import sys

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS


def model(y):
    mean = numpyro.sample("mean", dist.Normal(0.5, 1.0))
    # Proposals below -3 give NaN, and are rejected.
    numpyro.sample("y", dist.Normal(jnp.sqrt(mean + 3), 2.0), obs=y)
    shift = 0.0 if "faulty" in sys.argv else 3.0
    numpyro.deterministic("log_mean", jnp.log(mean + shift))  # culprit


mcmc = MCMC(NUTS(model), num_warmup=50, num_samples=50)
mcmc.run(jax.random.key(0), jnp.zeros(20))
print(mcmc.get_samples()["log_mean"].mean())
