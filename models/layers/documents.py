"""What `segment_ids` say about a row: where its documents start, and who may attend to whom.

A document is a run of equal ids. Padding, id 0, forms runs like any other, so every token attends
at least to itself. All functions take and return arrays whose first axis is the batch.
"""

import jax
import jax.numpy as jnp


def positions(segment_ids: jax.Array) -> jax.Array:
    """Each token's index within its document."""
    index = jnp.arange(segment_ids.shape[1], dtype=jnp.int32)[None]
    return index - jax.lax.cummax(jnp.where(_is_first(segment_ids), index, 0), axis=1)


def mask(segment_ids: jax.Array, window: int | None) -> jax.Array:
    """Whether each query may attend to each key, [batch, 1, length, length]."""
    reach = positions(segment_ids)
    if window is not None:
        reach = jnp.minimum(reach, window - 1)
    index = jnp.arange(segment_ids.shape[1], dtype=jnp.int32)
    distance = (index[:, None] - index[None, :])[None, None]
    return (distance >= 0) & (distance <= reach[:, None, :, None])


def largest(segment_ids: jax.Array, values: jax.Array) -> jax.Array:
    """For each token, the largest of `values` in its document."""

    def in_row(run: jax.Array, row: jax.Array) -> jax.Array:
        return jax.ops.segment_max(row, run, len(row), indices_are_sorted=True)[run]

    return jax.vmap(in_row)(jnp.cumsum(_is_first(segment_ids), axis=1) - 1, values)


def count(segment_ids: jax.Array) -> jax.Array:
    """The number of documents in each row."""
    return _is_first(segment_ids).sum(axis=1)


def spans(segment_ids: jax.Array, slots: int) -> tuple[jax.Array, jax.Array]:
    """The documents' lengths [batch, slots] and starts [batch, slots + 1]; -1 marks no document.

    The spans always cover the row: the last slot takes in any documents beyond it.
    """
    slot = jnp.minimum(jnp.cumsum(_is_first(segment_ids), axis=1), slots) - 1
    lengths = (slot[:, None] == jnp.arange(slots + 1)[None, :, None]).sum(axis=2, dtype=jnp.int32)
    starts = jnp.cumsum(lengths, axis=1) - lengths
    return jnp.where(lengths > 0, lengths, -1)[:, :slots], jnp.where(lengths > 0, starts, -1)


def _is_first(segment_ids: jax.Array) -> jax.Array:
    changed = segment_ids[:, 1:] != segment_ids[:, :-1]
    return jnp.pad(changed, ((0, 0), (1, 0)), constant_values=True)
