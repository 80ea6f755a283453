"""Dense Granite: a Llama with four multipliers."""

from coda_jax.models.families.family import Family

GRANITE = Family(
    model_type="granite",
    architecture="GraniteForCausalLM",
    settings={
        "attention_bias": False,
        "embedding_multiplier": 1.0,
        "attention_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "logits_scaling": 1.0,
    },
    defaults={"bos_token_id": 1, "eos_token_id": 2},
)
