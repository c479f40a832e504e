"""A small transformer meets corrupted batches and a burst of too high a learning rate.

It learns the Python language reference, which ships with Python, byte by byte. No step gives NaN,
so `optax.apply_if_finite` does not help. `spikes=` with `on_error="rollback"` does.
"""

import argparse
from pydoc_data.topics import topics

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import optax

import nanguard

STEPS, ROWS, TOKENS, WIDTH = 1500, 16, 32, 64
CORRUPTED, BURST = (300, 301, 550, 1200), range(850, 858)
TEXT = np.frombuffer(" ".join(" ".join(topics.values()).split()).encode(), np.uint8)
RATES = np.float32(optax.warmup_cosine_decay_schedule(0, 3e-3, 50, STEPS, 3e-4)(np.arange(STEPS)))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(256, WIDTH)(tokens) + nn.Embed(TOKENS, WIDTH)(jnp.arange(TOKENS))
        for _ in range(2):
            x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(WIDTH)(nn.relu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(256)(nn.LayerNorm()(x))


def loss_of(params, batch):
    logits = Transformer().apply(params, batch[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def passages(random, count):
    starts = random.integers(len(TEXT) - TOKENS, size=(count, 1))
    return np.int32(TEXT[starts + np.arange(TOKENS + 1)])


def train(optimizer, *, has_faults=True, guard=lambda step: step):
    """Gives each step's loss, and the loss at the end on other passages."""

    @guard
    @jax.jit
    def step(state, batch, rate):
        loss, grads = jax.value_and_grad(loss_of)(state[0], batch)
        updates, moments = optimizer.update(grads, state[1])
        return (jax.tree.map(lambda w, u: w - rate * u, state[0], updates), moments), loss

    random, losses = np.random.default_rng(0), []
    params = jax.jit(Transformer().init)(jax.random.key(0), np.zeros((1, TOKENS), np.int32))
    state = params, optimizer.init(params)
    for number, rate in enumerate(RATES.tolist()):
        batch = passages(random, ROWS)
        if has_faults and number in CORRUPTED:
            batch[: ROWS // 2] ^= 0xAA  # as if read with the wrong encoding
        state, loss = step(state, batch, rate * 500 if has_faults and number in BURST else rate)
        losses.append(loss)
    return np.array(losses), float(jax.jit(loss_of)(state[0], passages(random, 2048)))


def draw(runs, path):
    figure = matplotlib.figure.Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    styles = [("#999999", 3), ("#0072b2", 2), ("#56b4e9", 0.7), ("#d55e00", 0.7)]
    for (name, (losses, final)), (colour, width) in zip(runs.items(), styles, strict=True):
        axes.plot(losses, color=colour, linewidth=width, label=f"{name}: {final:.2f}")
    axes.set(yscale="log", xlabel="step", ylabel="training loss")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(title="loss at the end", frameon=False)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", default="blow-up.png", help="where to draw the curves")
    picture, adam = parser.parse_args().picture, optax.scale_by_adam()
    runs = {
        "no faults": train(adam, has_faults=False),
        "bare": train(adam),
        "apply_if_finite": train(optax.apply_if_finite(adam, 10)),
        "nanguard": train(adam, guard=nanguard.watch(spikes="return[1]", on_error="rollback")),
    }
    for name, (_, final) in runs.items():
        print(f"{name:16} {final:.3f}  ({final / runs['no faults'][1] - 1:+.1%})")
    draw(runs, picture)


if __name__ == "__main__":
    main()
