"""A weight's gradient, summed over micro-batches in one float32 buffer.

Each product is added to the buffer in place, so it is never stored or rounded to bfloat16.
"""

import jax
import jax.numpy as jnp
from jax import Array

import coda_jax as coda

MICRO_BATCHES = 3


def plain(xs: Array, dys: Array, total: Array) -> Array:
    _, pullback = jax.vjp(lambda w: xs.astype(jnp.float32) @ w, jnp.zeros_like(total))
    return total + pullback(dys.astype(jnp.float32))[0]


def fused(
    xs: Array, dys: Array, total: Array, implementation: coda.Implementation | None = None
) -> Array:
    def add(total: Array, batch: tuple[Array, Array]) -> tuple[Array, None]:
        x, dy = batch
        return coda.gemm(x.T, dy, add_to=total, implementation=implementation), None

    return jax.lax.scan(add, total, (xs, dys))[0]


def inputs(rows: int, d: int) -> tuple[Array, ...]:
    keys = jax.random.split(jax.random.key(0), 3)
    xs, dys = (jax.random.normal(k, (MICRO_BATCHES, rows, d), jnp.bfloat16) for k in keys[:2])
    return xs, dys, jax.random.normal(keys[2], (d, d))


if __name__ == "__main__":
    from comparison import compare

    compare(fused, plain, inputs(rows=200, d=128))
