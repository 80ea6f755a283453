"""The loss head's `custom_vjp`: whole, or in chunks of rows that bound the logits' memory."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from coda_jax.autodiff import custom_rule
from coda_jax.ops.loss.head import F32, Head, Inputs
from coda_jax.runtime.sharding import vary


def _scan(step: Callable, carry: Any, rows: Any, chunks: int) -> tuple[Any, Any]:
    """`lax.scan` over equal chunks of `rows`, with the per-row results joined again."""
    if chunks == 1:
        return step(carry, rows)
    split = jax.tree.map(lambda x: x.reshape(chunks, -1, *x.shape[1:]), rows)
    carry, results = lax.scan(step, carry, split)
    return carry, jax.tree.map(lambda x: lax.collapse(x, 0, 2), results)


def _chunked_gradients(
    head: Head, chunks: int, inputs: Inputs, labels: jax.Array, cotangent: jax.Array, wanted: Inputs
) -> tuple[Any, Inputs]:
    """The losses with their stats, and the gradients, summed over the chunks in float32."""

    def step(sums: Any, rows: Any) -> tuple[Any, Any]:
        x, labels, cotangent = rows
        chunk = inputs._replace(x=x)
        losses, stats, softmax = head.softmax(chunk, labels)
        dx, *more = head.gradients(chunk, labels, softmax, cotangent, wanted, F32)
        return jax.tree.map(jnp.add, sums, more), ((losses, stats), dx)

    varying = jax.typeof(inputs.x).manual_axis_type.varying
    pairs = zip(inputs[1:], wanted[1:], strict=True)
    zeros = [vary(jnp.zeros(x.shape, F32), varying) if want else None for x, want in pairs]
    sums, (results, dx) = _scan(step, zeros, (inputs.x, labels, cotangent), chunks)
    return results, Inputs(dx, *sums)


def plain(head: Head, chunks: int, summed: bool, inputs: Inputs, labels: jax.Array) -> Any:
    """The losses, or their sum, and the stats."""

    def step(_: None, rows: Any) -> tuple[None, Any]:
        return None, head.losses(inputs._replace(x=rows[0]), rows[1])

    losses, stats = _scan(step, None, (inputs.x, labels), chunks)[1]
    return losses.sum() if summed else losses, stats


def fused(head: Head, chunks: int, summed: bool, inputs: Inputs, labels: jax.Array) -> Any:
    """`plain`, with gradients that make no pass over the logits."""
    tree: Any
    arrays, tree = jax.tree.flatten((inputs, labels))

    def forward(arrays: Sequence[Any], perturbed: Sequence[bool]) -> tuple[Any, Any]:
        (inputs, labels), (wanted, _) = tree.unflatten(arrays), tree.unflatten(perturbed)
        kept: Any = None
        if chunks == 1:
            losses, stats, kept = head.softmax(inputs, labels)
        elif summed:
            # Every row will get the same cotangent, so the gradients are known up to that factor.
            ones = jnp.ones_like(labels, F32)
            (losses, stats), kept = _chunked_gradients(head, chunks, inputs, labels, ones, wanted)
        else:
            losses, stats = plain(head, chunks, summed, inputs, labels)
        flags = [() if want else None for want in wanted]  # Static, as the structure of a tree.
        return (losses.sum() if summed else losses, stats), (inputs, labels, kept, flags)

    def backward(saved: Any, cotangents: Any) -> list[Any]:
        (inputs, labels, kept, flags), (cotangent, stats) = saved, cotangents
        if stats is not None and stats.logsumexp is not None:
            raise TypeError(
                "stats.logsumexp has no gradient. Use z_loss to train on it, or stop_gradient"
            )
        if cotangent is None:
            return [None] * len(arrays)
        wanted = Inputs(*(flag is not None for flag in flags))
        per_row = jnp.broadcast_to(cotangent, labels.shape)
        if chunks == 1:
            gradients = head.gradients(inputs, labels, kept, per_row, wanted, inputs.w.dtype)
        elif summed:
            gradients = jax.tree.map(lambda g: cotangent * g, kept)
        else:
            gradients = _chunked_gradients(head, chunks, inputs, labels, per_row, wanted)[1]
        pairs = [(g, x) for g, x in zip(gradients, inputs, strict=True) if x is not None]
        results = [*(None if g is None else g.astype(x.dtype) for g, x in pairs), None]
        # XLA would put off the weight's gradient, and keep the logits alive until then.
        return lax.optimization_barrier(results) if chunks == 1 else results

    def primal(arrays: Sequence[Any]) -> Any:
        return plain(head, chunks, summed, *tree.unflatten(arrays))

    return custom_rule.apply(primal, forward, backward, arrays, spare=len(inputs))
