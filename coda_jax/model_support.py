"""All that `coda_jax.models` takes from the core besides its public names."""

from coda_jax._jax_private import cudnn_attention
from coda_jax.chain import no_larger_than
from coda_jax.runtime.hoisting import hoist_weights, split_casts
from coda_jax.runtime.modes import reverse_mode_only
from coda_jax.runtime.sharding import over_rows, vary_together, whole

__all__ = [
    "cudnn_attention",
    "hoist_weights",
    "no_larger_than",
    "over_rows",
    "reverse_mode_only",
    "split_casts",
    "vary_together",
    "whole",
]
