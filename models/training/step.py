"""One optimizer step, over micro-batches."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from coda_jax.model_support import hoist_weights, split_casts
from coda_jax.models.labels import counted

Batch = Mapping[str, jax.Array]
Metrics = dict[str, jax.Array]
SummedLoss = Callable[..., jax.Array | tuple[jax.Array, Metrics]]

# cuBLAS is faster than XLA's Triton GEMMs at a Transformer's shapes. Other backends ignore this.
COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}


class TrainState(NamedTuple):
    params: chex.ArrayTree
    opt_state: optax.OptState


type Carried = tuple[TrainState, list[jax.Array]]  # With the 16-bit weights of its parameters.
type _Part = tuple[Batch, jax.Array]  # A micro-batch, and what each of its tokens weighs.


def count_tokens(batch: Batch) -> jax.Array:
    """How many tokens of `batch` count towards its loss."""
    return jnp.sum(counted(batch["labels"], batch.get("segment_ids")))


def make_train_step(
    summed_loss: SummedLoss, optimizer: optax.GradientTransformation
) -> jax.stages.Wrapped:
    """Builds a jitted `step(state, batch, *constants) -> (state, metrics)` that donates `state`.

    Args:
      summed_loss: `(params, micro_batch, *constants) -> loss`, summed over the tokens that count:
        those whose label is not -100 and whose `"segment_ids"`, if given, are not 0. It may also
        return `(loss, extras)`, with a dict of further metrics.
      optimizer: applied once, to the gradient of the mean loss of the whole batch.

    `batch` is a dict of arrays of shape `[micro-batches, rows, length]`, one of them `"labels"`.
    Every counted token weighs the same, however the batch is divided. `constants`, such as frozen
    weights, get no gradient and are not donated. FP8 weights are quantised once for all the
    micro-batches.

    `metrics` holds the mean `"loss"`, the `"grad_norm"`, the number of counted `"tokens"`, and each
    of the extras, summed over the micro-batches in float32.
    """

    def train_step(
        state: TrainState, batch: Batch, *constants: chex.ArrayTree
    ) -> tuple[TrainState, Metrics]:
        gradient = functools.partial(_gradient, summed_loss, (state.params, constants))
        return _take_step(gradient, optimizer, state, batch)

    return jit_step(train_step)


def jit_step(step: Callable[..., tuple[chex.ArrayTree, Metrics]]) -> jax.stages.Wrapped:
    return jax.jit(step, donate_argnums=0, compiler_options=COMPILER_OPTIONS)


def make_carrying_step(
    summed_loss: SummedLoss, optimizer: optax.GradientTransformation
) -> tuple[Callable[..., list[jax.Array]], Callable[..., tuple[Carried, Metrics]]]:
    """As `make_train_step`, but each update also writes the next step's 16-bit weights.

    XLA joins that cast to the update, so the float32 weights are read once less, and no
    micro-batch casts them. The weights stay in memory, which defeats `jax.checkpoint`.

    Returns:
      Two functions to jit:
      `start(state, batch, *constants) -> weights`, which reads only the shapes of `batch`; and
      `step((state, weights), batch, *constants) -> (state, weights), metrics`.
    """
    gradient = functools.partial(_gradient, summed_loss)

    def start(state: TrainState, batch: Batch, *constants: chex.ArrayTree) -> list[jax.Array]:
        fixed = state.params, constants
        return split_casts(gradient, fixed, (_first(batch), jnp.float32(1))).prepare(fixed)

    def train_step(
        carried: Carried, batch: Batch, *constants: chex.ArrayTree
    ) -> tuple[Carried, Metrics]:
        (state, weights), fixed = carried, (carried[0].params, constants)
        prepare, rest = split_casts(gradient, fixed, (_first(batch), jnp.float32(1)))
        state, metrics = _take_step(
            functools.partial(rest, fixed, weights), optimizer, state, batch
        )
        return (state, prepare((state.params, constants))), metrics

    return start, train_step


def _gradient(
    summed_loss: SummedLoss, fixed: tuple[optax.Params, tuple[chex.ArrayTree, ...]], part: _Part
) -> tuple[optax.Updates, Metrics]:
    """One micro-batch's share of the gradient and of the metrics."""
    (params, constants), (micro, weight) = fixed, part

    def share(params: optax.Params) -> tuple[jax.Array, Metrics]:
        result = summed_loss(params, micro, *constants)
        loss, extras = result if isinstance(result, tuple) else (result, {})
        return weight * loss, _checked(extras) | {"loss": weight * loss}

    return jax.grad(share, has_aux=True)(params)


def _take_step(
    gradient: Callable[[_Part], tuple[optax.Updates, Metrics]],
    optimizer: optax.GradientTransformation,
    state: TrainState,
    batch: Batch,
) -> tuple[TrainState, Metrics]:
    chex.assert_rank(
        batch["labels"], 3, custom_message="labels must be [micro-batches, rows, length]"
    )
    tokens = count_tokens(batch)
    weight = 1 / jnp.maximum(tokens, 1).astype(jnp.float32)
    grads, metrics = _accumulate(lambda micro: gradient((micro, weight)), state.params, batch)
    updates, opt_state = optimizer.update(grads, state.opt_state, state.params)
    state = TrainState(optax.apply_updates(state.params, updates), opt_state)
    return state, metrics | {"grad_norm": optax.tree.norm(grads), "tokens": tokens}


def _first(batch: Batch) -> Batch:
    return jax.tree.map(lambda array: array[0], batch)


def _checked(extras: Metrics) -> Metrics:
    if not isinstance(extras, Mapping):
        raise TypeError(f"summed_loss must return its extra metrics in a dict, got {type(extras)}")
    if taken := sorted(extras.keys() & {"loss", "grad_norm", "tokens"}):
        raise ValueError(f"the step reports {taken} itself: give the extra metrics other names")
    return jax.tree.map(lambda value: jnp.asarray(value, jnp.float32), dict(extras))


def _accumulate(
    gradient: Callable[[Batch], tuple[optax.Updates, Metrics]],
    params: optax.Params,
    batch: Batch,
) -> tuple[optax.Updates, Metrics]:
    """Sums the micro-batches' shares of the gradient and of the metrics, in float32."""
    if len(batch["labels"]) == 1:
        return gradient(_first(batch))
    of_micro_batch = hoist_weights(gradient, _first(batch))

    def add(total: optax.Updates, micro: Batch) -> tuple[optax.Updates, Metrics]:
        grads, metrics = of_micro_batch(micro)
        return optax.tree.add(total, optax.tree.cast(grads, jnp.float32)), metrics

    grads, metrics = jax.lax.scan(add, optax.tree.zeros_like(params, jnp.float32), batch)
    return optax.tree.cast_like(grads, params), jax.tree.map(lambda each: each.sum(0), metrics)
