"""What a config and its family mean for the arithmetic."""

import math
from typing import NamedTuple

from coda_jax.models.config import LlamaConfig
from coda_jax.models.families import FAMILIES, SLIDING, Family
from coda_jax.models.layers.rope import Rope


class LayerKind(NamedTuple):
    """All that may differ between a model's layers: the window, and the positions' encoding."""

    window: int | None
    rope: Rope | None


def family_of(config: LlamaConfig) -> Family:
    return FAMILIES[config.model_type]


def layer_kind(config: LlamaConfig, layer: int) -> LayerKind:
    """The window and RoPE of the layer with that index."""
    types, has_rope = config.layer_types or (SLIDING,), config.no_rope_layers or (1,)
    window = config.sliding_window if types[layer % len(types)] == SLIDING else None
    size = int(config.head_dim * config.partial_rotary_factor)
    if not has_rope[layer % len(has_rope)]:
        return LayerKind(window, None)
    if window is not None and config.rope_local_base_freq is not None:
        return LayerKind(window, Rope(size, config.rope_local_base_freq, None))
    return LayerKind(window, Rope(size, config.rope_theta, config.rope_scaling))


def attention_scale(config: LlamaConfig) -> float:
    """The factor on the product of a query and a key."""
    return config.attention_multiplier or (config.query_pre_attn_scalar or config.head_dim) ** -0.5


def embedding_scale(config: LlamaConfig) -> float:
    """The factor on the rows that the embedding looks up."""
    root = math.sqrt(config.hidden_size) if family_of(config).scales_embedding else 1.0
    return root * config.embedding_multiplier
