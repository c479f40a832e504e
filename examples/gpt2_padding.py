"""Left padding and a -inf mask: a padding position can see nothing, so its softmax is NaN.

Run with `python -m examples.gpt2_padding`. It downloads distilgpt2 (353 MB).
"""

import jax
import jax.numpy as jnp

import nanguard
from examples import gpt2

TEXTS = [
    "The run had been stable for nine days when the loss turned into something that was not a "
    "number, and nobody on the team could say which of the many layers was to blame.",
    "A short prompt.",
]


@jax.jit
def gradient_step(weights, batch):
    return jax.value_and_grad(gpt2.loss)(weights, batch)


def main():
    weights, batch = gpt2.load_weights(), gpt2.left_padded_batch(TEXTS)
    try:
        nanguard.watch(gradient_step)(weights, batch)
    except nanguard.NumericalInstabilityException as error:
        print(f"{type(error).__name__}: {error}\n")

    fixed = jax.jit(lambda *args: gpt2.loss(*args, mask_value=jnp.finfo(jnp.float32).min))
    print(f"With a finite mask, the loss is {nanguard.watch(fixed)(weights, batch):.3f}.")


if __name__ == "__main__":
    main()
