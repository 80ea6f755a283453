"""Explicit sharding with `reshard`, inner `jit`s, and the user's own derivative rules.

Q, K and V are one matrix, RoPE works on adjacent pairs, and the loss is written out by hand.
"""

import functools

import jax
import jax.numpy as jnp

from tests.fuse.styles import common
from tests.fuse.styles.common import HEAD, HEADS, HIDDEN, VOCABULARY, WIDTH, gain, matrix

MESH = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
ROWS = jax.P("data")


@jax.custom_jvp
def activation(x):
    return x * jax.nn.sigmoid(1.702 * x)


activation.defjvps(lambda dx, _, x: dx * jax.nn.sigmoid(x))  # Not the true derivative.


@jax.custom_vjp
def attention(q, k, v):
    return common.attend(q, k, v)


attention.defvjp(lambda *a: jax.vjp(common.attend, *a), lambda pullback, dy: pullback(0.5 * dy))


@jax.jit
def norm(x, weight):
    wide = x.astype(jnp.float32)
    scale = (jnp.einsum("btd,btd->bt", wide, wide) / WIDTH + 1e-5) ** -0.5
    return jax.reshard(wide * scale[..., None], ROWS).astype(x.dtype) * weight.astype(x.dtype)


@jax.jit
def linear(x, w):
    return jnp.einsum("btd,df->btf", x, w.astype(x.dtype), out_sharding=ROWS)


def rope(x):
    pairs = x.reshape(*x.shape[:2], HEADS, -1, 2).astype(jnp.float32)
    a, b, phases = pairs[..., 0], pairs[..., 1], common.angles()[:, None]
    cos, sin = jnp.cos(phases), jnp.sin(phases)
    rotated = jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=-1)
    return rotated.reshape(*x.shape[:2], HEADS, HEAD).astype(x.dtype)


def loss(dtype, p, tokens, labels):
    x = p["embed"].at[tokens].get(out_sharding=ROWS).astype(dtype)
    q, k, v = jnp.split(linear(norm(x, p["attention_norm"]), p["qkv"]), 3, axis=-1)
    attended = attention(rope(q), rope(k), v.reshape(*x.shape[:2], HEADS, HEAD))
    x += jax.reshard(linear(attended.reshape(*x.shape[:2], -1), p["out"]), ROWS)
    both = linear(norm(x, p["mlp_norm"]), p["gate_up"])
    x += linear(jax.reshard(activation(both[..., :HIDDEN]), ROWS) * both[..., HIDDEN:], p["down"])
    logits = linear(norm(x, p["norm"]), p["head"]).astype(jnp.float32)
    logits -= jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    picked = jnp.take_along_axis(logits, labels[..., None], axis=-1).squeeze(-1)
    return (jnp.log(jnp.exp(logits).sum(-1)) - picked).mean()


def build(dtype):
    params = {
        "qkv": matrix(WIDTH, 3 * HEADS * HEAD),
        "out": matrix(HEADS * HEAD, WIDTH),
        "gate_up": matrix(WIDTH, 2 * HIDDEN),
        "down": matrix(HIDDEN, WIDTH),
        "embed": matrix(VOCABULARY, WIDTH),
        "head": matrix(WIDTH, VOCABULARY),
    }
    args = params, common.text(), common.text(seed=1)
    params, *batch = jax.device_put(args, jax.NamedSharding(MESH, ROWS))
    params |= {name: gain(WIDTH) for name in ("attention_norm", "mlp_norm", "norm")}
    return functools.partial(loss, dtype), (params, *batch)
