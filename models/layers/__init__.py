"""The parts of a model: parameters, the embedding, attention and the block."""

from coda_jax.models.layers.holders import (
    FrozenParam,
    LoRA,
    Norm,
    Params,
    Projection,
    names,
    operands,
    parameters,
    slots,
)

__all__ = [
    "FrozenParam",
    "LoRA",
    "Norm",
    "Params",
    "Projection",
    "names",
    "operands",
    "parameters",
    "slots",
]
