"""Gemma's MLP: RMSNorm with the weight `1 + γ`, then GeGLU on two accumulators.

The norm never makes an activation. `1 + γ` is folded into the weights, and the scale of each row
is applied after the GEMM. Weights are stored `[out, in]`, as in Gemma's checkpoints: that is the
faster layout for a pair.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import coda_jax as coda

EPS = 1e-6


def plain(x: Array, gamma: Array, w_gate: Array, w_up: Array, w_down: Array) -> Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.square(wide).mean(1, keepdims=True) + EPS)
    normed = (wide * (1 + gamma.astype(jnp.float32))[None]).astype(x.dtype)
    return (jax.nn.gelu(normed @ w_gate.T) * (normed @ w_up.T)) @ w_down.T


def geglu(gate: Array, up: Array, mean_square: Array) -> Array:
    r = jax.lax.rsqrt(mean_square + EPS)
    return jax.nn.gelu(r * gate) * (r * up)


@coda.chain
def fused(
    x: Array, gamma: Array, w_gate: Array, w_up: Array, w_down: Array, implementation: Any = None
) -> Array:
    mean_square = coda.per_row(jnp.square(x.astype(jnp.float32)).mean(1))
    scale = 1 + gamma.astype(jnp.float32)[None]
    weights = (scale * w_gate, scale * w_up)
    h = coda.gemm(x, weights, geglu, mean_square, transposed=True, implementation=implementation)
    return coda.gemm(h, w_down, transposed=True, implementation=implementation)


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
