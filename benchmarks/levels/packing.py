"""What packed documents cost: one layer's attention at the 1B shape, forward and backward.

Nothing else in a layer depends on them. Masks and spans are made once for all of a model's layers,
so making them is not timed.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from benchmarks.case import BF16, Candidate, Case, Tree, with_gradients
from benchmarks.draw import Draw
from benchmarks.settings import Settings
from benchmarks.steps import configuration
from coda_jax.models.layers.attention import Attention, Backend, choose_backend

_DOCUMENTS = 4


def cases(settings: Settings) -> list[Case]:
    config = configuration("llama-3.2-1b", settings.sizes)
    batch, length, size = settings.sizes.batch, settings.sizes.length, config.head_dim
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads

    def inputs() -> tuple[Tree, ...]:
        draw = Draw()
        dy, *qkv = (
            draw.normal(batch, length, n * size) for n in (heads, heads, kv_heads, kv_heads)
        )
        cuts = draw.integers(batch, 1, _DOCUMENTS - 1, below=length)
        return tuple(qkv), dy, 1 + jnp.sum(jnp.arange(length)[None, :, None] >= cuts, axis=2)

    def backend() -> Backend:
        return choose_backend(settings.implementation, jnp.dtype(BF16), size)

    @with_gradients
    def ours(q: jax.Array, k: jax.Array, v: jax.Array, attention: Attention) -> jax.Array:
        return attention(q, k, v, size)

    def prepared(is_packed: bool, max_documents: int | None = None) -> Callable[..., Tree]:
        def arrange(qkv: Tree, dy: jax.Array, ids: jax.Array) -> tuple[Tree, ...]:
            segment_ids = ids if is_packed else None
            return qkv, dy, Attention.prepare(backend(), length, None, segment_ids, max_documents)

        return arrange

    @with_gradients
    def plain(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> jax.Array:
        q, k, v = (x.reshape(batch, length, -1, size) for x in (q, k, v))
        y = jax.nn.dot_product_attention(
            q, k, v, mask=mask, is_causal=True, implementation=backend()
        )
        return y.reshape(batch, length, -1)

    def masked(qkv: Tree, dy: jax.Array, ids: jax.Array) -> tuple[Tree, ...]:
        return qkv, dy, ids[:, None, :, None] == ids[:, None, None, :]

    candidates = [
        Candidate("coda", ours, "unpacked", prepared(False), against=None),
        Candidate("coda", ours, "packed", prepared(True)),
        Candidate("coda", ours, "packed with max_documents", prepared(True, _DOCUMENTS)),
        Candidate("jax", plain, arrange=masked, against=None),
    ]
    shape = {"batch": batch, "length": length, "heads": heads, "kv_heads": kv_heads}
    name = f"attention, {_DOCUMENTS} documents in a row"
    return [Case("packing", name, shape | {"head_size": size}, inputs, candidates)]
