"""The families of models, each a record of how it differs from Llama."""

from coda_jax.models.families.family import FULL, SLIDING, Family, Norms
from coda_jax.models.families.gemma import GEMMA3
from coda_jax.models.families.granite import GRANITE
from coda_jax.models.families.llama import LLAMA, MISTRAL
from coda_jax.models.families.olmo import OLMO2, OLMO3
from coda_jax.models.families.phi import PHI3
from coda_jax.models.families.qwen import QWEN2, QWEN3
from coda_jax.models.families.smollm import SMOLLM3

FAMILIES = {
    family.model_type: family
    for family in (LLAMA, MISTRAL, QWEN2, QWEN3, GEMMA3, OLMO2, OLMO3, PHI3, SMOLLM3, GRANITE)
}

__all__ = ["FAMILIES", "FULL", "SLIDING", "Family", "Norms"]
