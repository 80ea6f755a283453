"""The rewrite that gives each product its factors' precision."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Var

from coda_jax.ir import graph
from coda_jax.ir.atoms import array_type
from coda_jax.ir.graph import FLOAT, Kind, Node
from coda_jax.runtime.fp8 import QuantisedWeight
from coda_jax.runtime.product import FP8
from coda_jax.runtime.sharding import cast_weight, vary, whole
from coda_jax.stages.plan import Builder, Plan, Quantise, Step, rewrite_stages
from coda_jax.stages.stage import Stage, Term, Weight


def largest(tile: Node) -> Node:
    """The largest magnitude in each row. In a pass, XLA finds it along with the row's sums."""
    return graph.reduce("max", graph.apply("abs", tile), Kind.PER_COLUMN)


def set_precision(plan: Plan) -> Plan:
    """`plan` with every weight folded with its gain, and cast or quantised.

    In an FP8 stage only the first term is FP8, and not an adapter's. The maximum of its input comes
    from the epilogue that makes that, unless a norm bounds it.
    """

    def prepare(builder: Builder, stage: Stage, step: Step) -> Step:
        terms: list[Term[Var]] = []
        for term in step.args.terms:
            is_fp8 = stage.precision == "fp8" and not terms
            weights = tuple(_prepared(builder, stage, w, is_fp8) for w in term.weights)
            needs_top = is_fp8 and not stage.is_normalised
            top = builder.by_product(term.x, lambda tile, _: largest(tile)) if needs_top else None
            terms.append(Term(term.x, weights, top))
        return step._replace(args=dataclasses.replace(step.args, terms=tuple(terms)))

    return rewrite_stages(plan, prepare)


def _prepared(builder: Builder, stage: Stage, w: Weight[Var], is_fp8: bool) -> Weight[Var]:
    if w.array is None:
        return w
    args = (w.array,) if w.gain is None else (w.array, w.gain)

    def fold(w: jax.Array, gain: jax.Array | None = None) -> jax.Array:
        if gain is not None:
            axis = 0 if stage.transposed else 1
            w = w.astype(FLOAT) * jnp.expand_dims(whole(gain).astype(FLOAT), axis)
        return vary(w if is_fp8 else cast_weight(w, stage.dtype), stage.rows.varying)

    # Ordinary autodiff of the fold gives the gradients of the weight and the gain. An FP8 product
    # never reads its value, so XLA does not compute that.
    folded = builder.apply(fold, *args)
    if not is_fp8:
        return Weight(folded, ranks=w.ranks)
    avals = [ShapedArray(array_type(w.array).shape, FP8)] * 2 + [ShapedArray((), FLOAT)]
    copies = builder.add(Step(Quantise(stage), args, tuple(map(Var, avals))))
    return Weight(folded, QuantisedWeight(*copies))
