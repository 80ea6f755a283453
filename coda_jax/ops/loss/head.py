"""The algebra of the loss head, for rows that are on one device and in one chunk.

Let `t` be a row's label logit, found first by a gather. The GEMM's epilogue stores
`p = exp(logit - t)` and sums it to `S`, leaving out the label. The loss is `log1p(S)`, which keeps
its accuracy on confident rows. With `p[label] = -S`, the gradient of the logits is `p / (1 + S)`:
a scale per row, which commutes with both backward GEMMs. Nothing else reads the logits.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from coda_jax.gemm import gemm
from coda_jax.operands import column_index, per_column, per_row
from coda_jax.runtime import dispatch
from coda_jax.runtime.implementation import Implementation
from coda_jax.runtime.product import FIRST, LAST, Factor
from coda_jax.stateful import row_logsumexp

F32 = jnp.dtype(jnp.float32)
# Past this many nats, `cotangent / (1 + S)` nears underflow and `p` nears overflow.
LARGEST_SAFE_LOSS = 40.0


class LossStats(NamedTuple):
    """For every row, ignored ones too: the logits' log-sum-exp, and the first best token."""

    logsumexp: jax.Array
    best: jax.Array


class Inputs(NamedTuple):
    """The differentiable arguments. `w` and `bias` may be padded past the vocabulary."""

    x: Any
    w: Any
    bias: Any


class Softmax(NamedTuple):
    """`scale[:, None] * p` is the gradient of each row's loss, less a uniform smoothing term."""

    p: jax.Array
    scale: jax.Array


