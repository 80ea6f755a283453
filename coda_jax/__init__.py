"""CODA for JAX: a Transformer layer as GEMMs with epilogues, and a backward derived from them."""

from coda_jax.chain import chain
from coda_jax.explain import Explanation, explain
from coda_jax.fuse import fuse
from coda_jax.gemm import elementwise, gemm
from coda_jax.ir.importer import EpilogueError
from coda_jax.norm import RMSNorm
from coda_jax.operands import (
    Operand,
    column_index,
    per_column,
    per_row,
    per_sample,
    repeated,
    row_index,
    scalar,
    tile,
)
from coda_jax.ops import (
    linear,
    linear_glu,
    linear_norm_residual,
    linear_residual,
    linear_residual_norm_linear,
    linear_rope,
    linear_swiglu,
    rope_table,
)
from coda_jax.ops.loss import LossStats, linear_cross_entropy
from coda_jax.pallas_kernels.config import GemmConfig
from coda_jax.runtime.implementation import Implementation, Precision, default_implementation
from coda_jax.runtime.inventory import Pass
from coda_jax.runtime.launches import Launch
from coda_jax.runtime.notes import Note
from coda_jax.runtime.sharding import row_axis
from coda_jax.runtime.table import use_tuning
from coda_jax.stateful import row_logsumexp
from coda_jax.stream import Stream
from coda_jax.tuning.search import tune
from coda_jax.weights import Frozen, LowRank, freeze

__all__ = [
    "EpilogueError",
    "Explanation",
    "Frozen",
    "GemmConfig",
    "Implementation",
    "Launch",
    "LossStats",
    "LowRank",
    "Note",
    "Operand",
    "Pass",
    "Precision",
    "RMSNorm",
    "Stream",
    "chain",
    "column_index",
    "default_implementation",
    "elementwise",
    "explain",
    "freeze",
    "fuse",
    "gemm",
    "linear",
    "linear_cross_entropy",
    "linear_glu",
    "linear_norm_residual",
    "linear_residual",
    "linear_residual_norm_linear",
    "linear_rope",
    "linear_swiglu",
    "per_column",
    "per_row",
    "per_sample",
    "repeated",
    "rope_table",
    "row_axis",
    "row_index",
    "row_logsumexp",
    "scalar",
    "tile",
    "tune",
    "use_tuning",
]
