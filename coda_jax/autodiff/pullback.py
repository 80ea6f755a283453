"""Decides what a stage saves, and writes its backward epilogue in terms of that."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from coda_jax.autodiff import row_scale
from coda_jax.autodiff.derive import derive, differentiable
from coda_jax.autodiff.stage import Stage
from coda_jax.ir import graph
from coda_jax.ir.graph import FLOAT, FULL, Kind, Node
from coda_jax.ir.program import Output


def result_key(i: int) -> str:
    return f"result{i}"


@dataclasses.dataclass(frozen=True, eq=False)
class Pullback:
    """The backward of a stage for the inputs numbered `wanted`.

    Attributes:
      cuts: Forward values that the backward reads from memory, each with its leaf.
      extra: Those of them that the forward kernel must store beside its results, by key.
      needs: The keys of all that it reads: operands, results and `extra`.
    """

    stage: Stage
    wanted: tuple[int, ...]
    cuts: Mapping[Node, Node]
    extra: Mapping[str, Output]
    needs: tuple[str, ...]
    full: tuple[Node, ...]

    @classmethod
    def plan(cls, stage: Stage, wanted: Sequence[int], dtype: np.dtype) -> "Pullback":
        """Picks the cheapest set to save. Tiles are saved as `dtype`, like any activation."""
        traced, seeded = stage.traced, differentiable(stage.traced)
        backward = derive(traced, wanted, seeded)
        extra = _savable(stage, backward, dtype)
        plans = []
        for results in (_readable_results(stage, backward, dtype), {}):
            cuts = {out.node: graph.operand(key, out.kind) for key, out in extra.items()}
            cuts |= {n: leaf for n, leaf in results.items() if n not in _maximised(traced.nodes)}
            full = _cut(stage, backward, seeded, cuts)
            leaves = {node.params[0]: node for node in graph.walk(full) if node.op == "operand"}
            needs = tuple(key for key in leaves if not key.startswith("cotangent"))
            used = {key: out for key, out in extra.items() if key in leaves}
            cost = [sum(leaves[key].is_tile for key in keys) for keys in (used, needs)]
            plans.append((cost, cls(stage, tuple(wanted), cuts, used, needs, tuple(full))))
        return min(plans, key=lambda plan: plan[0])[1]

    def cotangents(self, seeded: Sequence[int]) -> Sequence[Node]:
        """The wanted cotangents, when only the `seeded` results have one."""
        if list(seeded) == differentiable(self.stage.traced):
            return self.full
        return _cut(self.stage, derive(self.stage.traced, self.wanted, seeded), seeded, self.cuts)

    def rebuilt(self, result: int) -> Node | None:
        """A result computed again from what is saved for the backward anyway, if it can be."""
        cuts = {node: leaf for node, leaf in self.cuts.items() if leaf.params[0] in self.needs}
        (node,) = graph.substitute([self.stage.traced.nodes[result]], cuts)
        leaves = [leaf for leaf in graph.walk([node]) if leaf.op in ("operand", "accumulator")]
        is_available = all(leaf.params[0] in self.needs for leaf in leaves)
        return node if is_available and result_key(result) not in self.needs else None


def _cut(
    stage: Stage, backward: Sequence[Node], seeded: Sequence[int], cuts: Mapping[Node, Node]
) -> list[Node]:
    kept = {node: leaf for node, leaf in cuts.items() if leaf.params[0].startswith("result")}
    backward = graph.substitute(backward, row_scale.rewrites(stage.traced, backward, seeded, kept))
    return graph.substitute(backward, cuts)


def _maximised(forward: Sequence[Node]) -> list[Node]:
    """The tiles whose maximum or minimum is taken. Its pullback must find that exact value."""
    reductions = [n for n in graph.walk(forward) if n.op == "reduce"]
    tiles = [n.args[0] for n in reductions if n.params[0] in ("max", "min")]
    return [n for n in tiles if n.kind == Kind.TILE and n.width == FULL and n.op != "operand"]


def _savable(stage: Stage, backward: Sequence[Node], dtype: np.dtype) -> dict[str, Output]:
    """What the forward kernel could store for the backward."""
    forward = stage.traced.nodes
    scaled = row_scale.scaled_accumulators(stage.traced)
    tiles = [graph.accumulator(way) for way in range(stage.ways)]
    dtypes = dict.fromkeys(tiles + (list(scaled[1].values()) if scaled else []), dtype)
    compared = {arg for node in graph.walk(backward) if node.op == "eq" for arg in node.args}
    dtypes |= {node: FLOAT for node in _maximised(forward) if node in compared}
    dtypes |= {n: FLOAT for n in graph.walk(forward) if n.crosses_tiles and n.dtype == FLOAT}
    return {
        f"saved{i}": Output(node, node.kind, stored)
        for i, (node, stored) in enumerate(dtypes.items())
        if node.width == FULL
    }


def _readable_results(stage: Stage, backward: Sequence[Node], dtype: np.dtype) -> dict[Node, Node]:
    """The tile results that can stand in for their own recomputation.

    The pullback of `maximum(a, b)` tests `a == maximum(a, b)`, which rounding one side would break.
    """
    compared = {arg for node in graph.walk(backward) if node.op == "eq" for arg in node.args}
    return {
        node: graph.operand(result_key(i), Kind.TILE)
        for i, (node, out) in enumerate(zip(stage.traced.nodes, stage.program.outputs, strict=True))
        if node.kind == Kind.TILE
        and out.dtype in (dtype, FLOAT)
        and out.overwrites is None
        and node.op != "operand"
        and node not in compared
    }
