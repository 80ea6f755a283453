"""A `Llama` as a function of a flat dict of named parameters."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from coda_jax.models import layers
from coda_jax.models.llama import Llama
from coda_jax.models.training.options import ComputeOptions
from coda_jax.models.training.origin import Origin, reading_checkpoint
from coda_jax.models.training.placement import Placement
from coda_jax.models.training.step import Batch

Params = dict[str, jax.Array]


class Network:
    def __init__(
        self,
        origin: Origin,
        options: ComputeOptions,
        *,
        dtype: str,
        seed: int,
        max_documents: int | None,
    ) -> None:
        self._origin, self._seed = origin, seed
        self._max_documents, self._chunk_size = max_documents, options.loss_chunk
        self._build = functools.partial(
            Llama,
            origin.config,
            dtype=jnp.dtype(dtype),
            implementation=options.implementation,
            remat=options.remat,
        )
        model = nnx.eval_shape(lambda: self._build(rngs=nnx.Rngs(0)))
        self._graph, state = nnx.split(model)
        self._structure = jax.tree.structure(state)
        self.shapes = _named_parameters(model)
        self._names = tuple(self.shapes)

    def initial_parameters(self, placement: Placement) -> Params:
        """Each device gets only its share: the whole model is never in one place."""
        if self._origin.folder is not None:
            with reading_checkpoint():
                model = Llama.from_pretrained(self._origin.folder, sharding=placement.of_state)
            return _named_parameters(model)
        draw = jax.jit(
            lambda: _named_parameters(self._build(rngs=nnx.Rngs(self._seed))),
            out_shardings=jax.tree.map(placement.of_state, self.shapes),
        )
        return draw()

    def model(self, params: Params) -> Llama:
        leaves = [params[name] for name in self._names]
        return nnx.merge(self._graph, jax.tree.unflatten(self._structure, leaves))

    def summed_loss(self, params: Params, batch: Batch) -> jax.Array:
        return self.model(params).loss(
            **batch, max_documents=self._max_documents, reduction="sum", chunk_size=self._chunk_size
        )


def _named_parameters(model: Llama) -> Params:
    nested = layers.parameters(model)
    return dict(zip(layers.names(nested), jax.tree.leaves(nested), strict=True))
