"""The ways in which a backward epilogue can get the forward values that it reads.

The pullback of `y = tanh(acc + bias)` is `dy * (1 - y²)`. It can load a saved `acc` and compute `y`
again, or load `y`, which the forward kernel stores anyway. Each such way is a `Choice`.

A saved tile is rounded, and a pullback must see one version of it. `exp(z - logsumexp(z))` is a
softmax only if both terms come from the same `z`: at 32, bfloat16 moves `z` by up to 0.125. So a
choice may not read both a tile and a result that was computed from it before the rounding
(`is_mixed`), and reductions are taken again from the rounded tiles (`consistent`).
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from coda_jax.autodiff import row_scale
from coda_jax.autodiff.gating import Gating
from coda_jax.ir import graph
from coda_jax.ir.graph import BOOL, FLOAT, FULL, Kind, Node
from coda_jax.ir.program import Output
from coda_jax.stages.stage import Stage

_ZERO = graph.constant(0)


def result_key(i: int) -> str:
    """The name under which a backward epilogue loads the stage's result number `i`."""
    return f"result{i}"


def loaded_keys(roots: Sequence[Node]) -> list[str]:
    """The names of the arrays that `roots` are computed from."""
    return [node.params[0] for node in graph.walk(roots) if node.op == "operand"]


@dataclasses.dataclass(frozen=True, eq=False)
class Choice:
    """Forward values that may be read from memory. Only those that the backward reaches are kept.

    Attributes:
      cuts: For each such value, the expression of loaded arrays that replaces it.
      extra: What the forward kernel would store beside its results, by key.
      results: The stage's own results that may be read back, by key.
      changes: Replacements in the forward epilogue, without which the cuts would not hold.
    """

    cuts: Mapping[Node, Node]
    extra: Mapping[str, Output]
    results: Mapping[str, Output]
    changes: Mapping[Node, Node] = dataclasses.field(default_factory=dict)

    def is_mixed(self, keys: Collection[str]) -> bool:
        """Whether loading `keys` would pair a rounded tile with a value from before its rounding.

        That value is a result or an exponential. Two results may be paired, as in plain JAX. So may
        a gate and its unit's result, since no sum there relies on terms that cancel.
        """
        loaded = {key: out for key, out in {**self.extra, **self.results}.items() if key in keys}
        return not self.changes and any(
            tile.dtype != FLOAT and tile.node in graph.walk(out.node.args)
            for key, out in loaded.items()
            for tile_key, tile in loaded.items()
            if _is_exponential(out.node) or (key in self.results and tile_key in self.extra)
        )

    def consistent(self, keys: Collection[str]) -> "Choice":
        """This choice, with the reductions among `keys` taken from the tiles as they are loaded."""
        loaded = {key: out for key, out in {**self.extra, **self.results}.items() if key in keys}
        tiles = {key: out for key, out in loaded.items() if not out.node.crosses_tiles}
        cuts = {node: cut for node, cut in self.cuts.items() if {*loaded_keys([cut])} <= {*tiles}}
        leaves = {graph.operand(key, out.kind, out.node.dtype): out for key, out in tiles.items()}
        stored = {leaf: _rounded(out.node, out.dtype) for leaf, out in leaves.items()}
        reductions = {}
        for key in loaded.keys() - tiles.keys():
            (node,) = graph.substitute(graph.substitute([loaded[key].node], cuts), stored)
            if node is not loaded[key].node:
                reductions[key] = loaded[key]._replace(node=node)
        if not reductions:
            return self
        # XLA may hand a backward the float32 value in place of the stored one. Round it there too.
        rounded = {leaf: _rounded(leaf, out.dtype) for leaf, out in leaves.items()}
        reads = graph.substitute(list(self.cuts.values()), rounded)
        extra = {**self.extra, **reductions}
        return Choice(dict(zip(self.cuts, reads, strict=True)), extra, self.results)


def choices(stage: Stage, backward: Sequence[Node], dtype: np.dtype) -> Iterator[Choice]:
    """Every choice worth costing, most accurate first. At least one of them is not mixed.

    Args:
      backward: The derived cotangents, still in terms of the forward graph.
      dtype: That of the stage's activations. Tiles are saved in it, or as `stage.save_dtype`.
    """
    dtype = dtype if stage.save_dtype is None else stage.save_dtype
    forward, tests = graph.walk(stage.traced.nodes), graph.walk(backward)
    equated = {arg for node in tests if node.op == "eq" for arg in node.args}
    exact = {node: node.dtype for node in _exact(forward, equated)}
    scaled = row_scale.scaled_accumulators(stage.traced)
    tiles = [*map(graph.accumulator, range(stage.ways)), *(scaled[1].values() if scaled else ())]
    kinks, exponentials = _kinks(forward, tests), _exponentials(forward)

    def typed(nodes: Sequence[Node]) -> dict[Node, np.dtype]:
        """float16 ends at 65,504. A norm keeps tiles below that, and an infinity has its sign."""

        def fits(node: Node) -> bool:
            if _is_exponential(node):
                return False
            return bool(scaled) or (node in kinks and _is_only_tested(node, backward))

        is_narrow = dtype == np.float16 and stage.save_dtype is None
        return {node: FLOAT if is_narrow and not fits(node) else dtype for node in nodes}

    readable = _readable_results(stage, equated, dtype)
    for results, tested in itertools.product((readable, {}), (kinks, ())):
        yield _choice(stage, typed([*tiles, *tested, *exponentials]), exact, results)
    if exponentials:
        yield _choice(stage, dict.fromkeys(tiles, FLOAT), exact, {})
    # float16 lacks the range for a quotient, and a stage that recomputes does not keep its result.
    if readable and dtype != np.float16 and not stage.recompute:
        separate = list(scaled[1].values()) if scaled else tiles
        if gating := Gating.of(stage.traced, separate):
            yield _gated(_choice(stage, typed(tiles), exact, readable), gating)


