"""The loss head: the vocabulary projection and the cross-entropy, with no pass over the logits."""

from coda_jax.ops.loss.head import LossStats
from coda_jax.ops.loss.op import linear_cross_entropy

__all__ = ["LossStats", "linear_cross_entropy"]
