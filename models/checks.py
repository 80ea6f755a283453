"""Checks of settings and inputs, with errors that name the argument and what was expected."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike


def positive_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) <= 0:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")
    return int(value)


def positive_number(name: str, value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, got {value!r}")
    return float(value)


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return value


def float_dtype(name: str, value: DTypeLike) -> jnp.dtype:
    if value is None or not jnp.issubdtype(value, jnp.floating):
        raise TypeError(f"{name} must be a floating-point dtype, got {value!r}")
    return jnp.dtype(value)


def integers(name: str, value: ArrayLike, *shapes: tuple[int, ...]) -> jax.Array:
    """`value` as an integer array that has one of `shapes`, if any are given."""
    array = jnp.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    if shapes and array.shape not in shapes:
        expected = " or ".join(str(shape) for shape in dict.fromkeys(shapes))
        raise ValueError(f"{name} must have shape {expected}, got {array.shape}")
    return array.astype(jnp.int32)
