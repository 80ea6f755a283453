"""The ways in which a backward epilogue can get the forward values that it reads."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from coda_jax.autodiff import row_scale
from coda_jax.ir import graph
from coda_jax.ir.graph import BOOL, FLOAT, FULL, Kind, Node
from coda_jax.ir.program import Output
from coda_jax.stages.stage import Stage

_ZERO = graph.constant(0)


def result_key(i: int) -> str:
    return f"result{i}"


@dataclasses.dataclass(frozen=True, eq=False)
class Choice:
    """Forward values that may be read from memory. Only those that the backward reaches are kept.

    Attributes:
      cuts: Each value, in terms of the leaves that are loaded.
      extra: What the forward kernel would store beside its results, by key.
      results: The values that are read from the stage's own results.
    """

    cuts: Mapping[Node, Node]
    extra: Mapping[str, Output]
    results: Mapping[Node, Node]


def choices(stage: Stage, backward: Sequence[Node], dtype: np.dtype) -> Iterator[Choice]:
    """Every choice worth costing, most accurate first. Tiles are saved as `dtype`."""
    forward, tests = graph.walk(stage.traced.nodes), graph.walk(backward)
    equated = {arg for node in tests if node.op == "eq" for arg in node.args}
    exact = _exact(forward, equated)
    scaled = row_scale.scaled_accumulators(stage.traced)
    tiles = [*map(graph.accumulator, range(stage.ways)), *(scaled[1].values() if scaled else ())]

    readable = _readable_results(stage, equated, dtype)
    for results, kinks in itertools.product((readable, {}), (_kinks(forward, tests), ())):
        dtypes = dict.fromkeys([*tiles, *kinks], dtype) | {node: node.dtype for node in exact}
        extra, saved = {}, {}
        for i, (node, stored) in enumerate(dtypes.items()):
            extra[f"saved{i}"] = Output(_widened(node, stage.program.group), node.kind, stored)
            leaf = graph.operand(f"saved{i}", node.kind, node.dtype)
            saved[node] = leaf if node.width == FULL else graph.columns(leaf, 0, node.width)
        cuts = saved | _inverses(results) | results | {node: saved[node] for node in exact}
        yield Choice(cuts, extra, results)


def _widened(node: Node, group: int | None) -> Node:
    """A slice of a group, padded with zeros so that it can be stored."""
    if node.width == FULL or group is None:
        return node
    return graph.concatenate([node, _ZERO], [node.width, group - node.width], FULL)


def _exact(forward: Sequence[Node], equated: set[Node]) -> list[Node]:
    """The values to save unrounded: finished reductions, and whatever a maximum is taken of.

    The pullback of a maximum or minimum looks for the elements that equal it.
    """
    searched = [n.args[0] for n in forward if n.op == "reduce" and n.params[0] in ("max", "min")]
    in_kernel = [n for n in searched if n.is_tile or n.kind == Kind.PER_GROUP]
    finished = [node for node in forward if node.crosses_tiles]
    return finished + [node for node in in_kernel if node in equated and node.op != "operand"]


def _kinks(forward: Sequence[Node], backward: Sequence[Node]) -> list[Node]:
    """The tiles whose sign the backward tests, as it does that of `acc + bias` under a ReLU.

    Rounding such a tile keeps its sign. Rounding the accumulator, and adding again, does not.
    """
    tests = [node for node in backward if node.op in ("gt", "ge", "lt", "le")]
    signed = {arg for node in tests if _ZERO in node.args for arg in node.args}
    return [n for n in forward if n in signed and n.kind == Kind.TILE and n.op != "operand"]


def _readable_results(stage: Stage, equated: set[Node], dtype: np.dtype) -> dict[Node, Node]:
    """The tile results that can stand in for their own recomputation.

    Rounding one side of a test for equality would break it.
    """
    return {
        node: graph.operand(result_key(i), Kind.TILE)
        for i, (node, out) in enumerate(zip(stage.traced.nodes, stage.program.outputs, strict=True))
        if node.kind == Kind.TILE
        and out.dtype in (dtype, FLOAT)
        and out.overwrites is None
        and node.op != "operand"
        and node not in equated
    }


def _inverses(results: Mapping[Node, Node]) -> dict[Node, Node]:
    """What a ReLU's result, or its square, tells of the values before it."""
    known = {}
    for node, value in results.items():
        if node.op == "square" or (node.op, node.params) == ("integer_pow", (2,)):
            node, value = node.args[0], graph.apply("sqrt", value)
        if node.op == "max" and node.args[1] is _ZERO:
            known[node] = value
            is_positive = graph.apply("gt", node.args[0], _ZERO, dtype=BOOL)
            known[is_positive] = graph.apply("gt", value, _ZERO, dtype=BOOL)
    return known
