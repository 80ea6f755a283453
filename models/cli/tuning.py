"""`coda-jax tune`: measures the kernels of a model's training step."""

import dataclasses
from pathlib import Path
from typing import Annotated

import jax
import jax.numpy as jnp
from flax import nnx

import coda_jax as coda
from coda_jax.models.data.errors import InputError
from coda_jax.models.llama import Llama
from coda_jax.models.training.flags import Checked, Flag
from coda_jax.models.training.options import PrecisionName, as_precision
from coda_jax.models.training.origin import find_origin


@dataclasses.dataclass(frozen=True)
class TuneOptions(Checked):
    model: Annotated[str, Flag("A preset, a checkpoint, or a config.json.")]
    output: Annotated[Path, Flag("The tuning file to write, or to add to.")]
    batch_size: Annotated[int, Flag("Rows of one device's micro-batch.", minimum=1)] = 8
    length: Annotated[int, Flag("Tokens in a row.", minimum=1)] = 2048
    loss_chunk: Annotated[int | None, Flag("As for train.", minimum=1)] = None
    precision: Annotated[PrecisionName, Flag("As for train.")] = "none"
    head_precision: Annotated[PrecisionName, Flag("As for train.")] = "none"
    seconds: Annotated[float, Flag("Of load for each config.")] = 0.8


def tune_model(options: TuneOptions) -> None:
    config = find_origin(options.model).config
    # Where layers differ, their pattern repeats after at most six.
    config = dataclasses.replace(config, num_hidden_layers=min(config.num_hidden_layers, 6))
    if coda.default_implementation() != "mosaic":
        raise InputError(f"Tuning needs a Hopper GPU, and this is {jax.devices()[0].device_kind}.")
    blocks, head = map(as_precision, (options.precision, options.head_precision))
    model = nnx.eval_shape(
        lambda: Llama(config, precision=blocks, head_precision=head, rngs=nnx.Rngs(0))
    )
    graph, params = nnx.split(model)

    def loss(params: nnx.State, tokens: jax.Array) -> jax.Array:
        return nnx.merge(graph, params).loss(tokens, tokens, chunk_size=options.loss_chunk)

    tokens = jax.ShapeDtypeStruct((options.batch_size, options.length), jnp.int32)
    try:
        coda.tune(loss, params, tokens, path=options.output, seconds=options.seconds)
    except ValueError as error:
        raise InputError(str(error)) from error
