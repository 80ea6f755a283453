"""Another name for `coda_jax.ops.loss`."""

from coda_jax.ops.loss import LossStats, linear_cross_entropy

__all__ = ["LossStats", "linear_cross_entropy"]
