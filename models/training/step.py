"""One optimizer step, over micro-batches."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from coda_jax.models.data.rows import IGNORED

Batch = Mapping[str, jax.Array]
SummedLoss = Callable[[Any, Batch], jax.Array]

# cuBLAS is faster than XLA's Triton GEMMs at a Transformer's shapes. Other backends ignore this.
COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}


class TrainState(NamedTuple):
    params: Any
    opt_state: optax.OptState


def make_train_step(
    summed_loss: SummedLoss, optimizer: optax.GradientTransformation
) -> jax.stages.Wrapped:
    """Builds the jitted `step(state, batch) -> (state, metrics)`, which donates `state`.

    Args:
      summed_loss: `(params, micro_batch) -> loss`, summed over the labels that are not -100.
      optimizer: applied once, to the gradient of the mean loss of the whole batch.

    `batch` is a dict of arrays of shape `[micro-batches, rows, length]`, one of them `"labels"`.
    `metrics` holds the mean `"loss"`, the `"grad_norm"` and the number of counted `"tokens"`.
    Every counted token weighs the same, however the batch is divided.
    """

    def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, jax.Array]]:
        chex.assert_rank(
            batch["labels"], 3, custom_message="labels must be [micro-batches, rows, length]"
        )
        tokens = jnp.sum(batch["labels"] != IGNORED)
        weight = 1 / jnp.maximum(tokens, 1).astype(jnp.float32)
        share = jax.value_and_grad(lambda params, micro: weight * summed_loss(params, micro))
        loss, grads = _accumulate(share, state.params, batch)
        updates, opt_state = optimizer.update(grads, state.opt_state, state.params)
        state = TrainState(optax.apply_updates(state.params, updates), opt_state)
        return state, {"loss": loss, "grad_norm": optax.tree.norm(grads), "tokens": tokens}

    return jax.jit(train_step, donate_argnums=0, compiler_options=COMPILER_OPTIONS)


def _accumulate(
    share: Callable[[Any, Batch], tuple[jax.Array, Any]], params: Any, batch: Batch
) -> tuple[jax.Array, Any]:
    """Sums the micro-batches' shares of the loss and of the gradient, in float32."""
    if len(batch["labels"]) == 1:
        return share(params, jax.tree.map(lambda array: array[0], batch))

    def add(total: Any, micro: Batch) -> tuple[Any, None]:
        return optax.tree.add(total, optax.tree.cast(share(params, micro), jnp.float32)), None

    zero = jnp.zeros((), jnp.float32), optax.tree.zeros_like(params, jnp.float32)
    (loss, grads), _ = jax.lax.scan(add, zero, batch)
    return loss, optax.tree.cast_like(grads, params)
