"""distilgpt2 in plain JAX, with its published weights. The other GPT-2 examples share it."""

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

MODEL = "distilbert/distilgpt2"
LAYERS, HEADS, END_OF_TEXT = 6, 12, 50256


def load_weights(dtype=jnp.float32):
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    names = [name for name in stored if not name.endswith(".attn.bias")]  # a stored causal mask
    return {
        name.removeprefix("transformer."): jnp.asarray(stored.pop(name), dtype) for name in names
    }


def left_padded_batch(texts):
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    rows = [list(encoder.encode(text).ids) for text in texts]
    length = max(map(len, rows))
    return {
        "tokens": np.int32([[END_OF_TEXT] * (length - len(row)) + row for row in rows]),
        "is_real": np.array([[False] * (length - len(row)) + [True] * len(row) for row in rows]),
    }


def layer_norm(x, scale, bias):
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = (centred**2).mean(axis=-1, keepdims=True)
    return centred * jax.lax.rsqrt(variance + 1e-5) * scale + bias


def attention(qkv, visible, mask_value):
    q, k, v = (x.reshape(*x.shape[:2], HEADS, -1) for x in jnp.split(qkv, 3, axis=-1))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q * q.shape[-1] ** -0.5, k)
    weights = jax.nn.softmax(jnp.where(visible, scores, mask_value))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(*qkv.shape[:2], -1)


def last_hidden_state(weights, batch, mask_value=-jnp.inf, norm=layer_norm):
    def dense(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def normalise(x, name):
        return norm(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    tokens, is_real = batch["tokens"], batch["is_real"]
    positions = jnp.maximum(jnp.cumsum(is_real, axis=1) - 1, 0)
    visible = jnp.tri(tokens.shape[1], dtype=bool) & is_real[:, None, None, :]
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][positions]
    for block in (f"h.{layer}" for layer in range(LAYERS)):
        with jax.named_scope(block):
            qkv = dense(normalise(x, f"{block}.ln_1"), f"{block}.attn.c_attn")
            x += dense(attention(qkv, visible, mask_value), f"{block}.attn.c_proj")
            hidden = jax.nn.gelu(dense(normalise(x, f"{block}.ln_2"), f"{block}.mlp.c_fc"))
            x += dense(hidden, f"{block}.mlp.c_proj")
    return x


def loss(weights, batch, mask_value=-jnp.inf, norm=layer_norm):
    """The mean cross-entropy of each real token after the first."""
    tokens, is_real = batch["tokens"], batch["is_real"]
    x = last_hidden_state(weights, batch, mask_value, norm)
    x = norm(x, weights["ln_f.weight"], weights["ln_f.bias"])
    logits = jnp.einsum("btd,vd->btv", x, weights["wte.weight"])
    log_probabilities = jax.nn.log_softmax(logits[:, :-1].astype(jnp.float32))
    picked = jnp.take_along_axis(log_probabilities, tokens[:, 1:, None], axis=-1)[..., 0]
    return -jnp.mean(picked, where=is_real[:, :-1])
