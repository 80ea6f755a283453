"""What packed documents cost: one block of the 1B shape, attention included, in both passes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.case import Candidate, Case, with_gradients
from benchmarks.draw import Draw
from benchmarks.levels.step import configuration
from benchmarks.modules import initial_parameters, with_parameters
from benchmarks.settings import Settings
from coda_jax.models import LlamaBlock, reference

_DOCUMENTS = 4


def _joined(primals: Any, *rest: jax.Array) -> tuple[Any, ...]:
    return (reference.fuse_block(primals[0]), primals[1]), *rest


def _compared(result: Any) -> Any:
    y, (d_params, dx) = result
    return y, reference.fuse_block(d_params), dx


def cases(settings: Settings) -> list[Case]:
    config = configuration("llama-3.2-1b", settings)
    batch, length, d = settings.sizes.batch, settings.sizes.length, config.hidden_size
    build = functools.partial(LlamaBlock, config, implementation=settings.implementation)

    def inputs() -> tuple[Any, ...]:
        draw, params = Draw(), initial_parameters(build)
        cuts = draw.integers(batch, 1, _DOCUMENTS - 1, below=length)
        segment_ids = 1 + jnp.sum(jnp.arange(length)[None, :, None] >= cuts, axis=2)
        return (params, draw.normal(batch, length, d)), draw.normal(batch, length, d), segment_ids

    def ours(variant: str, against: str, **options: Any) -> Candidate:
        def block(params: Any, x: jax.Array, ids: jax.Array) -> jax.Array:
            return with_parameters(build, params)(x, None, ids if variant else None, **options)

        return Candidate("coda", with_gradients(block), variant, view=_compared, against=against)

    def theirs(variant: str) -> Candidate:
        def block(params: Any, x: jax.Array, ids: jax.Array) -> jax.Array:
            return reference.block(config, params, x, None, ids if variant else None)

        return Candidate("jax", with_gradients(block), variant, _joined, _compared, against=None)

    candidates = [
        ours("", "jax"),
        ours("packed", "jax packed"),
        ours("packed with max_documents", "jax packed", max_documents=_DOCUMENTS),
        theirs(""),
        theirs("packed"),
    ]
    shape = {"batch": batch, "length": length, "width": d, "documents_in_a_row": _DOCUMENTS}
    return [Case("packing", "llama-3.2-1b block", shape, inputs, candidates, tolerance=0.05)]
