"""The three products of the loss head in FP8.

Rounding everything to e4m3 would not do, so four small parts stay out of it:

- A few channels of a trained model's last activation carry most of each logit. The largest are one
  16-bit step at the end of the forward product.
- The label's entry outweighs the rest of its row of the softmax gradient, by the size of the
  vocabulary at first. It is a gather for `x` and a scatter for `w`, both in float32.
- The other entries are scaled by their row's largest, which the forward epilogue finds.
- Those under 3e-5 of that are subnormal, and a rare token's gradient is made of them. Most round to
  zero, and the others more often up than down. A 16-bit product over a sample of the rows takes
  that bias out of the weight's gradient.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from coda_jax.fp8 import casts, scales, weights
from coda_jax.implementation import Implementation
from coda_jax.ops.loss.chunks import FEW_CHUNKS, ROW_MULTIPLE, round_up
from coda_jax.ops.loss.head import F32, HeadInputs, weighted
from coda_jax.runtime import bare
from coda_jax.runtime.product import FP8, LAST, Factor, Pair, Product
from coda_jax.sharding import ProductPlacement, Rows, varying_axes

STORED = jnp.dtype(jnp.bfloat16)  # The softmax gradient, until its rows' maxima are known.
_CHANNELS = 64  # One step of the kernel along K.
_STRIDE = 31  # Of a sample of rows. It is odd, so that it visits every position of a sequence.
_FEWEST_SAMPLED = 64  # Fewer rows get a shorter stride, so that about this many are taken.
_LEAST_NORMAL = float(jnp.finfo(FP8).smallest_normal)
_SUBNORMAL_STEP = float(jnp.finfo(FP8).smallest_subnormal)
LOST_DTYPE = jnp.dtype(jnp.float8_e5m2)  # It spans 31 powers of two below half a subnormal step.
_LOST_UNIT = _SUBNORMAL_STEP / 2**16
_LEAST_SHARE = 2.0**-7  # A row of `x` keeps its digits down to this share of e4m3's range.
_SMALLEST_CHUNK = 4096  # With fewer rows, adding up the weight's gradient slows its product.


class Fp8Table(NamedTuple):
    """The head's weight in FP8, and its rows for the `channels` of `x` in 16 bits, as `[N, K]`."""

    weight: weights.QuantisedWeight[jax.Array]
    channels: jax.Array
    exact: jax.Array


class TableGradient(NamedTuple):
    """`x.T @ p` as `[vocab, d]`, in two parts.

    Attributes:
      rounded: The float32 product of the factors in e4m3.
      lost, sampled: For a sample of the rows, what rounding takes from `p`'s subnormal entries, and
        `x`. Each such error is tiny and there are many, so `lost.T @ sampled` tells their sum.
    """

    rounded: jax.Array
    lost: jax.Array
    sampled: jax.Array


