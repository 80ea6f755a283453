"""A LoRA update on a frozen weight, with an activation as the epilogue.

The low-rank pair is one more step of the same GEMM, and the frozen weight gets no gradient GEMM.
"""

import jax
import jax.numpy as jnp
from jax import Array

import coda_jax as coda

RANK, SCALE = 16, 2.0


def plain(x: Array, w: Array, a: Array, b: Array) -> Array:
    return jax.nn.silu(x @ (jax.lax.stop_gradient(w) + SCALE * a @ b))


def fused(
    x: Array, w: Array, a: Array, b: Array, implementation: coda.Implementation | None = None
) -> Array:
    adapted = coda.LowRank(coda.freeze(w), a, b, scale=SCALE)
    return coda.gemm(x, adapted, jax.nn.silu, implementation=implementation)


def inputs(rows: int, d: int) -> tuple[Array, ...]:
    keys = iter(jax.random.split(jax.random.key(0), 4))

    def normal(*shape: int, scale: float = 1.0) -> Array:
        return scale * jax.random.normal(next(keys), shape)

    x, w = normal(rows, d).astype(jnp.bfloat16), normal(d, d, scale=d**-0.5).astype(jnp.bfloat16)
    return x, w, normal(d, RANK, scale=d**-0.5), normal(RANK, d, scale=0.1)


if __name__ == "__main__":
    from comparison import compare

    compare(fused, plain, inputs(rows=200, d=128))
