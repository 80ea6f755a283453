"""As MaxText: the gain by an einsum, a `[D, 2, F]` weight, and a z-loss.

Names and constraints stand in every pattern, and the layers are a `scan` over a `checkpoint`.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from tests.fuse.styles import common
from tests.fuse.styles.common import HEAD, HEADS, HIDDEN, VOCABULARY, WIDTH, gain, matrix

MESH = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:1])
POLICY = jax.checkpoint_policies.save_only_these_names("query_proj", "value_proj", "mlpwi")


def marked(x, name):
    return checkpoint_name(
        lax.with_sharding_constraint(x, jax.NamedSharding(MESH, jax.P("data"))), name
    )


def norm(x, scale):
    wide = jnp.asarray(x, jnp.float32)
    mean2 = jnp.mean(lax.square(wide), axis=-1, keepdims=True)
    y = jnp.asarray(wide * lax.rsqrt(mean2 + 1e-5), x.dtype)
    return marked(jnp.einsum("i...k,...k->i...k", y, scale.astype(x.dtype)), "norm")


def dense(x, kernel, axes=1):
    contracted = tuple(range(x.ndim - axes, x.ndim)), tuple(range(axes))
    return lax.dot_general(x, kernel.astype(x.dtype), (contracted, ((), ())), precision="default")


def rope(x, positions):
    timescale = 1e4 ** (2 * jnp.arange(HEAD // 2) / HEAD)
    phases = positions[:, :, None, None] / timescale
    sin, cos = jnp.sin(phases).astype(x.dtype), jnp.cos(phases).astype(x.dtype)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate((first * cos - second * sin, second * cos + first * sin), axis=-1)


def layer(positions, x, p):
    h = norm(marked(x, "decoder_layer_input"), p["attention_norm"])
    qkv = dense(h, p["qkv"])
    q = marked(rope(qkv[:, :, 0], positions) / jnp.sqrt(HEAD).astype(x.dtype), "query_proj")
    k = rope(marked(qkv[:, :, 1], "key_proj"), positions)
    attended = common.attend(q, k, marked(qkv[:, :, 2], "value_proj"), scale=1.0)
    x += marked(dense(attended, p["out"], axes=2), "out_proj")
    both = marked(dense(norm(x, p["mlp_norm"]), p["wi"]), "mlpwi")
    h = jax.nn.silu(both[:, :, 0].astype(jnp.float32)) * both[:, :, 1]
    return marked(marked(dense(marked(h.astype(x.dtype), "h"), p["wo"]), "mlpwo") + x, "x"), None


def loss(dtype, params, tokens, labels, segments):
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    step = jax.checkpoint(functools.partial(layer, positions), policy=POLICY, prevent_cse=False)
    x, _ = lax.scan(step, params["embedding"].astype(dtype)[tokens], params["layers"])
    logits = marked(dense(norm(x, params["norm"]), params["head"]), "logits").astype(jnp.float32)
    log_z = jax.scipy.special.logsumexp(logits, axis=-1, keepdims=True)
    losses = -jnp.sum(jax.nn.one_hot(labels, VOCABULARY) * (logits - log_z), axis=-1)
    losses += 1e-2 * lax.square(jnp.squeeze(log_z, axis=-1))
    return jnp.sum(marked(losses, "losses") * (segments != 0)) / (jnp.sum(segments != 0) + 1e-8)


def build(dtype):
    layers = {
        "attention_norm": gain(2, WIDTH),
        "qkv": matrix(2, WIDTH, 3, HEADS, HEAD),
        "out": matrix(2, HEADS, HEAD, WIDTH),
        "mlp_norm": gain(2, WIDTH),
        "wi": matrix(2, WIDTH, 2, HIDDEN),
        "wo": matrix(2, HIDDEN, WIDTH),
    }
    params = {"embedding": matrix(VOCABULARY, WIDTH), "head": matrix(WIDTH, VOCABULARY)}
    params |= {"layers": layers, "norm": gain(WIDTH)}
    batch = common.text(), common.text(seed=1), common.text(seed=2) % 3
    return functools.partial(loss, dtype), (params, *batch)
