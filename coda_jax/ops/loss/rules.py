"""The loss head's `custom_vjp`: on all rows at once, or in chunks of the rows that count."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from coda_jax.autodiff import custom_rule
from coda_jax.ops.loss import chunks, norm
from coda_jax.ops.loss.head import ByInput, Gradients, Head, Inputs, Losses, LossStats, Softmax
from coda_jax.ops.loss.masks import F32, weighted


class Tokens(NamedTuple):
    """The arguments that have no gradient.

    Attributes:
      r: Each row's `rsqrt(mean_square + eps)`, if there is a norm.
      share: What each row's loss is multiplied by in their sum; None if they are not summed.
    """

    labels: jax.Array
    r: jax.Array | None
    share: jax.Array | None

    def reduced(self, losses: Losses) -> Losses:
        if self.share is None:
            return losses
        return losses._replace(values=losses.values.sum() * self.share)

    def per_row(self, cotangent: jax.Array | float) -> jax.Array:
        """The cotangent of each row's loss, from that of the result."""
        factor = 1.0 if self.share is None else self.share
        return jnp.broadcast_to(cotangent * factor, self.labels.shape)


class Saved(NamedTuple):
    """What the forward rule leaves for the backward one.

    Attributes:
      wanted: `()` for each input that needs a gradient and None for the rest, which is static.
      softmax: Kept if all rows ran at once and the gradients are still to be formed.
      gradients: For a cotangent of 1, if the forward rule formed them.
    """

    inputs: Inputs
    tokens: Tokens
    wanted: ByInput[tuple[()] | None]
    softmax: Softmax | None
    gradients: Gradients | None


