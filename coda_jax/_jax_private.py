"""Every use of JAX's private API, in one place. The public API has no equivalent of these."""

import jax


def cudnn_packed_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    lengths: jax.Array,
    starts: jax.Array,
    window: int | None,
) -> jax.Array:
    """Causal attention within each document of a row, in cuDNN's packed layout.

    Args:
        q, k, v: Arrays of shape [batch, length, heads, head_dim].
        lengths: The documents' lengths, [batch, slots], with -1 in unused slots.
        starts: Where they start in their row, [batch, slots + 1], with -1 in unused slots.
        window: How many tokens each one attends to, itself included; None for all.
    """
    # Imported here, so that a JAX release that moves it breaks this function alone.
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    return cudnn.dot_product_attention(
        q,
        k,
        v,
        q_seqlen=lengths,
        kv_seqlen=lengths,
        q_offsets=starts,
        kv_offsets=starts,
        scale=q.shape[-1] ** -0.5,
        mask_type=cudnn.MaskType.PADDING_CAUSAL,
        sliding_window_length=window,
    )
