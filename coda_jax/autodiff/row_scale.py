"""Takes the accumulator out of the cotangent of a deferred norm's row scale.

For `z = r * acc`, autodiff gives `dr = Σ acc·dz`. That equals `Σ z·dz / r`, so `z` alone is saved.
When the outputs are linear in `z` it also equals `Σ out·d_out / r`, and nothing need be saved. Both
divide by `r`, so they apply only where `r` is an `rsqrt` in the epilogue. That is 0 only at
infinity, where its own derivative is 0 too.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from coda_jax.autodiff.derive import cotangent
from coda_jax.ir import graph
from coda_jax.ir.graph import Kind, Node
from coda_jax.ir.trace import Traced


def scaled_accumulators(traced: Traced) -> tuple[Node, dict[Node, Node]] | None:
    """The row scale `r`, and `z = r * acc` for each accumulator.

    None unless the epilogue does nothing with its accumulators but scale them by one `rsqrt`.
    """
    uses = [
        (arg, node)
        for node in graph.walk(traced.nodes)
        for arg in node.args
        if arg.op == "accumulator"
    ]
    scales = {other for acc, node in uses for other in node.args if other is not acc}
    if len(scales) != 1 or any(node.op == "accumulator" for node in traced.nodes):
        return None
    (scale,) = scales
    is_only_scaled = all(node.op == "mul" for _, node in uses) and len(dict(uses)) == len(uses)
    if is_only_scaled and scale.op == "rsqrt" and scale.kind == Kind.ROW:
        return scale, dict(uses)
    return None


def _linear_results(traced: Traced, scaled: Sequence[Node]) -> list[int] | None:
    """The results that depend on `scaled`, if they are all tiles and linear in it."""
    # Each spelling of `z` gets its own share of `dz`, and the outputs tell only the total.
    if not traced.is_smooth or traced.repeated.intersection(scaled):
        return None
    linear = set(scaled)
    for node in graph.walk(traced.nodes):
        count = sum(arg in linear for arg in node.args)
        if count and node not in linear:
            is_sum = node.op in ("add", "sub", "neg", "slice", "concatenate")
            if not (count == len(node.args) if is_sum else node.op == "mul" and count == 1):
                return None
            linear.add(node)
    return [i for i, node in enumerate(traced.nodes) if node in linear]


def _terms(node: Node) -> list[Node]:
    return [term for arg in node.args for term in _terms(arg)] if node.op == "add" else [node]


def _total(terms: Sequence[Node], axes: Kind) -> Node:
    add = functools.partial(graph.apply, "add")
    return graph.reduce("sum", functools.reduce(add, terms, graph.constant(0)), axes)


def unless_zero(factor: Node, product: Node) -> Node:
    """`product`, but 0 wherever its `factor` is, though the other factor be infinite or NaN."""
    zero = graph.constant(0)
    return graph.apply("where", graph.apply("eq", factor, zero, dtype=graph.BOOL), zero, product)


def rewrites(
    traced: Traced, backward: Sequence[Node], seeded: Sequence[int], kept: Mapping[Node, np.dtype]
) -> dict[Node, Node]:
    """Replacements for the sums in `backward` that read an accumulator.

    Args:
      seeded: The results that have a cotangent.
      kept: The results that may be read back, with the dtypes that they are stored in.
    """
    if not (found := scaled_accumulators(traced)):
        return {}
    scale, scaled = found
    linear = _linear_results(traced, list(scaled.values()))

    def reads_accumulator(term: Node) -> bool:
        is_product = term.op == "mul" and term not in scaled.values()
        return is_product and sum(arg in scaled for arg in term.args) == 1

    def times_cotangent(result: int) -> Node:
        """An element that overflowed float16 does no harm as long as it is masked."""
        out, seed = traced.nodes[result], cotangent(traced, result)
        product = graph.apply("mul", out, seed)
        return unless_zero(seed, product) if kept[out] == np.float16 else product

    replacements = {}
    for node in graph.walk(backward):
        if node.op != "reduce" or node.params[0] != "sum" or Kind.ROW in node.params[1]:
            continue
        terms, axes = _terms(node.args[0]), node.params[1]
        if not (matched := [term for term in terms if reads_accumulator(term)]):
            continue
        others = [term for term in terms if term not in matched]
        if linear is not None and len(scaled) == 1 and all(traced.nodes[i] in kept for i in linear):
            products = [times_cotangent(i) for i in linear if i in seeded]
        else:
            products = [graph.apply("mul", *(scaled.get(a, a) for a in t.args)) for t in matched]
        is_zero = graph.apply("eq", scale, graph.constant(0), dtype=graph.BOOL)
        divisor = graph.apply("where", is_zero, graph.constant(1), scale)
        unscaled = graph.apply("div", _total(products, axes), divisor)
        replacements[node] = graph.apply("add", unscaled, _total(others, axes))
    return replacements
