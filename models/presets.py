"""The shapes of some published models, for training from scratch and for benchmarks."""

from coda_jax.models.config import LlamaConfig


def _llama3(
    *, width: int, mlp_width: int, layers: int, heads: int, stretch: float, tied: bool = False
) -> LlamaConfig:
    return LlamaConfig(
        vocab_size=128_256,
        hidden_size=width,
        intermediate_size=mlp_width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        rms_norm_eps=1e-5,
        rope_theta=500_000.0,
        rope_scaling={
            "rope_type": "llama3",
            "factor": stretch,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        max_position_embeddings=131_072,
        tie_word_embeddings=tied,
        bos_token_id=128_000,
        eos_token_id=128_001,
    )


PRESETS: dict[str, LlamaConfig] = {
    "llama-3.2-1b": _llama3(width=2048, mlp_width=8192, layers=16, heads=32, stretch=32, tied=True),
    "llama-3.1-8b": _llama3(width=4096, mlp_width=14_336, layers=32, heads=32, stretch=8),
    "llama-3.1-70b": _llama3(width=8192, mlp_width=28_672, layers=80, heads=64, stretch=8),
    "smollm2-135m": LlamaConfig(
        vocab_size=49_152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        rms_norm_eps=1e-5,
        rope_theta=100_000.0,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        initializer_range=1 / 24,
        bos_token_id=0,
        eos_token_id=0,
    ),
    "gemma-3-1b": LlamaConfig(
        model_type="gemma3_text",
        vocab_size=262_144,
        hidden_size=1152,
        intermediate_size=6912,
        num_hidden_layers=26,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=256,
        sliding_window=512,
        rope_theta=1_000_000.0,
        max_position_embeddings=32_768,
        tie_word_embeddings=True,
        bos_token_id=2,
        eos_token_id=(1, 106),
        pad_token_id=0,
    ),
    "olmo-2-1b": LlamaConfig(
        model_type="olmo2",
        vocab_size=100_352,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=16,
        rope_theta=500_000.0,
        max_position_embeddings=4096,
        eos_token_id=100_257,
        pad_token_id=100_277,
    ),
}
