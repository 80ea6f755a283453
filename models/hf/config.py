"""Translates Hugging Face's `config.json`, as `transformers` 4 and 5 spell it, and back."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from coda_jax.models.config import MODEL_TYPES, LlamaConfig

_ARCHITECTURES = {name: f"{name.capitalize()}ForCausalLM" for name in MODEL_TYPES}

# What `transformers` assumes for a missing key, where that differs from `LlamaConfig`.
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32_768, "sliding_window": 4096}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"bos_token_id": 1, "eos_token_id": 2},
    "mistral": {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}

# Settings of which one value is implemented. Null or absent means that value too.
_FIXED: dict[str, Any] = {
    "add_cross_attention": False,
    "attention_dropout": 0,
    "auto_map": None,
    "hidden_act": "silu",
    "is_causal": True,
    "is_encoder_decoder": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "pruned_heads": {},
    "quantization_config": None,
    "rope_interleaved": False,
    "use_mrope": False,
}

# Keys that have no bearing on the logits: provenance, hints for a runtime, and settings of
# generation or of other heads, which some releases of `transformers` write for every model.
_INERT = frozenset(
    """
    attn_implementation bad_words_ids begin_suppress_tokens chunk_size_feed_forward
    cross_attention_hidden_size decoder_start_token_id diversity_penalty do_sample dtype
    early_stopping encoder_no_repeat_ngram_size exponential_decay_length_penalty finetuning_task
    forced_bos_token_id forced_eos_token_id gradient_checkpointing id2label is_decoder
    is_llama_config label2id length_penalty max_length max_sequence_length min_length
    no_repeat_ngram_size num_beam_groups num_beams num_return_sequences output_attentions
    output_hidden_states output_scores prefix pretraining_tp problem_type remove_invalid_values
    repetition_penalty return_dict return_dict_in_generate sep_token_id suppress_tokens
    task_specific_params temperature tf_legacy_loss tie_encoder_decoder tokenizer_class top_k top_p
    torch_dtype torchscript transformers.js_config transformers_version typical_p unsloth_fixed
    unsloth_version use_bfloat16 use_cache
    """.split()  # noqa: SIM905
)


def from_json(settings: Mapping[str, Any]) -> LlamaConfig:
    """The config that `settings` describe. What is not implemented is refused by name."""
    model_type = settings.get("model_type")
    if model_type not in MODEL_TYPES:
        raise ValueError(f"model_type {model_type!r} is not implemented: expected {MODEL_TYPES}")
    given = _DEFAULTS[model_type] | {
        key: value for key, value in settings.items() if key not in _INERT and key[:1] != "_"
    }
    architectures = given.pop("architectures", None)
    if architectures and _ARCHITECTURES[model_type] not in architectures:
        raise ValueError(
            f"architectures {architectures} is not implemented: "
            f"expected {_ARCHITECTURES[model_type]}"
        )
    if model_type == "qwen2":
        given.pop("attention_bias", None)  # Its biases are fixed, whatever this says.
    _translate_rope(given)
    for key, implemented in _FIXED.items():
        _pop_fixed(given, key, implemented)

    fields = dataclasses.fields(LlamaConfig)
    if missing := [
        f.name for f in fields if f.default is dataclasses.MISSING and f.name not in given
    ]:
        raise ValueError(f"the settings {missing} are missing")
    _translate_window(given)
    if unknown := sorted(given.keys() - {field.name for field in fields}):
        raise ValueError(
            f"the settings {unknown} are not implemented. Remove them if they do not affect "
            "what the model computes"
        )
    return LlamaConfig(**given)


def to_json(config: LlamaConfig, dtype: str) -> dict[str, Any]:
    """`config` in the spelling of `transformers` 4, which version 5 also reads."""
    settings = dataclasses.asdict(config)
    windowed = config.sliding_window is not None
    if config.model_type == "llama" and windowed:
        # Llama has no window in `transformers`, and Mistral is a Llama with one.
        if config.attention_bias:
            raise ValueError("transformers has no Llama with attention_bias and a sliding_window")
        settings["model_type"] = "mistral"
    if config.model_type.startswith("qwen"):
        settings["use_sliding_window"] = windowed
        settings["max_window_layers"] = 0 if windowed else config.num_hidden_layers
    if settings["model_type"] == "llama":
        del settings["sliding_window"]
    return settings | {
        "architectures": [_ARCHITECTURES[settings["model_type"]]],
        "hidden_act": "silu",
        "torch_dtype": dtype,
    }


def _pop_fixed(given: dict[str, Any], key: str, implemented: Any) -> None:
    value = given.pop(key, None)
    if value is not None and value != implemented:
        raise ValueError(f"{key} = {value!r} is not implemented: expected {implemented!r}")


def _translate_rope(given: dict[str, Any]) -> None:
    """Version 5 has one dictionary, `rope_parameters`, for `rope_scaling` and `rope_theta`."""
    parameters = given.pop("rope_parameters", None)
    # With both, `transformers` takes the older spelling: it is how model cards turn on YaRN.
    scaling = given.get("rope_scaling") or parameters
    if not isinstance(scaling, Mapping):
        given["rope_scaling"] = scaling
        return
    scaling = dict(scaling)
    if "rope_theta" in scaling:
        given["rope_theta"] = scaling.pop("rope_theta")
    elif isinstance(parameters, Mapping):
        theta = parameters.get("rope_theta")
        if theta is not None and theta != given.get("rope_theta"):
            raise ValueError(
                "rope_scaling replaces rope_parameters, which leaves rope_theta ambiguous: "
                "put all of these settings in rope_parameters"
            )
    _pop_fixed(scaling, "partial_rotary_factor", 1)
    given["rope_scaling"] = scaling


def _translate_window(given: dict[str, Any]) -> None:
    """Reduces each family's way to turn on a window to `sliding_window`, for every layer."""
    layer_types = given.pop("layer_types", None)
    window = given.get("sliding_window")
    if given["model_type"] == "llama" and window is not None:
        raise ValueError(
            f"sliding_window = {window!r} is ambiguous for model_type 'llama', whose attention "
            "has none in transformers: remove it, or use model_type 'mistral'"
        )
    is_qwen = given["model_type"].startswith("qwen")
    first_windowed = 0
    if is_qwen:
        window = window if given.pop("use_sliding_window", False) else None
        first_windowed = given.pop("max_window_layers", 28)
    if window is None or (not layer_types and first_windowed >= given["num_hidden_layers"]):
        window, kinds = None, {"full_attention"}
    elif not layer_types and first_windowed > 0:
        raise ValueError(
            f"max_window_layers = {first_windowed} is not implemented: "
            "every layer has the window, or none has"
        )
    elif is_qwen and layer_types and set(layer_types) == {"full_attention"}:
        window, kinds = None, {"full_attention"}
    else:
        kinds = {"sliding_attention"}
    if layer_types and set(layer_types) != kinds:
        raise ValueError(
            f"layer_types {sorted(set(layer_types))} is not implemented: "
            f"with sliding_window = {window}, every layer must be {kinds.pop()}"
        )
    given["sliding_window"] = window
