"""A query or key projection with QK-norm and RoPE.

With `group=HEAD` the epilogue sees one head at a time, and may reduce over it and pair its columns.
"""

import jax
import jax.numpy as jnp
from jax import Array

import coda_jax as coda

HEAD, EPS = 64, 1e-6


def phases(rows: int) -> Array:
    return jnp.outer(jnp.arange(rows), 10_000.0 ** (-jnp.arange(0, HEAD, 2) / HEAD))


def plain(x: Array, w: Array, gamma: Array) -> Array:
    q = (x @ w).reshape(len(x), -1, HEAD)
    q *= jax.lax.rsqrt(jnp.square(q).mean(2, keepdims=True) + EPS) * gamma[None, None]
    turned = (q[..., : HEAD // 2] + 1j * q[..., HEAD // 2 :]) * jnp.exp(1j * phases(len(x)))[
        :, None
    ]
    return jnp.concatenate([turned.real, turned.imag], axis=2).reshape(len(x), -1)


def norm_rope(q: Array, gamma: Array, table: Array) -> Array:
    q *= jax.lax.rsqrt(jnp.square(q).mean(1, keepdims=True) + EPS) * gamma
    (a, b), (cos, sin) = jnp.split(q, 2, axis=1), jnp.split(table, 2, axis=1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=1)


def fused(
    x: Array, w: Array, gamma: Array, implementation: coda.Implementation | None = None
) -> Array:
    table = jnp.concatenate([jnp.cos(phases(len(x))), jnp.sin(phases(len(x)))], axis=1)
    operands = coda.per_column(jnp.tile(gamma, w.shape[1] // HEAD)), coda.repeated(table)
    return coda.gemm(x, w, norm_rope, *operands, group=HEAD, implementation=implementation)


def inputs(rows: int, d: int) -> tuple[Array, ...]:
    keys = jax.random.split(jax.random.key(0), 3)
    x = jax.random.normal(keys[0], (rows, d), jnp.bfloat16)
    w = jax.random.normal(keys[1], (d, 3 * HEAD)) * d**-0.5
    return x, w, 1 + 0.2 * jax.random.normal(keys[2], (HEAD,))


if __name__ == "__main__":
    from comparison import compare

    compare(fused, plain, inputs(rows=200, d=128))
