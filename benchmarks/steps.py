"""What the levels `step` and `lora` share: a user's step with clipped AdamW, and the shapes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import optax

from benchmarks.case import Tree
from benchmarks.draw import Draw
from benchmarks.settings import Sizes
from coda_jax.models import LlamaConfig
from coda_jax.models.presets import PRESETS
from coda_jax.models.training import TrainState

LEARNING_RATE, WEIGHT_DECAY = 1e-5, 0.1
OPTIMIZER = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.adamw(LEARNING_RATE, b1=0.9, b2=0.95, weight_decay=WEIGHT_DECAY),
)
# Rounding errors grow through the layers, to several times those of one.
TOLERANCE, FP8_TOLERANCE = 0.1, 0.5
E5M2_TOLERANCE = 0.75  # For the FP8 peer, whose gradients have a bit less than ours.

_BATCHES = 16


def start(params: Tree) -> TrainState:
    return TrainState(params, OPTIMIZER.init(params))


def batches(rows: int, length: int, vocabulary: int) -> tuple[jax.Array]:
    """A case's inputs: enough batches that no step sees the one before's."""
    return (Draw().integers(_BATCHES, rows, length + 1, below=vocabulary),)


def next_batch(opt_state: optax.OptState, batches: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The tokens and labels whose turn it is."""
    (_, count), *_ = optax.tree.get_all_with_path(opt_state, "count")
    text = batches[count % len(batches)]
    return text[:, :-1], text[:, 1:]


def train_step(loss: Callable[..., jax.Array]) -> Callable[..., tuple[TrainState, jax.Array]]:
    """`(state, batches, *frozen) -> (state, loss)`, for `loss(params, *frozen, tokens, labels)`."""

    def step(state: TrainState, batches: jax.Array, *frozen: Tree) -> tuple[TrainState, jax.Array]:
        batch = next_batch(state.opt_state, batches)
        value, grads = jax.value_and_grad(loss)(state.params, *frozen, *batch)
        updates, opt_state = OPTIMIZER.update(grads, state.opt_state, state.params)
        return TrainState(optax.apply_updates(state.params, updates), opt_state), value

    return step


def configuration(model: str, sizes: Sizes, layers: int | None = None) -> LlamaConfig:
    changes: dict[str, Any] = {"num_hidden_layers": layers} if layers else {}
    changes |= sizes.overrides
    return dataclasses.replace(PRESETS[model], **changes)


def case_name(model: str, config: LlamaConfig) -> str:
    layers = config.num_hidden_layers
    return model if layers == PRESETS[model].num_hidden_layers else f"{model}, {layers} layers"


def shape(config: LlamaConfig, rows: int, length: int) -> dict[str, int]:
    return {
        "batch": rows,
        "length": length,
        "layers": config.num_hidden_layers,
        "width": config.hidden_size,
        "mlp_width": config.intermediate_size,
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads,
        "head_size": config.head_dim,
        "vocabulary": config.vocab_size,
        "tied": config.tie_word_embeddings,
    }
