"""The residual stream, with the row statistic that the next norm will need."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from coda_jax import checks, epilogues
from coda_jax.autodiff.stage import Statistic, operand_key, statistic_p
from coda_jax.ir import graph
from coda_jax.ir.graph import Kind
from coda_jax.ir.trace import trace


def _mean_square(x: jax.Array) -> jax.Array:
    return jnp.mean(jnp.square(x.astype(jnp.float32)), axis=-1)


@jax.tree_util.register_pytree_node_class
class Stream:
    """An activation with its cached mean square, as `linear_residual` returns it.

    Passing it on to an op with a `norm` saves a pass over the activation. It cannot be edited:
    change `value` and make a new `Stream`, which computes the statistic afresh. It is a pytree so
    that it can cross `jit` and `scan`; do not change its leaves with `jax.tree.map`.

    >>> import jax.numpy as jnp, coda_jax as coda
    >>> stream = coda.Stream(jnp.ones((2, 4)))
    >>> coda.Stream(2 * stream.value).value.shape
    (2, 4)
    """

    __slots__ = ("_cached", "_value")

    def __init__(self, value: ArrayLike) -> None:
        self._value = checks.activation("value", value)
        self._cached = lax.stop_gradient(_mean_square(self._value))

    @property
    def value(self) -> jax.Array:
        return self._value

    def __repr__(self) -> str:
        return f"Stream({self._value!r})"

    def tree_flatten(self) -> tuple[tuple[Any, Any], None]:
        return (self._value, self._cached), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: tuple[Any, Any]) -> "Stream":
        stream = object.__new__(cls)
        stream._value, stream._cached = leaves
        return stream


def with_statistic(value: jax.Array, mean_square: jax.Array) -> Stream:
    """A stream from an epilogue's two results. Whoever reads the statistic differentiates it."""
    return Stream.tree_unflatten(None, (value, lax.stop_gradient(mean_square)))


def mean_square(stream: Stream, fused: bool) -> jax.Array:
    """The statistic as a function of the value. If `fused`, this must be called in a chain."""
    x = stream.value
    if not fused:
        return _mean_square(x)
    leaf = graph.operand(operand_key(0), Kind.TILE)
    traced = trace(epilogues.mean_square, [leaf], math.prod(x.shape[:-1]), x.shape[-1], None)
    return statistic_p.bind(x, stream._cached, statistic=Statistic(traced))
