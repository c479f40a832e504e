import sys

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO

constraint = dist.constraints.real if "faulty" in sys.argv else dist.constraints.positive


def model(y):
    scale = jnp.sqrt(numpyro.param("variance", 1.0, constraint=constraint))  # culprit
    numpyro.sample("y", dist.Normal(0.0, scale), obs=y)


svi = SVI(model, lambda y: None, numpyro.optim.Adam(0.2), Trace_ELBO())
for progress_bar in (False, True):
    print(svi.run(jax.random.key(0), 40, jnp.zeros(5), progress_bar=progress_bar).params)