def _gated(choice: Choice, gating: Gating) -> Choice:
    """`choice`, but with `up` recovered from the result."""
    up = gating.recovered(graph.operand(result_key(0), Kind.TILE), choice.cuts[gating.gate])
    cuts, changes = {**choice.cuts, gating.up: up}, {gating.gate: gating.nudged}
    return dataclasses.replace(choice, cuts=cuts, changes=changes)


def _choice(
    stage: Stage,
    tiles: Mapping[Node, np.dtype],
    exact: Mapping[Node, np.dtype],
    results: Mapping[str, Output],
) -> Choice:
    """Reads a value from `exact` if it is there, else from `results`, else from `tiles`."""
    extra, saved = {}, {}
    for i, (node, dtype) in enumerate({**tiles, **exact}.items()):
        extra[f"saved{i}"] = Output(_widened(node, stage.program.group), node.kind, dtype)
        leaf = graph.operand(f"saved{i}", node.kind, node.dtype)
        saved[node] = leaf if node.width == FULL else graph.columns(leaf, 0, node.width)
    read = {out.node: graph.operand(key, Kind.TILE) for key, out in results.items()}
    cuts = saved | _inverses(results) | read | {node: saved[node] for node in exact}
    return Choice(cuts, extra, results)


def _rounded(node: Node, dtype: np.dtype) -> Node:
    is_exact = dtype.itemsize == 4 or (node.op, node.params) == ("round_to", (dtype,))
    return node if is_exact else graph.apply("round_to", node, params=(dtype,))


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


def _is_exponential(node: Node) -> bool:
    return node.op in ("exp", "exp2") and node.kind == Kind.TILE


def _exponentials(forward: Sequence[Node]) -> list[Node]:
    """The exponentials that may be part of a softmax: they are summed, or shifted row by row.

    The rest of that softmax may lie outside the stage, and have seen the unrounded tile. Saving the
    exponential itself costs one rounding, where computing it again would cost `|z|` of them.
    """
    reduced = set(graph.walk(node for node in forward if node.op == "reduce"))

    def is_shifted(exponential: Node) -> bool:
        sums = [node for node in graph.walk(exponential.args) if node.op in ("add", "sub")]
        terms = [arg for node in sums if node.kind == Kind.TILE for arg in node.args]
        return any(term.kind in (Kind.ROW, Kind.PER_GROUP) for term in terms)

    def reads_accumulator(node: Node) -> bool:
        return any(leaf.op == "accumulator" for leaf in graph.walk([node]))

    found = [node for node in forward if _is_exponential(node) and reads_accumulator(node)]
    return [node for node in found if node in reduced or is_shifted(node)]


def _is_sign_test(node: Node) -> bool:
    return node.op in ("gt", "ge", "lt", "le") and _ZERO in node.args


def _kinks(forward: Sequence[Node], backward: Sequence[Node]) -> list[Node]:
    """The tiles whose sign the backward tests, as it does that of `acc + bias` under a ReLU.

    Rounding such a tile keeps its sign. Rounding the accumulator, and adding again, does not.
    """
    signed = {arg for node in backward if _is_sign_test(node) for arg in node.args}
    return [n for n in forward if n in signed and n.kind == Kind.TILE and n.op != "operand"]


def _is_only_tested(tile: Node, backward: Sequence[Node]) -> bool:
    """Whether the backward reads nothing of `tile` but its sign."""
    return all(_is_sign_test(node) for node in graph.walk(backward) if tile in node.args)


def _readable_results(stage: Stage, equated: set[Node], dtype: np.dtype) -> dict[str, Output]:
    """The tile results that can stand in for their own recomputation, by key.

    Rounding one side of a test for equality would break it.
    """
    return {
        result_key(i): out._replace(node=node)
        for i, (node, out) in enumerate(zip(stage.traced.nodes, stage.program.outputs, strict=True))
        if node.kind == Kind.TILE
        and out.dtype in (dtype, FLOAT)
        and out.overwrites is None
        and node.op != "operand"
        and node not in equated
    }


def _inverses(results: Mapping[str, Output]) -> dict[Node, Node]:
    """What a ReLU's result, or its square, tells of the values before it.

    A square in float16 is of no use: below 0.008 it loses its digits.
    """
    known = {}
    for key, out in results.items():
        node, value = out.node, graph.operand(key, Kind.TILE)
        is_square = node.op == "square" or (node.op, node.params) == ("integer_pow", (2,))
        if is_square and out.dtype != np.float16:
            node, value = node.args[0], graph.apply("sqrt", value)
        if node.op == "max" and node.args[1] is _ZERO:
            known[node] = value
            is_positive = graph.apply("gt", node.args[0], _ZERO, dtype=BOOL)
            known[is_positive] = graph.apply("gt", value, _ZERO, dtype=BOOL)
    return known
