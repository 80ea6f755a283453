"""Holders of parameters, laid out and named as in Hugging Face's checkpoints."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

type Params = dict[Any, Any]


class Projection(nnx.Module):
    """A `weight` of shape [outputs, inputs], and perhaps a `bias`."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        bias: bool = False,
        stddev: float,
        dtype: jnp.dtype,
        rngs: nnx.Rngs,
    ) -> None:
        # Drawn in float32, since a 16-bit normal has few distinct values and short tails.
        weight = stddev * jax.random.normal(rngs.params(), (outputs, inputs), jnp.float32)
        self.weight = nnx.Param(weight.astype(dtype))
        if bias:
            self.bias = nnx.Param(jnp.zeros(outputs, dtype))


class Norm(nnx.Module):
    """The `weight` of an RMSNorm."""

    def __init__(self, size: int, dtype: jnp.dtype) -> None:
        self.weight = nnx.Param(jnp.ones(size, dtype))


def parameters(module: nnx.Module) -> Params:
    """The arrays of `module` in nested dictionaries, whether they are trained or not."""
    return nnx.to_pure_dict(nnx.state(module))


def names(params: Params) -> tuple[str, ...]:
    """The dotted path of each array, in the order of `jax.tree.leaves`."""
    paths = (path for path, _ in jax.tree.leaves_with_path(params))
    return tuple(jax.tree_util.keystr(path, simple=True, separator=".") for path in paths)
