"""An MLP with a squared ReLU: the smallest chain of two stages."""

import jax
import jax.numpy as jnp
from jax import Array

import coda_jax as coda


def squared_relu(z: Array) -> Array:
    return jnp.square(jax.nn.relu(z))


def plain(x: Array, w1: Array, w2: Array) -> Array:
    return squared_relu(x @ w1) @ w2


@coda.chain
def fused(
    x: Array, w1: Array, w2: Array, implementation: coda.Implementation | None = None
) -> Array:
    h = coda.gemm(x, w1, squared_relu, implementation=implementation)
    return coda.gemm(h, w2, implementation=implementation)


def inputs(rows: int, d: int) -> tuple[Array, ...]:
    keys = iter(jax.random.split(jax.random.key(0), 3))

    def normal(*shape: int, scale: float = 1.0) -> Array:
        return (scale * jax.random.normal(next(keys), shape)).astype(jnp.bfloat16)

    w1, w2 = normal(d, 4 * d, scale=d**-0.5), normal(4 * d, d, scale=(4 * d) ** -0.5)
    return normal(rows, d), w1, w2


if __name__ == "__main__":
    from comparison import compare

    compare(fused, plain, inputs(rows=200, d=128))