@dataclasses.dataclass(frozen=True)
class Head:
    vocabulary: int
    ignore_index: int
    soft_cap: float | None
    smoothing: float
    z_loss: float
    stats: bool
    transposed: bool
    implementation: Implementation | None

    @property
    def _smoothing_is_uniform(self) -> bool:
        """Soft-capping gives each logit its own slope, so smoothing is no longer rank one."""
        return bool(self.smoothing) and self.soft_cap is None

    def _cap(self, z: jax.Array) -> jax.Array:
        return z if self.soft_cap is None else self.soft_cap * jnp.tanh(z / self.soft_cap)

    def _slope(self, logits: jax.Array) -> Any:
        return 1.0 if self.soft_cap is None else 1 - jnp.square(logits / self.soft_cap)

    def _over_logits(
        self, name: str, inputs: Inputs, labels: jax.Array, fn: Callable, *rows: jax.Array
    ) -> Any:
        """One GEMM whose epilogue is `fn(logits, real, other, *rows)`.

        `real(z, fill)` masks the padding; `other(z, fill)` masks that and the label's column.
        """
        x, w, bias = inputs
        is_padded = w.shape[0 if self.transposed else 1] > self.vocabulary

        def epilogue(z: jax.Array, column: jax.Array, label: jax.Array, *rest: jax.Array) -> Any:
            def real(z: jax.Array, fill: float) -> jax.Array:
                return jnp.where(column < self.vocabulary, z, fill) if is_padded else z

            def other(z: jax.Array, fill: float) -> jax.Array:
                return jnp.where(column == label, fill, real(z, fill))

            logits = self._cap(z if bias is None else z + rest[-1])
            return fn(logits, real, other, *rest[: len(rows)])

        operands = [column_index(), per_row(labels), *map(per_row, rows)]
        operands += [] if bias is None else [per_column(bias)]
        options: Any = {"transposed": self.transposed, "implementation": self.implementation}
        return gemm(x, w, epilogue, *operands, out_dtype=_p_dtype(x), name=name, **options)

    def _label_logits(self, inputs: Inputs, labels: jax.Array) -> jax.Array:
        """NaN for a label outside the vocabulary, unless it is ignored."""
        x, w, bias = inputs
        index = jnp.clip(labels, 0, self.vocabulary - 1)
        chosen = w[index] if self.transposed else w[:, index].T
        z = (x.astype(F32) * chosen.astype(F32)).sum(1)
        z = self._cap(z if bias is None else z + bias[index])
        return z * jnp.where((index == labels) | (labels == self.ignore_index), 1.0, jnp.nan)

    def _mean_column(self, w: jax.Array) -> jax.Array:
        return w.sum(0 if self.transposed else 1, dtype=F32) / self.vocabulary

    def _total(
        self, inputs: Inputs, labels: jax.Array, t: jax.Array, nll: jax.Array, mean: Any = None
    ) -> jax.Array:
        """Each row's loss, from its negative log-likelihood."""
        loss = nll + self.z_loss * jnp.square(t + nll) if self.z_loss else nll
        if self._smoothing_is_uniform:
            mean = (inputs.x.astype(F32) * self._mean_column(inputs.w)[None]).sum(1)
            mean += 0 if inputs.bias is None else inputs.bias.sum() / self.vocabulary
        if self.smoothing:
            loss += self.smoothing * (t - mean)
        return jnp.where(labels == self.ignore_index, 0.0, loss)

    def _stream(self, inputs: Inputs, labels: jax.Array) -> tuple[jax.Array, jax.Array, Any, Any]:
        """The label logits, the log-sum-exp of the others, the losses and the stats."""

        def reductions(logits: jax.Array, real: Callable, other: Callable) -> Any:
            needs_mean = self.smoothing and not self._smoothing_is_uniform
            return (
                row_logsumexp(other(logits, jnp.finfo(F32).min)),
                real(logits, 0.0).sum(1) / self.vocabulary if needs_mean else None,
                real(logits, -jnp.inf).argmax(1) if self.stats else None,
            )

        t = self._label_logits(inputs, labels)
        counted = labels != self.ignore_index
        others, mean, best = self._over_logits(
            "logsumexp", inputs, jnp.where(counted, labels, -1), reductions
        )
        lse = jnp.where(counted, jnp.logaddexp(others, t), others)
        losses = self._total(inputs, labels, t, jax.nn.softplus(others - t), mean)
        return t, others, losses, LossStats(lse, best) if self.stats else None

    def losses(self, inputs: Inputs, labels: jax.Array) -> tuple[jax.Array, LossStats | None]:
        """Each row's loss. No logits are stored."""
        return self._stream(inputs, labels)[2:]

    def softmax(self, inputs: Inputs, labels: jax.Array) -> tuple[jax.Array, Any, Softmax]:
        """Each row's loss, the stats, and what the gradients need."""
        if self.smoothing and not self._smoothing_is_uniform:
            return self._softmax_in_two_passes(inputs, labels)
        t, counted = self._label_logits(inputs, labels), labels != self.ignore_index

        def exponentials(logits: jax.Array, real: Callable, other: Callable, shift: Any) -> Any:
            p, whole = other(jnp.exp(logits - shift), 0.0), real(logits, -jnp.inf)
            stats = LossStats(row_logsumexp(whole), whole.argmax(1)) if self.stats else None
            return p * self._slope(logits), p.sum(1), stats

        def shifted_by(shift: jax.Array) -> tuple[Any, ...]:
            used = jnp.where(counted, shift, jnp.inf)  # An ignored row stores zeros.
            return *self._over_logits("exponentials", inputs, labels, exponentials, used), shift

        def row_maximum(logits: jax.Array, real: Callable, _: Callable) -> jax.Array:
            return real(logits, -jnp.inf).max(1)

        def recover(_: Any) -> tuple[Any, jax.Array]:
            top = self._over_logits("row_maximum", inputs, labels, row_maximum)
            return shifted_by(jnp.maximum(top, t)), is_unsafe & False

        # This loop runs at most once. Around a `lax.cond`, XLA would copy `p` every time.
        first = shifted_by(t)
        is_unsafe = jnp.any(first[1] > jnp.exp(LARGEST_SAFE_LOSS))
        (p, rest, stats, shift), _ = lax.while_loop(lambda s: s[1], recover, (first, is_unsafe))

        own = jnp.exp(t - shift)
        nll = shift - t + jnp.log1p(jnp.expm1(t - shift) + rest)
        excess = 2 * self.z_loss * (t + nll)  # z-loss scales the softmax by 1 + excess.
        weight = jnp.where(jnp.abs(1 + excess) < 1e-6, 1e-6, 1 + excess)
        entry = ((excess + self.smoothing) * own - (1 - self.smoothing) * rest) / weight
        p = self._with_label_entries(p, labels, entry * self._slope(t))
        scale = jnp.where(counted, weight / (own + rest), 0.0)
        return self._total(inputs, labels, t, nll), stats, Softmax(p, scale)

    def _softmax_in_two_passes(self, inputs: Inputs, labels: jax.Array) -> tuple[Any, Any, Softmax]:
        t, others, losses, stats = self._stream(inputs, labels)
        counted, lse = labels != self.ignore_index, jnp.logaddexp(others, t)
        weight, uniform = 1 + 2 * self.z_loss * lse, self.smoothing / self.vocabulary

        def gradient(logits: jax.Array, _: Callable, other: Callable, lse: Any, weight: Any) -> Any:
            return other((weight * jnp.exp(logits - lse) - uniform) * self._slope(logits), 0.0)

        p = self._over_logits("logit_gradient", inputs, labels, gradient, lse, weight)
        entry = weight * jnp.exp(t - lse) - (1 - self.smoothing) - uniform
        p = self._with_label_entries(p, labels, entry * self._slope(t))
        return losses, stats, Softmax(p, counted.astype(F32))

    def _with_label_entries(self, p: jax.Array, labels: jax.Array, entries: jax.Array) -> jax.Array:
        where = (jnp.arange(len(labels)), jnp.clip(labels, 0, self.vocabulary - 1))
        entries = jnp.where(labels == self.ignore_index, 0.0, entries).astype(p.dtype)
        return p.at[where].set(entries, unique_indices=True, indices_are_sorted=True)

    def gradients(
        self,
        inputs: Inputs,
        labels: jax.Array,
        softmax: Softmax,
        cotangent: jax.Array,
        wanted: Inputs,
        w_dtype: Any,
    ) -> Inputs:
        """The `wanted` gradients for a cotangent per row: `w`'s as `w_dtype`, the rest float32."""
        (x, w, _), (p, scale) = inputs, softmax
        scale = (scale * cotangent)[:, None]
        smoothing = jnp.where(labels == self.ignore_index, 0.0, self.smoothing * cotangent)[:, None]
        dx = dw = dbias = None
        if wanted.x:
            table = Factor(w.astype(p.dtype), FIRST if self.transposed else LAST)
            dx = scale * dispatch.multiply("head_input_gradient", Factor(p), table, F32)
            if self._smoothing_is_uniform:
                dx -= smoothing * self._mean_column(w)[None]
        if wanted.w:
            scaled = (scale * x.astype(F32)).astype(p.dtype)
            dw = dispatch.multiply(
                "head_weight_gradient",
                Factor(p if self.transposed else scaled, FIRST),
                Factor(scaled if self.transposed else p, FIRST),
                p.dtype if p.dtype == w_dtype else F32,
            )
            if self._smoothing_is_uniform:
                uniform = (smoothing * x.astype(F32)).sum(0) / self.vocabulary
                dw -= jnp.expand_dims(uniform, 0 if self.transposed else 1)
            dw = dw.astype(w_dtype)
        if wanted.bias:
            dbias = (scale * p.astype(F32)).sum(0)
            if self._smoothing_is_uniform:
                dbias -= smoothing.sum() / self.vocabulary
        return Inputs(dx, dw, dbias)


def _p_dtype(x: jax.Array) -> Any:
    """bfloat16 under float16 too, which would overflow at 11 nats."""
    return F32 if x.dtype == F32 else jnp.bfloat16
