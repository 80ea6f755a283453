"""Flax modules as functions of their parameters. `build(rngs=...)` makes the module."""

from collections.abc import Callable
from typing import Any

from flax import nnx

from benchmarks.draw import Draw


def initial_parameters(build: Callable[..., Any]) -> Any:
    return Draw(2).parameters(nnx.to_pure_dict(_abstract(build)[1]))


def with_parameters(build: Callable[..., Any], params: Any) -> Any:
    graph, state = _abstract(build)
    nnx.replace_by_pure_dict(state, params)
    return nnx.merge(graph, state)


def _abstract(build: Callable[..., Any]) -> Any:
    return nnx.split(nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0))))
