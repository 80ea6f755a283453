"""As Gemma: weights `[3, H, D, head]` and `[2, F, D]`, `1 + gain`, QK-norm and a soft cap.

Q is scaled after RoPE, the logits are sliced, and the mask is folded into the one-hot.
"""

import functools

import jax
import jax.numpy as jnp

from tests.fuse.styles import common
from tests.fuse.styles.common import HEAD, HEADS, HIDDEN, VOCABULARY, WIDTH, gain, matrix


def norm(x, scale):
    variance = jnp.mean(jnp.square(x), axis=-1, keepdims=True)
    return x * jax.lax.rsqrt(variance + 1e-6) * (1 + jnp.expand_dims(scale, range(x.ndim - 1)))


def rope(x, positions):
    phases = (positions[..., None] / 1e4 ** (2 * jnp.arange(HEAD // 2) / HEAD))[..., None, :]
    sin, cos = jnp.sin(phases), jnp.cos(phases)
    first, second = jnp.split(x, 2, axis=-1)
    out = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return out.astype(x.dtype)


def loss(dtype, params, tokens, mask):
    p = jax.tree.map(lambda x: x.astype(dtype), params)
    positions = jnp.cumsum(mask, axis=-1) - 1
    x = p["table"][(tokens,)] * jnp.sqrt(WIDTH).astype(dtype)
    q, k, v = jnp.einsum("BTD,SNDH->SBTNH", norm(x, p["attention_norm"]), p["qkv"])
    q = rope(norm(q, p["q_norm"]), positions) * HEAD**-0.5
    k = rope(norm(k, p["k_norm"]), positions)
    scores = jnp.tanh(jnp.einsum("BTNH,BSNH->BTNS", q, k) / 50) * 50
    scores = jnp.where(jnp.tri(tokens.shape[1], dtype=bool)[:, None], scores, -1e30)
    attended = jnp.einsum("BTNS,BSNH->BTNH", jax.nn.softmax(scores, axis=-1), v)
    x += jnp.einsum("BTNH,NHD->BTD", attended, p["out"])
    gates = jnp.einsum("...F,NHF->...NH", norm(x, p["mlp_norm"]), p["gating"])
    x += jnp.einsum("...H,HF->...F", jax.nn.gelu(gates[..., 0, :]) * gates[..., 1, :], p["linear"])

    logits = jnp.dot(norm(x, p["final_norm"]), p["table"].T)
    logits = (jnp.tanh(logits / 3.0) * 3.0)[:, :-1]
    one_hot = jax.nn.one_hot(tokens[:, 1:], VOCABULARY) * mask[:, 1:, None].astype(jnp.float32)
    return -jnp.sum(jax.nn.log_softmax(logits) * one_hot) / (jnp.sum(mask[:, 1:]) + 1e-8)


def build(dtype):
    params = {
        "table": matrix(VOCABULARY, WIDTH),
        "qkv": matrix(3, HEADS, WIDTH, HEAD),
        "out": matrix(HEADS, HEAD, WIDTH),
        "gating": matrix(2, HIDDEN, WIDTH),
        "linear": matrix(HIDDEN, WIDTH),
    }
    params |= {f"{name}_norm": gain(WIDTH, mean=0) for name in ("attention", "mlp", "final")}
    params |= {f"{name}_norm": gain(HEAD, mean=0) for name in "qk"}
    return functools.partial(loss, dtype), (params, common.text(), common.text(seed=1) % 4 > 0)
