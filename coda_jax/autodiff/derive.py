"""The backward epilogue: `jax.vjp` of the forward one, read back as a graph."""

from collections.abc import Sequence

import jax
from jax.extend import core

from coda_jax.ir import graph
from coda_jax.ir.graph import FLOAT, Node
from coda_jax.ir.roles import Value
from coda_jax.ir.trace import Traced


def cotangent(traced: Traced, result: int) -> Node:
    """The leaf that stands for a result's cotangent."""
    return graph.operand(f"cotangent{result}", traced.kinds[result])


def differentiable(traced: Traced) -> list[int]:
    return [i for i, node in enumerate(traced.nodes) if node.dtype == FLOAT]


def derive(traced: Traced, wanted: Sequence[int], seeded: Sequence[int]) -> list[Node]:
    """The cotangents of the `wanted` inputs, given those of the `seeded` results."""
    forward = core.jaxpr_as_fun(traced.jaxpr)

    def pullback(inputs: list[jax.Array], cotangents: list[jax.Array]) -> tuple[jax.Array, ...]:
        def of_wanted(*values: jax.Array) -> list[jax.Array]:
            chosen = dict(zip(wanted, values, strict=True))
            results = forward(*(chosen.get(i, x) for i, x in enumerate(inputs)))
            return [results[i] for i in seeded]

        return jax.vjp(of_wanted, *(inputs[i] for i in wanted))[1](cotangents)

    avals = [traced.jaxpr.out_avals[i] for i in seeded]
    jaxpr = jax.make_jaxpr(pullback)(list(traced.jaxpr.in_avals), avals)
    seeds = [Value(cotangent(traced, i), traced.results[i].roles) for i in seeded]
    results = traced.new_importer().read(jaxpr, [*traced.inputs, *seeds])
    # The jaxpr covers one column group. An input that all groups share collects from each.
    return [
        graph.reduce("sum", result.node, ~traced.inputs[i].node.kind)
        for i, result in zip(wanted, results, strict=True)
    ]
