"""The shape of a model, under Hugging Face's field names."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping
from typing import Any, cast

from coda_jax.models import checks
from coda_jax.models.layers.rope import RopeScaling

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")

# The default of a field that is an integer once the config exists.
_DERIVED = cast(int, None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    """A Llama, Mistral, Qwen2 or Qwen3 architecture. It is immutable and hashable.

    Attributes:
        vocab_size: The number of tokens.
        hidden_size: The width of the residual stream.
        intermediate_size: The width of the MLP.
        num_hidden_layers: The number of blocks.
        num_attention_heads: The number of query heads.
        num_key_value_heads: The number of key and value heads; by default one per query head.
        head_dim: The size of a head; by default `hidden_size / num_attention_heads`.
        model_type: "qwen2" adds biases to Q, K and V, and "qwen3" normalises each head of Q and K.
            "llama" and "mistral" compute the same.
        attention_bias: Whether Q, K, V and the output projection have biases.
        sliding_window: How many tokens each one attends to, itself included; None for all.
        rms_norm_eps: What every norm adds to the mean square.
        rope_theta: The base of the rotary frequencies.
        rope_scaling: Hugging Face's dictionary, of type "linear", "llama3" or "yarn".
        max_position_embeddings: The context that the model is meant for. It is no limit: it is
            exported, and is the default of `original_max_position_embeddings` in `rope_scaling`.
        tie_word_embeddings: Whether the head uses the embedding table.
        initializer_range: The standard deviation of new weights.
        bos_token_id, eos_token_id, pad_token_id: Kept for tokenising and for export.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int = _DERIVED
    head_dim: int = _DERIVED
    model_type: str = "llama"
    attention_bias: bool = False
    sliding_window: int | None = None
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    rope_scaling: Mapping[str, Any] | None = None
    max_position_embeddings: int = 2048
    tie_word_embeddings: bool = False
    initializer_range: float = 0.02
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None
    pad_token_id: int | None = None

    def __post_init__(self) -> None:
        sizes = "vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings"
        self._check(checks.positive_integer, *sizes, "num_hidden_layers", "num_attention_heads")
        self._check(checks.positive_number, "rms_norm_eps", "rope_theta", "initializer_range")
        self._check(checks.boolean, "attention_bias", "tie_word_embeddings")
        self._check(_token_ids, "bos_token_id", "eos_token_id", "pad_token_id")
        if self.sliding_window is not None:
            self._check(checks.positive_integer, "sliding_window")
        if self.rope_scaling is not None:
            scaling = RopeScaling.parse(self.rope_scaling, self.max_position_embeddings)
            object.__setattr__(self, "rope_scaling", scaling)
        self._resolve_heads()
        if self.model_type not in MODEL_TYPES:
            raise ValueError(f"model_type must be one of {MODEL_TYPES}, got {self.model_type!r}")
        if self.attention_bias and self.model_type in ("mistral", "qwen2"):
            raise ValueError(f"attention_bias is not a setting of model_type {self.model_type!r}")

    def _check(self, check: Callable[[str, Any], Any], *names: str) -> None:
        for name in names:
            object.__setattr__(self, name, check(name, getattr(self, name)))

    def _resolve_heads(self) -> None:
        heads = self.num_attention_heads
        if self.num_key_value_heads is None:
            object.__setattr__(self, "num_key_value_heads", heads)
        if self.head_dim is None:
            if self.hidden_size % heads:
                raise ValueError(
                    f"hidden_size ({self.hidden_size}) must be a multiple of "
                    f"num_attention_heads ({heads}), unless head_dim is given"
                )
            object.__setattr__(self, "head_dim", self.hidden_size // heads)
        self._check(checks.positive_integer, "num_key_value_heads", "head_dim")
        if heads % self.num_key_value_heads:
            raise ValueError(
                f"num_attention_heads ({heads}) must be a multiple of "
                f"num_key_value_heads ({self.num_key_value_heads})"
            )
        if self.head_dim % 2:
            raise ValueError(f"head_dim must be even, as RoPE turns pairs, got {self.head_dim}")


def _token_ids(name: str, value: Any) -> int | tuple[int, ...] | None:
    if value is None:
        return None
    several = name == "eos_token_id" and isinstance(value, list | tuple)
    if not all(isinstance(token, numbers.Integral) for token in (value if several else [value])):
        raise ValueError(f"{name} must be an integer or None, got {value!r}")
    return tuple(map(int, value)) if several else int(value)
