"""The parts of a model: parameters, the embedding, attention and the block."""

from coda_jax.models.layers.holders import Norm, Params, Projection, names, parameters

__all__ = ["Norm", "Params", "Projection", "names", "parameters"]
