"""`audit` names, from float32 alone, the layers of flan-t5-small that overflow float16.

Run with `python -m examples.t5_float16`. It downloads flan-t5-small (308 MB).
"""

import jax
import jax.numpy as jnp

import nanguard
from examples import t5

PROMPT, ANSWER = "Translate English to German: The house is wonderful.", "Das Haus ist wunderbar."


def layers_that_overflow(weights, prompt, answer):
    """Runs each layer in float16, on its float32 input: or the first Inf would spread."""
    names = (f"weights['{x}'][{i}]" for x in ("encoder", "decoder") for i in range(t5.LAYERS))
    block, found = jax.jit(t5.block), []

    def in_both(*arguments):
        name, half = next(names), jax.tree.map(lambda x: x.astype(jnp.float16), arguments)
        if not jnp.isfinite(block(*half)).all():
            found.append(name)
        return block(*arguments)

    t5.logits(weights, prompt, answer, in_both)
    return sorted(found)


def main():
    weights, prompt, answer = t5.load_weights(), t5.tokens_of(PROMPT), t5.tokens_of(ANSWER)
    step = jax.jit(t5.logits)
    right = step(weights, prompt, answer).argmax(-1) == answer
    print(f"In float32 it predicts {right.sum()} of the answer's {right.size} tokens.\n")

    print(audit := nanguard.audit(step, weights, prompt, answer))
    predicted = {line.layer for line in audit.lines if "float16" in line.would_overflow}
    print("\nPredicted:", *sorted(map(str, predicted)))
    print("Measured:", *layers_that_overflow(weights, prompt, answer))

    half = jax.tree.map(lambda x: x.astype(jnp.float16), weights)
    origin = nanguard.diagnose(step, half, prompt, answer).origin
    print(f"The whole model in float16 first fails in {origin.layer}: {origin.source}")


if __name__ == "__main__":
    main()