def chunk_size(rows: int) -> int | None:
    """A chunk has its logits in 16 bits and twice in 8, so a large head runs in several."""
    chunks = min(FEW_CHUNKS, rows // _SMALLEST_CHUNK)
    return round_up(-(-rows // chunks), ROW_MULTIPLE) if chunks > 1 else None


def stride(rows: int) -> int:
    return min(_STRIDE, rows // _FEWEST_SAMPLED | 1)


def sample(x: jax.Array) -> jax.Array:
    """An evenly spaced sample of the rows."""
    return x[:: stride(len(x))]


def quantise(
    inputs: HeadInputs,
    label_weights: jax.Array,
    counted: jax.Array,
    transposed: bool,
    implementation: Implementation | None,
) -> Fp8Table:
    """Quantises `w`, and picks the channels that add the most to the logits of the labels.

    `label_weights` is the weight of each label's logit, for the `sample` of the rows.
    """
    inputs = lax.stop_gradient(inputs)
    few = inputs._replace(x=sample(inputs.x), statistics=tuple(map(sample, inputs.statistics)))
    w = inputs.w
    terms = few.normalised().x * label_weights
    shares = jnp.square(terms / scales.row_amax(terms)[:, None])
    scores = jnp.where(jnp.isfinite(shares) & sample(counted)[:, None], shares, 0.0).sum(0)
    channels = lax.top_k(scores, min(_CHANNELS, -(-len(scores) // 4)))[1].sort()
    exact = w[:, channels] if transposed else w[channels].T
    weight = weights.quantise(
        w, transposed=transposed, both=True, mesh=None, implementation=implementation
    )
    return Fp8Table(weight, channels, exact)


def logit_factors(x: jax.Array, table: Fp8Table) -> Product:
    """The factors of `x @ w`. Each row has its own scale, so that no row can spoil another."""
    is_exact = (jnp.arange(x.shape[1])[:, None] == table.channels[None]).any(1)
    rest = jnp.where(is_exact[None], 0, x)
    scale = scales.scale_for(scales.row_amax(rest))
    values = (rest.astype(F32) * (1 / scale)[:, None]).astype(FP8)
    # Without a barrier, XLA folds the gathers' transposes into a product that a CPU cannot run.
    left, right = lax.optimization_barrier((x[:, table.channels], table.exact))
    # The 16-bit pair will be divided by the FP8 pair's scales. For `right` that must be a power of
    # two, since a second rounding of it would move a token's logit the same way in every row.
    mantissa, _ = jnp.frexp(table.weight.scale)
    return [
        Pair(
            Factor(values, LAST, scale, "each row's maximum"),
            (weights.weight_factor(table.weight),),
        ),
        Pair(Factor(left, scale=1 / mantissa), (Factor(right, scale=mantissa),)),
    ]


def backward_products(
    x: jax.Array | None,
    table: Fp8Table | None,
    p: jax.Array,
    amax: jax.Array,
    scale: jax.Array,
    implementation: Implementation | None,
) -> tuple[jax.Array | None, TableGradient | None]:
    """With `g = scale * p`, the float32 `g @ w.T` and `x.T @ g`, from one pass that casts `p`.

    Args:
      x: None leaves out the second product.
      table: None leaves out the first.
      amax: The largest magnitude in each row of `p`.
      scale: One for each row. Where it is 0, the row of `x` may hold anything.
    """
    if x is None and table is None:
        return None, None
    # The weight's gradient sums over rows, so their scales must go into its factors. A row's scale
    # goes into `x` as far as `x` keeps its precision in e4m3, and the remainder goes into `p`.
    unit = scales.scale_for(amax)
    sizes = jnp.nan_to_num(jnp.abs(scale * unit))
    shares = sizes / jnp.maximum(sizes.max() * _LEAST_SHARE, jnp.finfo(F32).tiny)
    multipliers = jnp.clip(shares, _LEAST_SHARE, 1.0) / unit
    remaining = (scale / multipliers)[:, None]

    cast = functools.partial(casts.cast, rows=Rows.of(jax.typeof(p)), implementation=implementation)
    plain_scale, flipped_scale = (None if a is None else jnp.float32(1) for a in (table, x))
    plain, flipped = cast(p, plain_scale, flipped_scale, multipliers)
    origin = "each row's maximum, from its epilogue"
    dx = dw = None
    if table is not None and plain is not None:
        factors = Factor(plain, origin=origin), weights.weight_factor(table.weight, backward=True)
        dx = weighted(remaining, _multiply("head_input_gradient", *factors, implementation))
    if x is not None and flipped is not None:
        scaled = weighted(remaining, x).astype(STORED)
        x_scale = scales.tensor_scale(scales.row_amax(scaled))
        _, narrow = cast(scaled, None, x_scale)
        assert narrow is not None
        factors = Factor(flipped, origin=origin), Factor(narrow, LAST, x_scale)
        few = sample(p) * sample(multipliers)[:, None]
        error = few - _SUBNORMAL_STEP * jnp.round(few / _SUBNORMAL_STEP)
        lost = jnp.where(jnp.abs(few) < _LEAST_NORMAL, error / _LOST_UNIT, 0.0)
        sampled = sample(scaled).astype(F32) * (_LOST_UNIT * len(p) / len(few))
        rounded = _multiply("head_weight_gradient", *factors, implementation)
        dw = TableGradient(rounded, lost.astype(LOST_DTYPE), sampled.astype(STORED))
    return dx, dw


def _multiply(
    name: str, left: Factor, right: Factor, implementation: Implementation | None
) -> jax.Array:
    """An FP8 product with exact sums and a float32 result, since the labels' terms cancel most."""
    whole = Rows((), None, (), varying_axes([left.values]))
    placement = ProductPlacement.rows_as_k(whole)
    return bare.WeightGradient(name, left, right, placement, implementation).in_float32(F32)
