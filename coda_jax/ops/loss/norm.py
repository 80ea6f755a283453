"""The norm before the loss head.

The head reads `x` once to find each label's logit, and once to scale it for the weight's gradient.
The norm joins those two passes. Folding its gain into the weight, as other ops do, would instead
copy a table that is many times the size of `x`.
"""

import jax

from coda_jax.ops.loss.head import Gradients, Inputs
from coda_jax.ops.loss.masks import F32, weighted


def normalised(inputs: Inputs, r: jax.Array | None) -> Inputs:
    """`inputs` with the norm applied to `x`. `r` is each row's `rsqrt(mean_square + eps)`."""
    if r is None or inputs.gain is None:
        return inputs
    x = inputs.x.astype(F32) * r[:, None] * inputs.gain[None]
    return inputs._replace(x=x.astype(inputs.x.dtype))


def pulled_back(
    inputs: Inputs, r: jax.Array | None, counted: jax.Array, gradients: Gradients
) -> Gradients:
    """Turns the gradient of the normalised `x` into those of `x` and the gain.

    Rows that are not `counted` add nothing, even if they are not finite.
    """
    if r is None or inputs.gain is None or gradients.x is None:
        return gradients
    r = weighted(counted.astype(F32), r)[:, None]
    unit, scaled = weighted(r, inputs.x), gradients.x * inputs.gain[None]
    dx = r * (scaled - unit * (scaled * unit).mean(1, keepdims=True))
    return gradients._replace(x=dx, gain=(gradients.x * unit).sum(0))
