"""An MLP with biases and GELU. The backward GEMM of `w2` also pulls back GELU and `b1`."""

import jax
import jax.numpy as jnp
from jax import Array

import coda_jax as coda


def plain(x: Array, w1: Array, b1: Array, w2: Array, b2: Array) -> Array:
    return jax.nn.gelu(x @ w1 + b1[None]) @ w2 + b2[None]


def bias_gelu(z: Array, b: Array) -> Array:
    return jax.nn.gelu(z + b)


@coda.chain
def fused(
    x: Array,
    w1: Array,
    b1: Array,
    w2: Array,
    b2: Array,
    implementation: coda.Implementation | None = None,
) -> Array:
    h = coda.gemm(x, w1, bias_gelu, coda.per_column(b1), implementation=implementation)
    return coda.gemm(h, w2, jnp.add, coda.per_column(b2), implementation=implementation)


def inputs(rows: int, d: int) -> tuple[Array, ...]:
    keys = iter(jax.random.split(jax.random.key(0), 5))

    def normal(*shape: int, scale: float = 1.0) -> Array:
        return (scale * jax.random.normal(next(keys), shape)).astype(jnp.bfloat16)

    w1, w2 = normal(d, 4 * d, scale=d**-0.5), normal(4 * d, d, scale=(4 * d) ** -0.5)
    return normal(rows, d), w1, normal(4 * d, scale=0.5), w2, normal(d, scale=0.5)


if __name__ == "__main__":
    from comparison import compare

    compare(fused, plain, inputs(rows=200, d=128))
