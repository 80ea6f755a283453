"""`linear_cross_entropy`: the vocabulary projection and the loss, with no pass over the logits."""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from coda_jax import checks
from coda_jax.ops.loss import rules
from coda_jax.ops.loss.head import F32, Head, Inputs, LossStats
from coda_jax.pallas_kernels.kernel import COLUMN_MULTIPLE, ROW_MULTIPLE
from coda_jax.runtime import implementation as implementations
from coda_jax.runtime.implementation import Implementation
from coda_jax.runtime.sharding import Rows, cast_weight, vary_together

__all__ = ["LossStats", "linear_cross_entropy"]


def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    *,
    reduction: Literal["mean", "sum", "none"] = "mean",
    ignore_index: int = -100,
    bias: ArrayLike | None = None,
    soft_cap: float | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    chunk_size: int | None = None,
    return_stats: bool = False,
    transposed: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """The float32 softmax cross-entropy of `x @ w + bias` against integer labels.

    >>> import jax.numpy as jnp, coda_jax as coda
    >>> x, w = jnp.ones((3, 8), jnp.bfloat16), jnp.zeros((8, 257))
    >>> print(f"{coda.linear_cross_entropy(x, w, jnp.array([5, -100, 256])):.4f}")
    5.5491

    Args:
      x: `[..., d]`.
      w: `[d, vocab]`, or `[vocab, d]` with `transposed`, such as a tied embedding table.
      labels: `[...]`. A label outside the vocabulary, unless ignored, gives its token a NaN loss.
      reduction: `"mean"` divides by the tokens that count, on all devices, and is 0 without any.
        `"none"` gives each token's loss, differentiable under any cotangent.
      ignore_index: Tokens with this label have loss 0 and no gradient.
      bias: `[vocab]`.
      soft_cap: The logits become `soft_cap * tanh(logits / soft_cap)`.
      label_smoothing: This share of the target is spread over the whole vocabulary.
      z_loss: Adds `z_loss * logsumexp(logits) ** 2` to each token's loss.
      chunk_size: Keep the logits of at most this many rows alive on a device. With `"none"` the
        backward pass then computes them again.
      return_stats: Return `(loss, LossStats)`. The stats have no gradient.
      transposed: `w` is stored `[vocab, d]`.
      implementation: As for `gemm`.
    """
    x = checks.activation("x", x)
    w = checks.weight("w", w, x, transposed)
    vocabulary, labels = checks.columns(w, transposed), _labels(labels, x)
    bias = None if bias is None else checks.shaped("bias", bias, (vocabulary,)).astype(F32)
    implementations.check(implementation, x.dtype)
    _check_options(reduction, ignore_index, soft_cap, label_smoothing, z_loss, chunk_size)

    options = (soft_cap, label_smoothing, z_loss, return_stats, transposed, implementation)
    head = Head(vocabulary, ignore_index, *options)
    local = functools.partial(_on_device, head, chunk_size, reduction != "none")
    args, are_rows = (x, cast_weight(w, x.dtype), bias, labels), (True, False, False, True)
    loss, stats = Rows.of(jax.typeof(x)).map(local, args, are_rows, True, check_vma=True)
    if reduction != "none":
        loss = loss.sum()
    if reduction == "mean":
        loss /= jnp.maximum((labels != ignore_index).sum(), 1).astype(F32)
    return (loss, stats) if return_stats else loss


def _labels(labels: Any, x: jax.Array) -> jax.Array:
    labels = jnp.asarray(labels)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels must be integers, got {labels.dtype}")
    if labels.shape != x.shape[:-1]:
        raise ValueError(
            f"labels must have shape {x.shape[:-1]}, like x's rows; got {labels.shape}"
        )
    return labels.astype(jnp.int32)


def _check_options(
    reduction: Any, ignore_index: Any, soft_cap: Any, smoothing: Any, z_loss: Any, chunk_size: Any
) -> None:
    def within(value: Any, low: float, high: float = math.inf) -> bool:
        return isinstance(value, int | float) and low <= value <= high and math.isfinite(value)

    is_chunk = chunk_size is None or (isinstance(chunk_size, int) and chunk_size > 0)
    for name, value, is_valid, expected in (
        ("reduction", reduction, reduction in ("mean", "sum", "none"), "'mean', 'sum' or 'none'"),
        ("ignore_index", ignore_index, isinstance(ignore_index, int), "an integer"),
        ("soft_cap", soft_cap, soft_cap is None or within(soft_cap, 1e-30), "None or above 0"),
        ("label_smoothing", smoothing, within(smoothing, 0, 1), "a Python number from 0 to 1"),
        ("z_loss", z_loss, within(z_loss, 0), "a Python number, at least 0"),
        ("chunk_size", chunk_size, is_chunk, "None or a positive integer"),
    ):
        if not is_valid:
            raise ValueError(f"{name} must be {expected}, got {value!r}")


def _pad(x: jax.Array, axis: int, size: int, fill: int = 0) -> jax.Array:
    widths = [(0, size - extent if i == axis else 0) for i, extent in enumerate(x.shape)]
    return x if x.shape[axis] == size else jnp.pad(x, widths, constant_values=fill)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _on_device(
    head: Head, chunk_size: int | None, summed: bool, x: jax.Array, w: Any, bias: Any, labels: Any
) -> Any:
    """One device's losses, or their sum, and its stats.

    Padding is done here, on the inputs: left to the kernel it would cost a copy of the logits.
    """
    shape, count = labels.shape, labels.size
    chosen = head.implementation or implementations.default_implementation(x.dtype)
    on_kernel = chosen in ("mosaic", "interpret")
    multiple = ROW_MULTIPLE if on_kernel and (chunk_size or count) >= ROW_MULTIPLE else 1
    chunks = -(-count // (chunk_size // multiple * multiple)) if chunk_size else 1
    rows = _round_up(count, chunks * multiple)
    columns = _round_up(head.vocabulary, COLUMN_MULTIPLE if on_kernel else 1)

    arrays = [
        _pad(labels.reshape(count), 0, rows, head.ignore_index),
        _pad(x.reshape(count, -1), 0, rows),
        _pad(w, 0 if head.transposed else 1, columns),
    ]
    labels, x, w, *rest = vary_together(arrays + ([] if bias is None else [_pad(bias, 0, columns)]))
    inputs = Inputs(x, w, rest[0] if rest else None)
    rule = rules.plain if chosen == "autodiff" else rules.fused
    loss, stats = rule(head, chunks, summed, inputs, labels)

    def unpad(values: jax.Array) -> jax.Array:
        return values[:count].reshape(shape)

    return loss.reshape((1,) * len(shape)) if summed else unpad(loss), jax.tree.map(unpad, stats)
