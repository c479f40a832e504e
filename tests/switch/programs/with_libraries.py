"""Healthy programs whose libraries hold NaN or Inf on purpose."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import optax
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide


def solve(y0):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, args: -y),
        diffrax.Tsit5(),
        0,
        1,
        None,
        y0,
        saveat=diffrax.SaveAt(steps=True),
        stepsize_controller=diffrax.PIDController(rtol=1e-4, atol=1e-6),
        max_steps=16,
    )


for wrapped in (solve, jax.jit(solve), eqx.filter_jit(solve)):
    print(wrapped(jnp.ones(2)).ys[:, 0], wrapped(jnp.full(2, 3.0)).ts)


def model(data):
    scale = numpyro.sample("scale", dist.HalfNormal(1))
    numpyro.sample("data", dist.Normal(0, scale), obs=data)


key, data = jax.random.key(0), jnp.array([0.5, -1.0, 2.0])
mcmc = MCMC(NUTS(model), num_warmup=20, num_samples=5, progress_bar=False)
mcmc.run(key, data)
print(mcmc.get_samples())
svi = SVI(model, autoguide.AutoNormal(model), optax.adam(0.1), Trace_ELBO())
print(svi.run(key, 5, data, progress_bar=False).losses)
print(jax.jit(svi.update)(svi.init(key, data), data)[1])


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


lbfgs = optax.lbfgs()


@jax.jit
def minimise(x, state):
    value, grad = optax.value_and_grad_from_state(rosenbrock)(x, state=state)
    updates, state = lbfgs.update(grad, state, x, value=value, grad=grad, value_fn=rosenbrock)
    return optax.apply_updates(x, updates), state


x = jnp.zeros(4)
state = jax.jit(lbfgs.init)(x)
for _ in range(30):
    x, state = minimise(x, state)
print(x)
