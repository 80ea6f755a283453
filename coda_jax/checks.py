"""Checks on arguments that several ops share. Each error names the argument."""

from typing import Any

import jax
import jax.numpy as jnp


def floats(name: str, value: Any) -> jax.Array:
    if not hasattr(value, "dtype") or not hasattr(value, "shape"):
        raise TypeError(f"{name} must be an array, got {type(value).__name__}")
    array = jnp.asarray(value)
    if array.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        raise TypeError(f"{name} must be bfloat16, float16 or float32, got {array.dtype}")
    return array


def activation(name: str, value: Any) -> jax.Array:
    x = floats(name, value)
    if x.ndim == 0 or x.size == 0:
        raise ValueError(f"{name} must have shape [..., K] and not be empty, got {x.shape}")
    return x


def weight(name: str, value: Any, x: jax.Array, transposed: bool) -> jax.Array:
    w, k = floats(name, value), x.shape[-1]
    if not isinstance(transposed, bool):
        raise TypeError(f"transposed must be True or False, got {transposed!r}")
    if w.ndim != 2 or w.shape[1 if transposed else 0] != k or w.size == 0:
        expected = f"[N, {k}], as transposed=True" if transposed else f"[{k}, N]"
        raise ValueError(f"{name} must have shape {expected}, for x of {x.shape}; got {w.shape}")
    return w


def columns(w: jax.Array, transposed: bool) -> int:
    return w.shape[0 if transposed else 1]


def shaped(name: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    array = floats(name, value)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    return array
