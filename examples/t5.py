"""flan-t5-small in plain JAX, with its published weights."""

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

MODEL = "google/flan-t5-small"
LAYERS, HEADS, BUCKETS, MAX_DISTANCE, START = 8, 6, 32, 128, 0


def load_weights():
    """Each stack is a list of layers, so a layer is named as `weights['encoder'][3]`."""
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))

    def under(prefix):
        names = (name for name in stored if name.startswith(prefix) and "relative" not in name)
        return {x.removeprefix(prefix).removesuffix(".weight"): stored[x].T for x in names}

    weights = {"embedding": stored["shared.weight"], "head": stored["lm_head.weight"].T}
    for stack in ("encoder", "decoder"):
        positions = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        weights[stack] = [under(f"{stack}.block.{i}.layer.") for i in range(LAYERS)]
        weights[f"{stack} positions"] = stored[positions]
        weights[f"{stack} norm"] = stored[f"{stack}.final_layer_norm.weight"]
    return jax.tree.map(jnp.asarray, weights)


def tokens_of(text):
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return np.int32(list(encoder.encode(text).ids))


def position_bias(table, length, is_causal):
    """Near positions each have a bucket, and far ones share them on a log scale."""
    offsets = np.arange(length) - np.arange(length)[:, None]
    count = BUCKETS if is_causal else BUCKETS // 2
    near, distances = count // 2, np.abs(offsets)
    far = near + np.log(np.maximum(distances, near) / near) / np.log(MAX_DISTANCE / near) * near
    buckets = np.where(distances < near, distances, np.minimum(far.astype(int), count - 1))
    if not is_causal:
        return table[buckets + count * (offsets > 0)].transpose(2, 0, 1)
    return jnp.where(offsets <= 0, table[buckets].transpose(2, 0, 1), -jnp.inf)


def rms_norm(x, scale):
    variance = jnp.mean(x.astype(jnp.float32) ** 2, axis=-1, keepdims=True)
    return (x * jax.lax.rsqrt(variance + 1e-6)).astype(x.dtype) * scale


def attention(layer, name, x, context, bias):
    q = (x @ layer[f"{name}.q"]).reshape(len(x), HEADS, -1)
    k = (context @ layer[f"{name}.k"]).reshape(len(context), HEADS, -1)
    v = (context @ layer[f"{name}.v"]).reshape(len(context), HEADS, -1)
    weights = jax.nn.softmax(jnp.einsum("qhd,khd->hqk", q, k) + bias)
    return jnp.einsum("hqk,khd->qhd", weights, v).reshape(len(x), -1) @ layer[f"{name}.o"]


def block(layer, x, bias, encoded=None):
    normed = rms_norm(x, layer["0.layer_norm"])
    x = x + attention(layer, "0.SelfAttention", normed, normed, bias)
    if encoded is not None:
        x = x + attention(
            layer, "1.EncDecAttention", rms_norm(x, layer["1.layer_norm"]), encoded, 0
        )
    part = "1" if encoded is None else "2"
    normed = rms_norm(x, layer[f"{part}.layer_norm"])
    gate = jax.nn.gelu(normed @ layer[f"{part}.DenseReluDense.wi_0"])
    hidden = gate * (normed @ layer[f"{part}.DenseReluDense.wi_1"])
    return x + hidden @ layer[f"{part}.DenseReluDense.wo"]


def logits(weights, prompt, answer, block=block):
    """For each token of the answer, given those before it."""

    def stack(name, tokens, encoded=None):
        x = weights["embedding"][tokens]
        bias = position_bias(weights[f"{name} positions"], len(tokens), encoded is not None)
        for layer in weights[name]:
            x = block(layer, x, bias, encoded)
        return rms_norm(x, weights[f"{name} norm"])

    earlier = jnp.concatenate([jnp.array([START]), answer[:-1]])
    return stack("decoder", earlier, stack("encoder", prompt)) @ weights["head"]
