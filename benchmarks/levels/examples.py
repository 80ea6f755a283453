"""The MLPs in `examples/`, forward and backward: epilogues as a user would write them."""

import functools
import importlib

import jax

from benchmarks.case import Candidate, Case, Tree, plain_jax, with_gradients
from benchmarks.draw import Draw
from benchmarks.settings import Settings

_NAMES = ("gelu_mlp", "geglu_mlp", "squared_relu_mlp")


def _case(name: str, settings: Settings) -> Case:
    example = importlib.import_module(f"examples.{name}")
    rows, d = settings.sizes.rows, settings.sizes.width

    def inputs() -> tuple[Tree, Tree]:
        draw, primals = Draw(1), tuple(example.inputs(rows, d))
        results = jax.eval_shape(example.plain, *primals)
        return primals, jax.tree.map(lambda y: draw.normal(*y.shape).astype(y.dtype), results)

    fused = functools.partial(example.fused, implementation=settings.implementation)
    ours = Candidate("coda", with_gradients(fused))
    candidates = [ours, *plain_jax(with_gradients(example.plain))]
    return Case("examples", name, {"rows": rows, "width": d}, inputs, candidates)


def cases(settings: Settings) -> list[Case]:
    return [_case(name, settings) for name in _NAMES]
