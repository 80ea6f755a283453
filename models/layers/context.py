"""What every layer needs to know about a batch, worked out once for all of them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import coda_jax as coda
from coda_jax import Implementation
from coda_jax.model_support import over_rows
from coda_jax.models import checks
from coda_jax.models.config import LlamaConfig
from coda_jax.models.layers import attention, documents, rope
from coda_jax.models.layers.attention import Attention


class Context(NamedTuple):
    """The cosines and sines of each token's position, and attention over its document."""

    rope_table: jax.Array
    attention: Attention

    @classmethod
    def prepare(
        cls,
        config: LlamaConfig,
        dtype: jnp.dtype,
        implementation: Implementation | None,
        shape: tuple[int, ...],
        positions: ArrayLike | None,
        segment_ids: ArrayLike | None,
        max_documents: int | None,
        *,
        pad: bool = False,
    ) -> "Context":
        """Checks a caller's arguments for rows of `shape`, [batch, length].

        With `pad`, the result is for rows extended to the length that attention runs at, which
        `rope_table` shows. That spares each layer from padding its own activations.
        """
        length = shape[1]
        backend = attention.choose_backend(implementation, dtype, config.head_dim)
        if segment_ids is not None:
            segment_ids = checks.integers("segment_ids", segment_ids, shape)
        if positions is not None:
            positions = checks.integers("positions", positions, shape, (1, length), (length,))
        elif segment_ids is not None:
            positions = over_rows(documents.positions, (segment_ids,))
        else:
            positions = jnp.arange(length)
        positions = jnp.broadcast_to(positions, shape) if positions.shape != shape else positions
        if pad:
            length = attention.padded_length(length, backend, segment_ids is not None)

        table = coda.rope_table(
            attention.pad_to(length, positions),
            rope.inverse_frequencies(config.head_dim, config.rope_theta, config.rope_scaling),
            scale=rope.amplitude(config.rope_scaling),
            # For values near 1, float16 has three more bits than bfloat16 in the same bytes.
            dtype=jnp.float16 if dtype.itemsize == 2 else dtype,
        )
        if max_documents is not None:
            max_documents = checks.positive_integer("max_documents", max_documents)
            if segment_ids is None:
                raise ValueError("max_documents bounds the runs in segment_ids, which is None")
            # A traced value cannot raise. A row with too many documents gets NaN, on any backend.
            fits = over_rows(documents.count, (segment_ids,)) <= max_documents
            table = jnp.where(fits[:, None, None], table, jnp.nan)
        window = config.sliding_window
        return cls(table, Attention.prepare(backend, length, window, segment_ids, max_documents))
