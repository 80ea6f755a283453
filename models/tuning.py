"""`coda-jax tune`: measures the kernels of a model's training step."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx

import coda_jax as coda
from coda_jax.models.data.errors import InputError
from coda_jax.models.llama import Llama
from coda_jax.models.training.origin import find_origin


def tune_model(
    name: str, rows: int, length: int, loss_chunk: int | None, output: Path, seconds: float
) -> None:
    """`rows` and `length` are those of one device's micro-batch."""
    config = dataclasses.replace(find_origin(name).config, num_hidden_layers=1)
    if coda.default_implementation() != "mosaic":
        raise InputError(f"Tuning needs a Hopper GPU, and this is {jax.devices()[0].device_kind}.")
    graph, params = nnx.split(nnx.eval_shape(lambda: Llama(config, rngs=nnx.Rngs(0))))

    def loss(params: nnx.State, tokens: jax.Array) -> jax.Array:
        return nnx.merge(graph, params).loss(tokens, tokens, chunk_size=loss_chunk)

    tokens = jax.ShapeDtypeStruct((rows, length), jnp.int32)
    try:
        coda.tune(loss, params, tokens, path=output, seconds=seconds)
    except ValueError as error:
        raise InputError(str(error)) from error
