"""Weights on the left, so features come first. RoPE is interleaved, and the gain comes first.

Two axes are contracted in reverse order, the gate's weight is `[2, D, F]`, and a checkpoint holds
the MLP alone.
"""

import functools

import jax
import jax.numpy as jnp

from tests.fuse.styles import common
from tests.fuse.styles.common import HEAD, HEADS, HIDDEN, VOCABULARY, WIDTH, gain, matrix


def norm(x, weight):
    wide = x.astype(jnp.float32)
    rms = jnp.sqrt(1e-6 + jnp.sum(wide**2, axis=0) / len(x))
    return (weight[:, None, None] * wide / rms).astype(x.dtype)


def rope(x):
    """`x` is `[heads, head, batch, length]`."""
    phases = common.angles().T[:, None]
    even, odd = x[:, ::2], x[:, 1::2]
    pairs = [
        even * jnp.cos(phases) - odd * jnp.sin(phases),
        even * jnp.sin(phases) + odd * jnp.cos(phases),
    ]
    return jnp.stack(pairs, axis=2).reshape(x.shape).astype(x.dtype)


@jax.checkpoint
def mlp(p, h):
    gate, up = jnp.tensordot(p["gate_up"], h, (1, 0))
    return jnp.tensordot(p["down"], up * jax.nn.silu(gate), 1)


def loss(dtype, params, tokens, labels):
    p = jax.tree.map(lambda x: x.astype(dtype), params)
    x = p["embed"][:, tokens]
    h = norm(x, p["attention_norm"])
    q, k, v = (jnp.tensordot(p[name], h, 1) for name in "qkv")
    attended = common.attend(*(a.transpose(2, 3, 0, 1) for a in (rope(q), rope(k), v)))
    x += jnp.tensordot(p["out"], attended, ((2, 1), (2, 3)))
    x += mlp(p, norm(x, p["mlp_norm"]))
    logits = jnp.tensordot(p["head"], norm(x, p["norm"]), 1, preferred_element_type=jnp.float32)
    picked = jnp.take_along_axis(logits, labels[None], axis=0)[0]
    return jax.nn.logsumexp(logits, axis=0) - picked


def build(dtype):
    params = {name: matrix(HEADS, HEAD, WIDTH) for name in "qkv"}
    params |= {name: gain(WIDTH) for name in ("attention_norm", "mlp_norm", "norm")}
    params |= {
        "embed": matrix(WIDTH, VOCABULARY),
        "out": matrix(WIDTH, HEAD, HEADS),
        "gate_up": matrix(2, WIDTH, HIDDEN),
        "down": matrix(WIDTH, HIDDEN),
        "head": matrix(VOCABULARY, WIDTH),
    }
    return functools.partial(loss, dtype), (params, common.text(), common.text(seed=1))