@dataclasses.dataclass(frozen=True)
class Rule:
    """The loss of one device's rows, and its gradients.

    Attributes:
      chunk_size: The rows of a chunk; None if all rows may run at once.
    """

    head: Head
    chunk_size: int | None

    def unfused(self, inputs: Inputs, tokens: Tokens, eps: float) -> Losses:
        """The losses, for JAX to differentiate. A row of `x` that is not finite has no gradient."""
        is_finite = jnp.isfinite(inputs.x).all(1)
        inputs = inputs._replace(x=jnp.where(is_finite[:, None], inputs.x, 0))
        if inputs.gain is not None:
            tokens = tokens._replace(r=lax.rsqrt(jnp.square(inputs.x.astype(F32)).mean(1) + eps))
        losses, stats = self._losses(inputs, tokens, self.chunk_size, skip=False)
        poison = jnp.where(is_finite, 0.0, jnp.nan)
        stats = stats and stats._replace(logsumexp=stats.logsumexp + poison)
        return tokens.reduced(Losses(losses + jnp.where(self._counted(tokens), poison, 0), stats))

    def fused(self, inputs: Inputs, tokens: Tokens) -> Losses:
        """The losses, with gradients that make no pass over the logits."""
        arrays, tree = jax.tree.flatten((inputs, tokens))
        count = len(arrays)  # The rules outlive this trace, so they must not hold its arrays.

        def primal(arrays: Sequence[jax.Array]) -> Losses:
            return self._primal(*jax.tree.unflatten(tree, arrays))

        def forward(arrays: Sequence[jax.Array], perturbed: Sequence[bool]) -> tuple[Losses, Saved]:
            wanted = ByInput(*map(bool, jax.tree.unflatten(tree, perturbed)[0].differentiable))
            inputs, tokens = jax.tree.unflatten(tree, arrays)
            return self._forward(inputs, tokens, wanted)

        def backward(saved: Saved, cotangents: Losses) -> list[jax.Array | None]:
            if cotangents.stats is not None and cotangents.stats.logsumexp is not None:
                raise TypeError(
                    "stats.logsumexp has no gradient. Use z_loss to train on it, or stop_gradient"
                )
            found = [] if cotangents.values is None else self._backward(saved, cotangents.values)
            return found + [None] * (count - len(found))

        return custom_rule.apply(primal, forward, backward, arrays, spare=len(ByInput._fields) + 2)

    def _primal(self, inputs: Inputs, tokens: Tokens) -> Losses:
        def in_chunks(size: int | None) -> Losses:
            return self._losses(inputs, tokens, size, skip=not self.head.stats)

        return tokens.reduced(self._fastest(in_chunks, tokens, self._skipping(inputs, False)))

    def _forward(
        self, inputs: Inputs, tokens: Tokens, wanted: ByInput[bool]
    ) -> tuple[Losses, Saved]:
        skipping, softmax, gradients = self._skipping(inputs, wanted.w), None, None
        if tokens.share is not None and (self.chunk_size or skipping):
            # Every row will get the same cotangent, so the gradients are known up to that factor.
            def in_chunks(size: int | None) -> tuple[Losses, Gradients]:
                return self._with_gradients(inputs, tokens, tokens.per_row(1.0), wanted, size)

            losses, gradients = self._fastest(in_chunks, tokens, skipping)
        elif self.chunk_size:
            losses = self._primal(inputs, tokens)
        else:
            losses, softmax = self.head.softmax(norm.normalised(inputs, tokens.r), tokens.labels)
        flags = ByInput(*(() if want else None for want in wanted))
        return tokens.reduced(losses), Saved(inputs, tokens, flags, softmax, gradients)

    def _backward(self, saved: Saved, cotangent: jax.Array) -> list[jax.Array | None]:
        """The gradient of each input that is not None."""
        inputs, tokens, flags, softmax, gradients = saved
        wanted, per_row = ByInput(*(flag is not None for flag in flags)), tokens.per_row(cotangent)
        if gradients is not None:
            gradients = jax.tree.map(lambda g: weighted(cotangent, g), gradients)
        elif softmax is not None:
            gradients = self._gradients(inputs, tokens, softmax, per_row, wanted, inputs.w.dtype)
        else:
            gradients = self._with_gradients(inputs, tokens, per_row, wanted, self.chunk_size)[1]
        pairs = zip(gradients, inputs.differentiable, strict=True)
        results = [_cast(g, x.dtype) for g, x in pairs if x is not None]
        # XLA would put off the weight's gradient, and keep the logits alive until then.
        return results if softmax is None else lax.optimization_barrier(results)

    def _counted(self, tokens: Tokens) -> jax.Array:
        return tokens.labels != self.head.ignore_index

    def _skipping(self, inputs: Inputs, sums_weight_gradient: bool) -> chunks.Skipping | None:
        if self.chunk_size or self.head.stats:
            return None
        rows, width = inputs.x.shape
        sum_width = width * _kept_dtype(inputs).itemsize // inputs.x.dtype.itemsize
        return chunks.skipping(rows, sum_width if sums_weight_gradient else 0)

    def _fastest[T](
        self, in_chunks: Callable[[int | None], T], tokens: Tokens, skipping: chunks.Skipping | None
    ) -> T:
        """`in_chunks(size)` if few enough rows count, and else the call that skips none."""
        if skipping is None:
            return in_chunks(self.chunk_size)
        is_sparse = chunks.needed(self._counted(tokens), skipping.size) <= skipping.most
        return lax.cond(is_sparse, lambda: in_chunks(skipping.size), lambda: in_chunks(None))

    def _chunk(self, inputs: Inputs, tokens: Tokens, rows: jax.Array) -> tuple[Inputs, Tokens]:
        """The rows with these numbers. One that is out of range is an ignored row of zeros."""
        labels = _take(tokens.labels, rows, self.head.ignore_index)
        r = None if tokens.r is None else _take(tokens.r, rows)
        return inputs._replace(x=_take(inputs.x, rows)), tokens._replace(labels=labels, r=r)

    def _no_losses(self, tokens: Tokens) -> Losses:
        zeros = jnp.zeros(tokens.labels.shape, F32)
        return Losses(zeros, LossStats(zeros, zeros.astype(jnp.int32)) if self.head.stats else None)

    def _losses(self, inputs: Inputs, tokens: Tokens, size: int | None, skip: bool) -> Losses:
        """Each row's loss, in chunks of `size` rows or all at once."""
        if size is None:
            return self.head.losses(norm.normalised(inputs, tokens.r), tokens.labels)

        def step(_: None, rows: jax.Array) -> tuple[None, Losses]:
            return None, self._losses(*self._chunk(inputs, tokens, rows), None, skip)

        skipped, counted = self._no_losses(tokens), self._counted(tokens)
        return chunks.loop(step, None, skipped, counted, size, skip)[1]

    def _gradients(
        self,
        inputs: Inputs,
        tokens: Tokens,
        softmax: Softmax,
        cotangent: jax.Array,
        wanted: ByInput[bool],
        w_dtype: np.dtype,
    ) -> Gradients:
        """`Head.gradients`, carried back through the norm."""
        normalised, needed = norm.normalised(inputs, tokens.r), wanted.x or wanted.gain
        found = self.head.gradients(
            normalised, tokens.labels, softmax, cotangent, wanted._replace(x=needed), w_dtype
        )
        found = norm.pulled_back(inputs, tokens.r, self._counted(tokens) & (cotangent != 0), found)
        return ByInput(*(g if want else None for g, want in zip(found, wanted, strict=True)))

    def _at_once(
        self, inputs: Inputs, tokens: Tokens, cotangent: jax.Array, wanted: ByInput[bool]
    ) -> tuple[Losses, Gradients]:
        """The losses and the gradients of these rows, in the dtypes in which they are summed."""
        dtypes = self._sum_dtypes(inputs)
        losses, softmax = self.head.softmax(norm.normalised(inputs, tokens.r), tokens.labels)
        found = self._gradients(inputs, tokens, softmax, cotangent, wanted, dtypes.w)
        return losses, found._replace(x=_cast(found.x, dtypes.x))

    def _sum_dtypes(self, inputs: Inputs) -> ByInput[np.dtype]:
        """A `chunk_size` may give any number of chunks. Without one there are at most three."""
        dtype = _kept_dtype(inputs)
        return ByInput(dtype, F32 if self.chunk_size else dtype, F32, F32)

    def _in_halves(
        self, inputs: Inputs, tokens: Tokens, cotangent: jax.Array, wanted: ByInput[bool]
    ) -> tuple[Losses, Gradients]:
        """`_at_once`, with half the logits alive at a time.

        Inside a `lax.cond` the weight's gradient cannot take the weight's buffer. This makes up
        for that, at the price of one read of the gradient.
        """

        def part(rows: slice, x: jax.Array) -> tuple[Losses, Gradients]:
            r = None if tokens.r is None else tokens.r[rows]
            # XLA would wrap a kernel that reads a slice in a fusion, under another name.
            labels = lax.optimization_barrier(tokens.labels[rows])
            x = lax.optimization_barrier(x[rows]) if r is None else x[rows]
            chosen = tokens._replace(labels=labels, r=r)
            return self._at_once(inputs._replace(x=x), chosen, cotangent[rows], wanted)

        middle = chunks.round_up(len(cotangent) // 2, chunks.ROW_MULTIPLE)
        (early, a), x = lax.optimization_barrier((part(slice(middle), inputs.x), inputs.x))
        late, b = part(slice(middle, None), x)
        losses, dx = jax.tree.map(lambda *two: jnp.concatenate(two), (early, a.x), (late, b.x))
        return losses, jax.tree.map(jnp.add, a._replace(x=None), b._replace(x=None))._replace(x=dx)

    def _with_gradients(
        self,
        inputs: Inputs,
        tokens: Tokens,
        cotangent: jax.Array,
        wanted: ByInput[bool],
        size: int | None,
    ) -> tuple[Losses, Gradients]:
        """The losses and the gradients, in chunks of `size` rows that count, or of all rows."""
        if size is None:
            # In FP8 a second part would cost a pass over the weight's gradient in float32.
            run = self._in_halves if wanted.w and inputs.table is None else self._at_once
            return run(inputs, tokens, cotangent, wanted)

        def step(
            sums: Gradients, rows: jax.Array
        ) -> tuple[Gradients, tuple[Losses, jax.Array | None]]:
            chunk = self._chunk(inputs, tokens, rows)
            losses, found = self._at_once(*chunk, _take(cotangent, rows), wanted)
            return jax.tree.map(jnp.add, sums, found._replace(x=None)), (losses, found.x)

        zeros = ByInput(*map(_zeros_if, wanted, inputs.differentiable, self._sum_dtypes(inputs)))
        results = self._no_losses(tokens), zeros.x
        counted, skip = self._counted(tokens) & (cotangent != 0), not self.head.stats
        sums, (losses, dx) = chunks.loop(step, zeros._replace(x=None), results, counted, size, skip)
        return losses, sums._replace(x=dx, w=_cast(sums.w, _kept_dtype(inputs)))


def _kept_dtype(inputs: Inputs) -> np.dtype:
    """For gradients that a cotangent will yet scale, for which float16 lacks the range."""
    return inputs.x.dtype if inputs.x.dtype == jnp.bfloat16 else F32


def _zeros_if(is_wanted: bool, like: jax.Array | None, dtype: np.dtype) -> jax.Array | None:
    return jnp.zeros(like.shape, dtype) if is_wanted and like is not None else None


def _take(x: jax.Array, rows: jax.Array, fill: int = 0) -> jax.Array:
    return x.at[rows].get(mode="fill", fill_value=fill)


def _cast(x: jax.Array | None, dtype: np.dtype) -> jax.Array | None:
    return None if x is None else x.astype(dtype)
