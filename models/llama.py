"""The language model: an embedding, a stack of blocks, a norm and a head."""

import functools
import os
from collections.abc import Callable
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

import coda_jax as coda
from coda_jax import Implementation, Precision
from coda_jax.model_support import over_rows
from coda_jax.models import checks, layers
from coda_jax.models.config import LlamaConfig
from coda_jax.models.hf import checkpoint, hub
from coda_jax.models.labels import IGNORED, PADDING, counted
from coda_jax.models.layers import Norm, Projection
from coda_jax.models.layers.attention import pad_to
from coda_jax.models.layers.block import LlamaBlock
from coda_jax.models.layers.context import Context
from coda_jax.models.layers.embedding import look_up


class Llama(nnx.Module):
    """A causal language model of the Llama, Mistral, Qwen2 or Qwen3 family.

    Args:
        config: The architecture.
        dtype: The dtype of activations, and of the GEMMs' operands.
        param_dtype: The dtype in which parameters are stored.
        implementation: "mosaic", "interpret", "xla", or None for the kernels where they can run.
        precision: "fp8" runs the blocks' projections in FP8. The embedding, attention and the
            head keep `dtype`. It is an attribute too, which may be set between steps.
        remat: Whether the backward pass recomputes each block, and so saves only its input.
        recompute_swiglu: As for `LlamaBlock`.
        rngs: The source of the initial weights.
    """

    def __init__(
        self,
        config: LlamaConfig,
        *,
        dtype: DTypeLike = jnp.bfloat16,
        param_dtype: DTypeLike = jnp.float32,
        implementation: Implementation | None = None,
        precision: Precision | None = None,
        remat: bool = False,
        recompute_swiglu: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        if not isinstance(config, LlamaConfig):
            raise TypeError(f"config must be a coda_jax.models.LlamaConfig, got {type(config)}")
        self.config = config
        self.dtype = checks.float_dtype("dtype", dtype)
        self.implementation = implementation
        self.remat = checks.boolean("remat", remat)
        param_dtype = checks.float_dtype("param_dtype", param_dtype)

        def table() -> Projection:
            sizes, stddev = (config.hidden_size, config.vocab_size), config.initializer_range
            return Projection(*sizes, stddev=stddev, dtype=param_dtype, rngs=rngs)

        block = functools.partial(
            LlamaBlock,
            dtype=dtype,
            param_dtype=param_dtype,
            implementation=implementation,
            precision=precision,
            recompute_swiglu=recompute_swiglu,
        )
        self.embed_tokens = table()
        self.layers = nnx.List([block(config, rngs=rngs) for _ in range(config.num_hidden_layers)])
        self.norm = Norm(config.hidden_size, param_dtype)
        if not config.tie_word_embeddings:
            self.lm_head = table()

    @property
    def precision(self) -> Precision | None:
        return self.layers[0].precision

    @precision.setter
    def precision(self, precision: Precision | None) -> None:
        for block in self.layers:
            block.precision = checks.precision(precision)

    def __call__(
        self,
        tokens: ArrayLike,
        *,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        max_documents: int | None = None,
    ) -> jax.Array:
        """The logits, of shape [batch, length, vocab_size] and the model's dtype.

        Args:
            tokens: Integers of shape [batch, length]. One outside the vocabulary gives NaN.
            positions: Each token's position for RoPE, [batch, length] or [length]. By default
                they count from 0 in each document.
            segment_ids: Integers of shape [batch, length]. Each run of equal ids is a document,
                and attention stays within it. Id 0 marks padding. By default a row is one document.
            max_documents: A static bound on the runs in a row of `segment_ids`, padding included.
                With it cuDNN needs no [length, length] mask. A row that exceeds it gives NaN.
        """
        x = self._features(tokens, positions, segment_ids, max_documents)
        return coda.linear(x, self._head(), transposed=True, implementation=self.implementation)

    def loss(
        self,
        tokens: ArrayLike,
        labels: ArrayLike,
        *,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        max_documents: int | None = None,
        reduction: Literal["mean", "sum", "none"] = "mean",
        **head_options: Any,
    ) -> Any:
        """The cross-entropy of `labels`, in float32, with no pass over the logits.

        Args:
            tokens, positions, segment_ids, max_documents: As for `__call__`.
            labels: The target at each index of `tokens`: nothing is shifted. A label of -100 does
                not count, and neither does any label on padding.
            reduction: "mean" over the labels that count, "sum", or "none" for each token's loss.
            **head_options: Passed to `coda_jax.linear_cross_entropy`, such as `chunk_size`.
        """
        x = self._features(tokens, positions, segment_ids, max_documents)
        labels = checks.integers("labels", labels, x.shape[:2])
        if segment_ids is not None:
            ignored = head_options.get("ignore_index", IGNORED)
            labels = jnp.where(counted(labels, jnp.asarray(segment_ids), ignored), labels, ignored)
        return coda.linear_cross_entropy(
            x,
            self._head(),
            labels,
            reduction=reduction,
            transposed=True,
            implementation=self.implementation,
            **head_options,
        )

    @classmethod
    def from_pretrained(
        cls,
        folder_or_hub_id: str | os.PathLike[str],
        *,
        dtype: DTypeLike = jnp.bfloat16,
        param_dtype: DTypeLike = jnp.float32,
        implementation: Implementation | None = None,
        precision: Precision | None = None,
        remat: bool = False,
        recompute_swiglu: bool = False,
        sharding: Callable[[jax.ShapeDtypeStruct], jax.sharding.Sharding] | None = None,
    ) -> Self:
        """Reads a Hugging Face checkpoint, one tensor at a time. Needs the extra `hf`.

        Args:
            folder_or_hub_id: A folder with `config.json` and safetensors, or a model on the hub.
            dtype, param_dtype, implementation, precision, remat, recompute_swiglu: As for the
                constructor.
            sharding: Says where each tensor goes, given its shape and dtype.
        """
        folder = hub.resolve(folder_or_hub_id)
        build = functools.partial(
            cls,
            checkpoint.read_config(folder),
            dtype=dtype,
            param_dtype=param_dtype,
            implementation=implementation,
            precision=precision,
            remat=remat,
            recompute_swiglu=recompute_swiglu,
        )
        model = nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0)))
        nnx.update(model, checkpoint.read_parameters(folder, layers.parameters(model), sharding))
        return model

    def save_pretrained(
        self, folder: str | os.PathLike[str], dtype: DTypeLike | None = None
    ) -> None:
        """Writes a checkpoint that `transformers` loads. Needs the extra `hf`.

        In a run of several processes all must call it, and the first one writes.
        """
        dtype = None if dtype is None else checks.float_dtype("dtype", dtype)
        checkpoint.write(folder, self.config, layers.parameters(self), dtype)

    def _head(self) -> jax.Array:
        holder = self.embed_tokens if self.config.tie_word_embeddings else self.lm_head
        return holder.weight.get_value()

    def _features(
        self,
        tokens: ArrayLike,
        positions: ArrayLike | None,
        segment_ids: ArrayLike | None,
        max_documents: int | None,
    ) -> jax.Array:
        """The input of the head."""
        tokens = checks.integers("tokens", tokens)
        if tokens.ndim != 2 or not tokens.size:
            raise ValueError(
                f"tokens must have shape [batch, length] and not be empty, got {tokens.shape}"
            )
        context = Context.prepare(
            self.config,
            self.dtype,
            self.implementation,
            tokens.shape,
            positions,
            segment_ids,
            max_documents,
            pad=True,
        )
        if segment_ids is not None:
            tokens = jnp.where(jnp.asarray(segment_ids) == PADDING, 0, tokens)
        with jax.named_scope("embedding"):
            # Cast first, so that a sharded table is gathered in the narrow dtype.
            table = jnp.asarray(self.embed_tokens.weight.get_value(), self.dtype)
            padded = pad_to(context.rope_table.shape[1], tokens)
            embed = functools.partial(look_up, any_derivative=self.implementation == "autodiff")
            x = coda.Stream(over_rows(embed, (padded,), (table,)))
        for block in self.layers:
            x = block._apply(x, context, self.remat)
        with jax.named_scope("final_norm"):
            norm = functools.partial(_rms_norm, eps=self.config.rms_norm_eps)
            return over_rows(
                norm, (x.value[:, : tokens.shape[1]],), (self.norm.weight.get_value(),)
            )


def _rms_norm(x: jax.Array, weight: jax.Array, *, eps: float) -> jax.Array:
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    scale = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (wide * scale * weight.astype(wide.dtype)[None, None]).astype(x.dtype)
