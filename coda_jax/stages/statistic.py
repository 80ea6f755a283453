"""A row's mean square, cached by whoever made the row, and differentiated by whoever reads it."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend import core

from coda_jax import epilogues
from coda_jax.ir import graph
from coda_jax.ir.graph import FLOAT, Kind
from coda_jax.ir.trace import Traced, trace
from coda_jax.stages.stage import operand_key


def mean_square(x: jax.Array) -> jax.Array:
    return jnp.mean(jnp.square(x.astype(FLOAT)), axis=-1)


@jax.custom_jvp
def from_cache(x: jax.Array, cached: jax.Array) -> jax.Array:
    """`mean_square(x)`, whose value is `cached`."""
    return cached


@from_cache.defjvp
def _(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    return from_cache(*primals), jax.jvp(mean_square, primals[:1], tangents[:1])[1]


@dataclasses.dataclass(frozen=True, eq=False)
class Statistic:
    """`from_cache` as a step of a plan.

    Its pullback is tile-local, so it joins the epilogue that sums the other cotangents of `x`.
    """

    traced: Traced

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> "Statistic":
        leaf = graph.operand(operand_key(0), Kind.TILE)
        return cls(trace(epilogues.mean_square, [leaf], math.prod(shape[:-1]), shape[-1], None))


statistic_p = core.Primitive("coda_statistic")  # `from_cache`, inside a chain.
statistic_p.def_abstract_eval(lambda x, cached: cached)


class Measure:
    """The step that fills the cache: `mean_square(x)`, with no gradient."""


def measured(x: ShapedArray) -> ShapedArray:
    sharding = x.sharding.update(spec=jax.P(*x.sharding.spec[: x.ndim - 1]))
    return x.update(shape=x.shape[:-1], dtype=FLOAT, sharding=sharding, weak_type=False)


measure_p = core.Primitive("coda_measure")
measure_p.def_abstract_eval(measured)
