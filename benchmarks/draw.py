"""Random data, drawn on the device.

It comes from a hash of each element's index, since `jax.random` would take longer to compile for
a model's hundred weights than the training step itself does.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from benchmarks.case import Tree


def _mixed(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: each bit of `x` flips about half of the result's."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


class Draw:
    """A repeatable sequence of random arrays."""

    def __init__(self, seed: int = 0) -> None:
        self._salts = np.random.default_rng(seed)

    def normal(
        self, *shape: int, scale: float = 1.0, mean: float = 0.0, dtype: DTypeLike = jnp.bfloat16
    ) -> jax.Array:
        # An odd multiple of 2⁻²³, strictly between -1 and 1.
        uniform = ((self._bits(shape) >> 8) | 1).astype(jnp.float32) * 2.0**-23 - 1
        return (mean + scale * math.sqrt(2) * lax.erf_inv(uniform)).astype(dtype)

    def weight(self, outputs: int, inputs: int) -> jax.Array:
        """Stored `[outputs, inputs]`, as checkpoints and PyTorch have it."""
        return self.normal(outputs, inputs, scale=inputs**-0.5)

    def parameters(self, shapes: Tree, norm_weight: float = 1.0, scale: float = 0.02) -> Tree:
        """Initial parameters: matrices of that `scale`, and `norm_weight` in every vector."""

        def initial(x: jax.ShapeDtypeStruct) -> jax.Array:
            if x.ndim == 1:
                return jnp.full(x.shape, norm_weight, x.dtype)
            return self.normal(*x.shape, scale=scale, dtype=x.dtype)

        return jax.tree.map(initial, shapes)

    def integers(self, *shape: int, below: int) -> jax.Array:
        return (self._bits(shape) % below).astype(jnp.int32)

    def _bits(self, shape: tuple[int, ...]) -> jax.Array:
        index = lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
        # Hidden from the compiler, so that arrays of one shape share one kernel.
        salt = lax.optimization_barrier(self._salts.integers(2**32, dtype=np.uint32))
        return _mixed(_mixed(index + salt) ^ salt)
