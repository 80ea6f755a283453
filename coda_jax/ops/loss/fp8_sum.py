"""The weight's gradient of the FP8 head, summed over chunks of rows.

The sum is float32, since the labels' terms cancel most of the product, and it is as large as a
chunk's logits. So a chunk makes no pass over it: cuBLAS adds the product in place, and the labels'
terms touch only their own rows. The small parts that reach every row are added once, at the end.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from coda_jax.ops.loss import fp8
from coda_jax.ops.loss.chunks import round_up
from coda_jax.ops.loss.head import F32
from coda_jax.runtime import bare
from coda_jax.runtime.product import FIRST, Factor

_LARGEST_SAMPLE = 0.25  # Of a chunk. Where all chunks' samples are more, they are not kept.
_K_MULTIPLE = 8  # cuBLAS's.


class Fp8Term(NamedTuple):
    """One chunk's part of the gradient.

    Attributes:
      columns, of_labels: Each row's label, and what it adds to that label's gradient.
      uniform: What smoothing takes from every token's gradient.
    """

    product: fp8.TableGradient
    columns: jax.Array
    of_labels: jax.Array
    uniform: jax.Array | None


class _Samples(NamedTuple):
    """The `lost` and `sampled` rows of the chunks so far, of which there are `filled`."""

    lost: jax.Array
    sampled: jax.Array
    filled: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fp8Sum:
    """A `WeightSum`. `array` is `[vocab, d]`, whether or not the weight is `transposed`."""

    array: jax.Array
    uniform: jax.Array
    samples: _Samples | None
    transposed: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def zeros(cls, shape: tuple[int, ...], transposed: bool, chunks: int, size: int) -> "Fp8Sum":
        width, d = shape if transposed else shape[::-1]
        rows, samples = round_up(chunks * -(-size // fp8.stride(size)), _K_MULTIPLE), None
        if rows <= _LARGEST_SAMPLE * size:
            lost = jnp.zeros((rows, width), fp8.LOST_DTYPE)
            samples = _Samples(lost, jnp.zeros((rows, d), fp8.STORED), jnp.int32(0))
        return cls(jnp.zeros((width, d), F32), jnp.zeros(d, F32), samples, transposed)

    def plus(self, term: Fp8Term) -> "Fp8Sum":
        (rounded, *new), array, samples = term.product, self.array, self.samples
        if samples is None:
            array += _product(new[0], new[1], F32)
        else:
            lost, sampled = (
                lax.dynamic_update_slice_in_dim(kept, rows, samples.filled, 0)
                for kept, rows in zip(samples[:2], new, strict=True)
            )
            samples = _Samples(lost, sampled, samples.filled + len(new[0]))
        array = (array + rounded).at[term.columns].add(term.of_labels, mode="promise_in_bounds")
        uniform = self.uniform if term.uniform is None else self.uniform + term.uniform
        return Fp8Sum(array, uniform, samples, self.transposed)

    def total(self) -> jax.Array:
        array = self.array - self.uniform[None]
        if self.samples is not None:
            array += _product(self.samples.lost, self.samples.sampled, fp8.STORED).astype(F32)
        return array if self.transposed else array.T


def _product(lost: jax.Array, sampled: jax.Array, dtype: np.dtype) -> jax.Array:
    factors = Factor(lost.astype(sampled.dtype), FIRST), Factor(sampled, FIRST)
    return bare.multiply("head_lost_gradient", *factors, dtype)
