import sys

import haiku as hk
import jax
import jax.numpy as jnp


def forward(x):
    logits = hk.Linear(3)(x)
    return -jnp.log(jax.nn.softmax(logits)).mean()  # culprit


net = hk.without_apply_rng(hk.transform(forward))
x = jnp.ones((4, 2))
params = net.init(jax.random.key(0), x)
for i in range(3):
    loss, grads = jax.value_and_grad(net.apply)(
        params, x * (1e4 if "faulty" in sys.argv else 1) ** i
    )
    params = jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)
    print(loss)
