"""A Llama in plain `jax.numpy`: the reference for tests and the baseline for benchmarks.

It uses none of the fused ops, and is written to be fast under XLA: one GEMM for Q, K and V, one
for gate and up, cuDNN attention where that can run, and Optax's cross-entropy. It takes the
parameters of `Llama`, `nnx.to_pure_dict(nnx.state(model))`, or `fuse` of them.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from coda_jax.models.config import LlamaConfig
from coda_jax.models.layers import rope

type Params = dict[Any, Any]


def fuse(params: Params) -> Params:
    """Stores Q, K and V as one weight, and gate and up as one, so that no step joins them."""
    return params | {"layers": {i: fuse_block(layer) for i, layer in params["layers"].items()}}


def fuse_block(params: Params) -> Params:
    """`fuse` for the parameters of one block."""
    if "qkv_proj" in params["self_attn"]:
        return params

    def join(group: Params, name: str, parts: tuple[str, ...]) -> Params:
        joined = jax.tree.map(lambda *a: jnp.concatenate(a), *(group[part] for part in parts))
        return {name: joined} | {key: value for key, value in group.items() if key not in parts}

    return params | {
        "self_attn": join(params["self_attn"], "qkv_proj", ("q_proj", "k_proj", "v_proj")),
        "mlp": join(params["mlp"], "gate_up_proj", ("gate_proj", "up_proj")),
    }


def block(
    config: LlamaConfig,
    params: Params,
    x: jax.Array,
    positions: jax.Array | None = None,
    segment_ids: jax.Array | None = None,
) -> jax.Array:
    """One layer on `x` of shape [batch, length, hidden_size], computed in the dtype of `x`."""
    params = fuse_block(params)
    attn, mlp, eps = params["self_attn"], params["mlp"], config.rms_norm_eps
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    batch, length, _ = x.shape

    # A token's document is told by where it starts.
    index = jnp.arange(length)[None]
    start = None
    if segment_ids is not None:
        changed = segment_ids != jnp.roll(segment_ids, 1, axis=1)
        start = jax.lax.cummax(jnp.where(changed, index, 0), axis=1)
    if positions is None:
        positions = index if start is None else index - start

    qkv = _linear(_rms_norm(x, params["input_layernorm"], eps), attn["qkv_proj"])
    qkv = qkv.reshape(batch, length, -1, config.head_dim)
    q, k, v = jnp.split(qkv, [heads, heads + kv_heads], axis=2)
    if "q_norm" in attn:
        q, k = _rms_norm(q, attn["q_norm"], eps), _rms_norm(k, attn["k_norm"], eps)
    q, k = _rotate(config, q, positions), _rotate(config, k, positions)
    attended = _attention(q, k, v, start, config.sliding_window)
    x = x + _linear(attended.reshape(batch, length, -1), attn["o_proj"])

    gate_up = _linear(_rms_norm(x, params["post_attention_layernorm"], eps), mlp["gate_up_proj"])
    gate, up = jnp.split(gate_up, 2, axis=-1)
    return x + _linear(jax.nn.silu(gate) * up, mlp["down_proj"])


def logits(
    config: LlamaConfig,
    params: Params,
    tokens: jax.Array,
    *,
    positions: jax.Array | None = None,
    segment_ids: jax.Array | None = None,
    dtype: DTypeLike = jnp.float32,
) -> jax.Array:
    """The logits for `tokens` of shape [batch, length], computed in `dtype`."""
    x = jnp.asarray(params["embed_tokens"]["weight"])[tokens].astype(dtype)
    for i in range(config.num_hidden_layers):
        x = block(config, params["layers"][i], x, positions, segment_ids)
    head = params["embed_tokens" if config.tie_word_embeddings else "lm_head"]
    return _linear(_rms_norm(x, params["norm"], config.rms_norm_eps), head)


def loss(
    config: LlamaConfig,
    params: Params,
    tokens: jax.Array,
    labels: jax.Array,
    *,
    positions: jax.Array | None = None,
    segment_ids: jax.Array | None = None,
    dtype: DTypeLike = jnp.float32,
    reduction: str = "mean",
) -> jax.Array:
    """Cross-entropy against `labels`, leaving out labels of -100 and tokens of segment 0."""
    counted = labels != -100
    if segment_ids is not None:
        counted &= segment_ids != 0
    z = logits(config, params, tokens, positions=positions, segment_ids=segment_ids, dtype=dtype)
    targets = jnp.where(counted, labels, 0)
    losses = optax.softmax_cross_entropy_with_integer_labels(_widen(z), targets)
    losses = jnp.where(counted, losses, 0)
    match reduction:
        case "none":
            return losses
        case "sum":
            return losses.sum()
        case "mean":
            return losses.sum() / jnp.maximum(counted.sum(), 1)
    raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


def _widen(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _linear(x: jax.Array, params: Params) -> jax.Array:
    y = jnp.einsum("...i,oi->...o", x, params["weight"].astype(x.dtype))
    if "bias" in params:
        y += jnp.broadcast_to(params["bias"].astype(x.dtype), y.shape)
    return y


def _rms_norm(x: jax.Array, params: Params, eps: float) -> jax.Array:
    wide = _widen(x)
    normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (normed * jnp.broadcast_to(params["weight"], x.shape)).astype(x.dtype)


def _rotate(config: LlamaConfig, x: jax.Array, positions: jax.Array) -> jax.Array:
    a, b = jnp.split(_widen(x), 2, axis=-1)
    frequencies = rope.inverse_frequencies(config.head_dim, config.rope_theta, config.rope_scaling)
    angles = positions[:, :, None, None].astype(a.dtype) * frequencies[None, None, None]
    amplitude = rope.amplitude(config.rope_scaling)
    cos, sin = amplitude * jnp.cos(angles), amplitude * jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def _attention(
    q: jax.Array, k: jax.Array, v: jax.Array, start: jax.Array | None, window: int | None
) -> jax.Array:
    batch, length, _, head_dim = q.shape
    on_cudnn = jax.default_backend() == "gpu" and q.dtype.itemsize == 2
    if on_cudnn and length % 2:
        # cuDNN's gradient refuses an odd length. A token added at the end affects no other.
        q, k, v = (jnp.concatenate([a, a[:, -1:]], axis=1) for a in (q, k, v))
        start = None if start is None else jnp.concatenate([start, start[:, -1:]], axis=1)
        return _attention(q, k, v, start, window)[:, :length]
    if on_cudnn and start is None:
        span = None if window is None or window >= length else (window - 1, 0)
        return jax.nn.dot_product_attention(
            q, k, v, is_causal=True, local_window_size=span, implementation="cudnn"
        )

    query, key = jnp.arange(length)[None, :, None], jnp.arange(length)[None, None, :]
    visible = (key <= query) & (key > query - (window or length))
    if start is not None:
        visible &= key >= start[:, :, None]
    if on_cudnn:
        return jax.nn.dot_product_attention(
            q, k, v, mask=visible[:, None], is_causal=True, implementation="cudnn"
        )

    grouped = q.reshape(batch, length, k.shape[2], -1, head_dim)
    scores = jnp.einsum("btkgh,bskh->bkgts", _widen(grouped), _widen(k)) * head_dim**-0.5
    weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -jnp.inf), axis=-1)
    return jnp.einsum("bkgts,bskh->btkgh", weights.astype(v.dtype), v).reshape(q.shape)
