"""LayerNorm between two GEMMs, with no pass of its own.

With `W' = γ[:, None] * W`, a row's mean `μ` and `r = rsqrt(variance + eps)`,

    layernorm(h) @ W = r * (h @ W' - μ * W'.sum(0)) + β @ W

so the first epilogue takes the moments of `h`, and the second applies them. Like any one-pass
variance, this loses precision if `|μ|` is much larger than the deviation.
"""

import jax
import jax.numpy as jnp
from jax import Array

import coda_jax as coda

EPS = 1e-5


def plain(x: Array, w1: Array, skip: Array, gamma: Array, beta: Array, w2: Array) -> Array:
    h = x @ w1 + skip
    normed = (h - h.mean(1, keepdims=True)) * jax.lax.rsqrt(h.var(1, keepdims=True) + EPS)
    return (normed * gamma[None] + beta[None]) @ w2


def residual_moments(z: Array, skip: Array) -> tuple[Array, Array, Array]:
    h = z + skip
    return h, h.mean(1), jnp.square(h).mean(1)


def normalise(z: Array, mean: Array, mean_square: Array, total: Array, shift: Array) -> Array:
    r = jax.lax.rsqrt(mean_square - jnp.square(mean) + EPS)
    return r * (z - mean * total) + shift


@coda.chain
def fused(
    x: Array,
    w1: Array,
    skip: Array,
    gamma: Array,
    beta: Array,
    w2: Array,
    implementation: coda.Implementation | None = None,
) -> Array:
    h, *moments = coda.gemm(x, w1, residual_moments, coda.tile(skip), implementation=implementation)
    folded = gamma[:, None] * w2
    rows, columns = map(coda.per_row, moments), map(coda.per_column, (folded.sum(0), beta @ w2))
    return coda.gemm(h, folded, normalise, *rows, *columns, implementation=implementation)


def inputs(rows: int, d: int) -> tuple[Array, ...]:
    keys = iter(jax.random.split(jax.random.key(0), 6))

    def normal(*shape: int, scale: float = 1.0) -> Array:
        return scale * jax.random.normal(next(keys), shape)

    x, skip = normal(rows, d).astype(jnp.bfloat16), (0.5 + normal(rows, d)).astype(jnp.bfloat16)
    w1, w2 = normal(d, d, scale=d**-0.5), normal(d, 2 * d, scale=d**-0.5)
    return x, w1, skip, 1 + normal(d, scale=0.2), normal(d, scale=0.2), w2


if __name__ == "__main__":
    from comparison import compare

    compare(fused, plain, inputs(rows=200, d=128))
