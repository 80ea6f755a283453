"""Ready, differentiable ops for a Transformer: its projections and its loss head."""

from coda_jax.ops.loss import LossStats, linear_cross_entropy
from coda_jax.ops.projections import (
    RMSNorm,
    linear,
    linear_glu,
    linear_norm_residual,
    linear_residual,
    linear_residual_norm_linear,
    linear_swiglu,
)
from coda_jax.ops.rope import linear_rope, rope_table

__all__ = [
    "LossStats",
    "RMSNorm",
    "linear",
    "linear_cross_entropy",
    "linear_glu",
    "linear_norm_residual",
    "linear_residual",
    "linear_residual_norm_linear",
    "linear_rope",
    "linear_swiglu",
    "rope_table",
]
