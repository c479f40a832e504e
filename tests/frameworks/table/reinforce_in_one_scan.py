import sys

import jax
import jax.numpy as jnp

payoffs = jnp.array([1.0, 0.0, 0.5])
floor = 0.0 if "faulty" in sys.argv else 1e-3


def episode(logits, key):
    actions = jax.random.categorical(key, logits, shape=(8,))
    rewards = payoffs[actions]
    advantages = (rewards - rewards.mean()) / (rewards.std() + floor)  # culprit
    gradient = jax.grad(lambda x: (jax.nn.log_softmax(x)[actions] * advantages).mean())(logits)
    return logits + gradient, rewards.mean()


logits, returns = jax.lax.scan(episode, jnp.zeros(3), jax.random.split(jax.random.key(0), 60))
print(logits, returns[-1])
