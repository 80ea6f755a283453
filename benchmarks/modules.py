"""Flax modules as functions of their parameters. `build(rngs=...)` makes the module."""

from collections.abc import Callable

from flax import nnx

from benchmarks.case import Tree
from benchmarks.draw import Draw
from coda_jax.models.architecture import family_of


def initial_parameters(build: Callable[..., nnx.Module]) -> Tree:
    """Every norm's gain is 1. With Gemma's at 2, two right programs' gradients are unrelated."""
    graph, state = _abstract(build)
    offset = family_of(nnx.merge(graph, state).config).gain_offset
    return Draw(2).parameters(nnx.to_pure_dict(state), norm_weight=1 - offset)


def with_parameters(build: Callable[..., nnx.Module], params: Tree) -> Tree:
    graph, state = _abstract(build)
    nnx.replace_by_pure_dict(state, params)
    return nnx.merge(graph, state)


def _abstract(build: Callable[..., nnx.Module]) -> Tree:
    return nnx.split(nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0))))
