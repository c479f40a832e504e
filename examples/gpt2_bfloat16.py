"""`audit` says how wrong distilgpt2 is in bfloat16, and what widening a few lines would give.

Run with `python -m examples.gpt2_bfloat16`. It downloads distilgpt2 (353 MB).
"""

import jax
import jax.numpy as jnp

import nanguard
from examples import gpt2
from examples.gpt2_float16 import TEXTS


def probabilities(weights, batch):
    x = gpt2.last_hidden_state(weights, batch, mask_value=-1e4)
    x = gpt2.layer_norm(x, weights["ln_f.weight"], weights["ln_f.bias"])
    logits = x @ weights["wte.weight"].T
    return jax.nn.softmax(logits)


def widened_by_hand(weights, batch):
    x = gpt2.last_hidden_state(weights, batch, mask_value=-1e4)
    x = gpt2.layer_norm(x, weights["ln_f.weight"], weights["ln_f.bias"])
    logits = x.astype(jnp.float32) @ weights["wte.weight"].T
    return jax.nn.softmax(logits).astype(jnp.bfloat16)


def main():
    weights, batch = gpt2.load_weights(jnp.bfloat16), gpt2.left_padded_batch(TEXTS)
    print(audit := nanguard.audit(jax.jit(probabilities), weights, batch), end="\n\n")
    for line in audit.widen:
        print("Widen:", line.source)

    true = probabilities(jax.tree.map(jnp.float32, weights), batch)
    found = widened_by_hand(weights, batch)
    print(f"As it is: {audit.errors['return']:.2%}")
    print(f"Promised: {audit.errors_if_widened['return']:.2%}")
    print(f"By hand:  {jnp.linalg.norm(found - true) / jnp.linalg.norm(true):.2%}")


if __name__ == "__main__":
    main()
