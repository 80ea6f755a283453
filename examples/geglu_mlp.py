"""Gemma's MLP: RMSNorm with the weight `1 + γ`, then GeGLU on two accumulators.

Weights are stored `[out, in]`, as in Gemma's checkpoints: that is the faster layout for a pair.
The norm is plain JAX. Deferring it pays when a GEMM before this one gives its statistic for free,
as in `deferred_layer_norm.py`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import coda_jax as coda

EPS = 1e-6


def norm(x: Array, gamma: Array) -> Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.square(wide).mean(1, keepdims=True) + EPS)
    return (wide * (1 + gamma.astype(jnp.float32))[None]).astype(x.dtype)


def geglu(gate: Array, up: Array) -> Array:
    return jax.nn.gelu(gate) * up


def plain(x: Array, gamma: Array, w_gate: Array, w_up: Array, w_down: Array) -> Array:
    normed = norm(x, gamma)
    return geglu(normed @ w_gate.T, normed @ w_up.T) @ w_down.T


@coda.chain
def fused(
    x: Array,
    gamma: Array,
    w_gate: Array,
    w_up: Array,
    w_down: Array,
    implementation: coda.Implementation | None = None,
) -> Array:
    options: dict[str, Any] = {"transposed": True, "implementation": implementation}
    h = coda.gemm(norm(x, gamma), (w_gate, w_up), geglu, **options)
    return coda.gemm(h, w_down, **options)


def inputs(rows: int, d: int) -> tuple[Array, ...]:
    keys = iter(jax.random.split(jax.random.key(0), 5))

    def normal(*shape: int, scale: float = 1.0) -> Array:
        return (scale * jax.random.normal(next(keys), shape)).astype(jnp.bfloat16)

    w_gate, w_up = normal(4 * d, d, scale=d**-0.5), normal(4 * d, d, scale=d**-0.5)
    w_down = normal(d, 4 * d, scale=(4 * d) ** -0.5)
    return normal(rows, d, scale=3.0), normal(d, scale=0.2), w_gate, w_up, w_down


if __name__ == "__main__":
    from comparison import compare

    compare(fused, plain, inputs(rows=200, d=128))
