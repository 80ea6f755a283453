"""As a port from PyTorch: `x @ w.T`, heads first, and `rotate_half` with doubled 16-bit tables.

The gain comes after the cast. Labels are shifted, and -100 is ignored.
"""

import functools

import jax
import jax.numpy as jnp

from tests.fuse.styles import common
from tests.fuse.styles.common import HEAD, HEADS, HIDDEN, VOCABULARY, WIDTH, gain, matrix


def norm(x, weight):
    variance = jnp.power(x.astype(jnp.float32), 2).mean(-1, keepdims=True)
    return weight * (x / jnp.sqrt(variance + 1e-6)).astype(x.dtype)


def rotate_half(x):
    return jnp.concatenate((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), axis=-1)


def layer(p, x, cos, sin):
    batch, length, _ = x.shape
    h = norm(x, p["input_layernorm"])
    q, k, v = (
        (h @ p[name].T).reshape(batch, length, -1, HEAD).transpose(0, 2, 1, 3) for name in "qkv"
    )
    q, k = q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin
    k, v = jnp.repeat(k, HEADS, axis=1), jnp.repeat(v, HEADS, axis=1)
    scores = q @ k.swapaxes(-1, -2) / HEAD**0.5 + jnp.triu(jnp.full((length, length), -1e9), 1)
    attended = jax.nn.softmax(scores.astype(jnp.float32)).astype(x.dtype) @ v
    x = x + attended.transpose(0, 2, 1, 3).reshape(batch, length, -1) @ p["o"].T
    h = norm(x, p["post_attention_layernorm"])
    gate = h @ p["gate"].T
    return x + (gate * jax.nn.sigmoid(gate) * (h @ p["up"].T)) @ p["down"].T


def loss(dtype, params, tokens, labels):
    p = jax.tree.map(lambda x: x.astype(dtype), params)
    phases = jnp.concatenate([common.angles()] * 2, axis=-1)
    x = jnp.take(p["embed"], tokens, axis=0)
    for one in p["layers"]:
        x = layer(one, x, jnp.cos(phases).astype(dtype), jnp.sin(phases).astype(dtype))
    logits = (norm(x, p["norm"]) @ p["lm_head"].T).astype(jnp.float32)
    logits, labels = logits[:, :-1].reshape(-1, VOCABULARY), labels[:, 1:].reshape(-1)
    counts = labels != -100
    picked = jnp.take_along_axis(jax.nn.log_softmax(logits), (labels * counts)[:, None], axis=-1)
    return -jnp.where(counts, picked[:, 0], 0.0).sum() / counts.sum()


def build(dtype):
    def one_layer():
        shapes = {"q": HEADS * HEAD, "k": HEAD, "v": HEAD, "gate": HIDDEN, "up": HIDDEN}
        p = {name: matrix(size, WIDTH) for name, size in shapes.items()}
        p |= {"o": matrix(WIDTH, HEADS * HEAD), "down": matrix(WIDTH, HIDDEN)}
        return p | {"input_layernorm": gain(WIDTH), "post_attention_layernorm": gain(WIDTH)}

    params = {name: matrix(VOCABULARY, WIDTH) for name in ("embed", "lm_head")}
    params |= {"layers": [one_layer()], "norm": gain(WIDTH)}
    labels = common.text().at[0, :3].set(-100)
    return functools.partial(loss, dtype), (params, common.text(), labels)
