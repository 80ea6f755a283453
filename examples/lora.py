"""A LoRA update on a frozen weight, added before the activation.

The frozen weight gets no gradient GEMM, and both paths to `x` share one backward accumulator.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import coda_jax as coda

RANK, SCALE = 16, 2.0


def plain(x: Array, w: Array, a: Array, b: Array) -> Array:
    return jax.nn.silu(x @ (jax.lax.stop_gradient(w) + SCALE * a @ b))


def adapted_silu(update: Array, base: Array) -> Array:
    return jax.nn.silu(base + SCALE * update)


@coda.chain
def fused(x: Array, w: Array, a: Array, b: Array, implementation: Any = None) -> Array:
    base = coda.gemm(x, jax.lax.stop_gradient(w), implementation=implementation)
    low = coda.gemm(x, a, implementation=implementation)
    return coda.gemm(low, b, adapted_silu, coda.tile(base), implementation=implementation)


def inputs(rows: int, d: int) -> tuple[Array, ...]:
    keys = iter(jax.random.split(jax.random.key(0), 4))

    def normal(*shape: int, scale: float = 1.0) -> Array:
        return scale * jax.random.normal(next(keys), shape)

    x, w = normal(rows, d).astype(jnp.bfloat16), normal(d, d, scale=d**-0.5).astype(jnp.bfloat16)
    return x, w, normal(d, RANK, scale=d**-0.5), normal(RANK, d, scale=0.1)


if __name__ == "__main__":
    from comparison import compare

    compare(fused, plain, inputs(rows=200, d=128))
