"""The equations of a Transformer layer as epilogues. Their backward is derived, not written.

With `r = rsqrt(mean(x²) + eps)`, one number per row, `rmsnorm(x) @ W = r * (x @ (γ[:, None] * W))`.
So the GEMM that makes `x` also takes its mean square, and the next one applies `r`.
"""

import jax
import jax.numpy as jnp
from jax import lax


def mean_square(x: jax.Array) -> jax.Array:
    return jnp.mean(jnp.square(x), axis=1)


def residual(acc: jax.Array, stream: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = acc + stream
    return x, mean_square(x)


def row_scale(mean_square: jax.Array, eps: float) -> jax.Array:
    return lax.rsqrt(mean_square + eps)


def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate) * up


def head_norm(z: jax.Array, weight: jax.Array, eps: float) -> jax.Array:
    """RMSNorm within one head."""
    return z * row_scale(mean_square(z)[:, None], eps) * weight


def rope(z: jax.Array, table: jax.Array) -> jax.Array:
    """Rotates column `i` of a head with column `i + head_size / 2`."""
    (a, b), (cos, sin) = jnp.split(z, 2, axis=1), jnp.split(table, 2, axis=1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=1)
