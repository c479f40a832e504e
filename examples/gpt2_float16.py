"""distilgpt2 in float16 returns only finite numbers, and a worse loss. `audit` finds out why.

Run with `python -m examples.gpt2_float16`. It downloads distilgpt2 (353 MB).
"""

import functools

import jax
import jax.numpy as jnp

import nanguard
from examples import gpt2

TEXTS = [
    "Thank you very much for your help.",
    "Once upon a time there was a little girl.",
    "I think that we should go home now.",
    "According to the report, prices rose again.",
    "Los Angeles is in California.",
]
loss = functools.partial(gpt2.loss, mask_value=jnp.finfo(jnp.float16).min)


def layer_norm_in_float32(x, scale, bias):
    return gpt2.layer_norm(x.astype(jnp.float32), scale, bias).astype(x.dtype)


def main():
    batch, step = gpt2.left_padded_batch(TEXTS), jax.jit(loss)
    print(f"float32 loss: {step(gpt2.load_weights(), batch):.3f}")
    weights = gpt2.load_weights(jnp.float16)
    print(f"float16 loss: {step(weights, batch):.3f}\n")

    print(nanguard.audit(step, weights, batch))

    fixed = jax.jit(functools.partial(loss, norm=layer_norm_in_float32))
    print(f"\nfloat16 loss, with that line in float32: {fixed(weights, batch):.3f}")


if __name__ == "__main__":
    main()
