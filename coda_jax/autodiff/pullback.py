"""Decides what a stage saves, and writes its backward epilogue in terms of that."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from coda_jax.autodiff import row_scale
from coda_jax.autodiff.derive import cotangent, derive, differentiable
from coda_jax.autodiff.saving import Choice, choices, result_key
from coda_jax.ir import graph
from coda_jax.ir.graph import Kind, Node
from coda_jax.ir.program import Output
from coda_jax.stages.stage import Stage


@dataclasses.dataclass(frozen=True, eq=False)
class Pullback:
    """The backward of a stage for the inputs numbered `wanted`.

    Attributes:
      extra: What the forward kernel must store beside its results, by key.
      needs: The keys of all that the backward reads: operands, results and `extra`.
      full: The wanted cotangents, when every result has one.
    """

    stage: Stage
    wanted: tuple[int, ...]
    choice: Choice
    extra: Mapping[str, Output]
    needs: tuple[str, ...]
    full: tuple[Node, ...]

    @classmethod
    def plan(cls, stage: Stage, wanted: Sequence[int], dtype: np.dtype) -> "Pullback":
        """Picks the choice that stores the fewest tiles, and then loads the fewest."""
        seeded = differentiable(stage.traced)
        backward = derive(stage.traced, wanted, seeded)
        plans = []
        for choice in choices(stage, backward, dtype):
            full = _cut(stage, backward, seeded, choice)
            leaves = {node.params[0]: node for node in graph.walk(full) if node.op == "operand"}
            needs = tuple(key for key in leaves if not key.startswith("cotangent"))
            used = {key: out for key, out in choice.extra.items() if key in leaves}
            cost = [sum(leaves[key].is_tile for key in keys) for keys in (used, needs)]
            plans.append((cost, cls(stage, tuple(wanted), choice, used, needs, tuple(full))))
        return min(plans, key=lambda plan: plan[0])[1]

    @property
    def is_tile_local(self) -> bool:
        """Whether it can run on a GEMM's tiles: no tile waits for a sum over a tile cotangent.

        Custom rules can break this, and so can a reduction of an operand that was broadcast.
        """
        traced = self.stage.traced
        seeds = {cotangent(traced, i) for i, kind in enumerate(traced.kinds) if kind == Kind.TILE}
        outputs = zip(self.wanted, self.full, strict=True)
        tiles = [node for i, node in outputs if traced.inputs[i].node.kind == Kind.TILE]
        tiles += [node for node in graph.walk(self.full) if node.kind == Kind.TILE]
        return seeds.isdisjoint(graph.walk(n for n in graph.walk(tiles) if n.crosses_tiles))

    def cotangents(self, seeded: Sequence[int]) -> Sequence[Node]:
        """The wanted cotangents, when only the `seeded` results have one."""
        if list(seeded) == differentiable(self.stage.traced):
            return self.full
        return _cut(self.stage, derive(self.stage.traced, self.wanted, seeded), seeded, self.choice)

    def rebuilt(self, result: int) -> Node | None:
        """A result computed again from what is saved for the backward anyway, if it can be."""

        def is_available(roots: Iterable[Node]) -> bool:
            leaves = [n for n in graph.walk(roots) if n.op in ("operand", "accumulator")]
            return all(leaf.params[0] in self.needs for leaf in leaves)

        cuts = {node: read for node, read in self.choice.cuts.items() if is_available([read])}
        (node,) = graph.substitute([self.stage.traced.nodes[result]], cuts)
        return node if is_available([node]) and result_key(result) not in self.needs else None


def _cut(
    stage: Stage, backward: Sequence[Node], seeded: Sequence[int], choice: Choice
) -> list[Node]:
    rewrites = row_scale.rewrites(stage.traced, backward, seeded, choice.results)
    return graph.substitute(graph.substitute(backward, rewrites), choice.cuts)
