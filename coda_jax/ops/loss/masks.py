"""Arithmetic in which a masked row stays out, even if it is not finite."""

import jax
import jax.numpy as jnp

F32 = jnp.dtype(jnp.float32)


def weighted(weight: jax.Array, values: jax.Array) -> jax.Array:
    """`weight * values` in float32. Where `weight` is 0, so is the result, whatever `values` is."""
    return jnp.where(weight == 0, 0.0, weight * values.astype(F32))
