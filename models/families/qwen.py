"""Qwen2, with biases on Q, K and V, and dense Qwen3, which normalises each head of Q and K."""

import dataclasses

from coda_jax.models.families.family import FULL, SLIDING, Family, Json


def _read(settings: Json) -> None:
    """The window has a switch, and then applies from the layer `max_window_layers` on."""
    first = settings.pop("max_window_layers", 28)
    if not settings.pop("use_sliding_window", False):
        settings["sliding_window"] = None
    if settings["sliding_window"] is not None and not settings.get("layer_types"):
        if not isinstance(first, int):
            raise ValueError(f"max_window_layers must be an integer, got {first!r}")
        layers = range(settings["num_hidden_layers"])
        settings["layer_types"] = [FULL if i < first else SLIDING for i in layers]


def _read_qwen2(settings: Json) -> None:
    settings.pop("attention_bias", None)  # Its biases are fixed, whatever this says.
    _read(settings)


def _write(settings: Json) -> None:
    settings["use_sliding_window"] = settings["sliding_window"] is not None
    settings["max_window_layers"] = [*settings["layer_types"], SLIDING].index(SLIDING)


QWEN2 = Family(
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    qkv_bias=True,
    settings={"sliding_window": None, "layer_types": None},
    defaults={"num_key_value_heads": 32, "max_position_embeddings": 32_768, "sliding_window": 4096},
    read=_read_qwen2,
    write=_write,
)

QWEN3 = dataclasses.replace(
    QWEN2,
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    qkv_bias=False,
    qk_norm="head",
    settings={**QWEN2.settings, "attention_bias": False},
    defaults={**QWEN2.defaults, "head_dim": 128},
    read=_read,
)
