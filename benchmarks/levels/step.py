"""A whole training step: float32 master weights, bfloat16 compute and clipped AdamW."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from benchmarks.case import BF16, Candidate, Case, plain_jax
from benchmarks.draw import Draw
from benchmarks.modules import initial_parameters, with_parameters
from benchmarks.settings import Settings
from coda_jax.models import Llama, LlamaConfig, reference
from coda_jax.models.presets import PRESETS

_BATCHES = 16
_OPTIMIZER = optax.chain(
    optax.clip_by_global_norm(1.0), optax.adamw(1e-5, b1=0.9, b2=0.95, weight_decay=0.1)
)


class State(NamedTuple):
    params: Any
    opt_state: optax.OptState


def configuration(model: str, settings: Settings) -> LlamaConfig:
    config = PRESETS[model]
    if model == "llama-3.1-8b":
        config = dataclasses.replace(config, num_hidden_layers=settings.sizes.layers_8b)
    return dataclasses.replace(config, **settings.sizes.overrides)


def _step(loss: Callable[..., jax.Array]) -> Callable[..., Any]:
    def step(state: State, batches: jax.Array) -> tuple[State, jax.Array]:
        tokens = batches[optax.tree.get(state.opt_state, "count") % len(batches)]
        value, grads = jax.value_and_grad(loss)(state.params, tokens[:, :-1], tokens[:, 1:])
        updates, opt_state = _OPTIMIZER.update(grads, state.opt_state, state.params)
        return State(optax.apply_updates(state.params, updates), opt_state), value

    return step


def _evidence(result: tuple[State, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The loss, and the norms' gradients as Adam keeps them. Every layout stores those alike."""
    state, loss = result
    moments = jax.tree.leaves(optax.tree.get(state.opt_state, "mu"))
    return loss, jnp.concatenate([moment for moment in moments if moment.ndim == 1])


def _case(model: str, settings: Settings) -> Case:
    config, sizes = configuration(model, settings), settings.sizes

    def inputs() -> tuple[jax.Array]:
        return (Draw().integers(_BATCHES, sizes.batch, sizes.length + 1, below=config.vocab_size),)

    def start(layout: Callable[[Any], Any], batches: jax.Array) -> tuple[State, jax.Array]:
        params = layout(initial_parameters(functools.partial(Llama, config)))
        return State(params, _OPTIMIZER.init(params)), batches

    def fused(chunk: int | None, params: Any, *batch: jax.Array, **options: Any) -> jax.Array:
        build = functools.partial(Llama, config, implementation=settings.implementation, **options)
        return with_parameters(build, params).loss(*batch, chunk_size=chunk)

    def stored_as(layout: Callable[[Any], Any]) -> dict[str, Any]:
        return {"arrange": functools.partial(start, layout), "view": _evidence, "carries": True}

    ours, theirs = stored_as(lambda params: params), stored_as(reference.fuse)
    lean = functools.partial(fused, sizes.chunk, recompute_swiglu=True)
    plain = _step(functools.partial(reference.loss, config, dtype=BF16))
    candidates = [
        Candidate("coda", _step(functools.partial(fused, None)), **ours),
        Candidate("coda", _step(lean), "lean", **ours),
        *plain_jax(plain, **theirs),
        # XLA's autotuner times short bursts, and its picks can lose under sustained load.
        Candidate("jax", plain, "untuned", autotunes=False, **theirs),
    ]
    shape = {
        "batch": sizes.batch,
        "length": sizes.length,
        "layers": config.num_hidden_layers,
        "width": config.hidden_size,
        "mlp_width": config.intermediate_size,
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads,
        "head_size": config.head_dim,
        "vocabulary": config.vocab_size,
        "tied": config.tie_word_embeddings,
    }
    layers = config.num_hidden_layers
    name = model if layers == PRESETS[model].num_hidden_layers else f"{model}, {layers} layers"
    # Rounding errors grow through the layers, to several times those of one.
    return Case("step", name, shape, inputs, candidates, "step", tolerance=0.1, compilers=8)


def cases(settings: Settings) -> list[Case]:
    return [_case(model, settings) for model in settings.models]
