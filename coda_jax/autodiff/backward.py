"""Pulls cotangents back through a chain, hosting each pullback on the next stage's GEMM."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from coda_jax.autodiff.cotangents import Cotangent, Pending, Through, run_on
from coda_jax.autodiff.derive import cotangent
from coda_jax.autodiff.forward import Record
from coda_jax.autodiff.stage import Stage, stage_p, statistic_p
from coda_jax.ir import graph
from coda_jax.ir.graph import Kind
from coda_jax.ir.program import Output
from coda_jax.runtime.arrays import Product
from coda_jax.runtime.sharding import Rows, vary

Cotangents = collections.defaultdict[Any, Cotangent]


def weight_gradient(x: jax.Array, d_acc: jax.Array, weight: Any, transposed: bool) -> jax.Array:
    """`x.T @ d_acc`, typed like `weight`. It has no epilogue, so it is left to cuBLAS."""
    rows = tuple(range(x.ndim - 1))
    # XLA would join the products that share `x` into one, at the price of copying each `d_acc`.
    x, d_acc = lax.optimization_barrier((x, d_acc))
    sharding = weight.sharding if weight.sharding.mesh.explicit_axes else None
    return lax.dot_general(
        *((d_acc, x) if transposed else (x, d_acc)),
        ((rows, rows), ((), ())),
        preferred_element_type=weight.dtype,
        out_sharding=sharding,
    )


def gathered_late(rows: Rows, d_acc: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Ties a weight to its cotangent, or XLA would keep the forward's gathered copy alive."""
    return lax.optimization_barrier((d_acc, weight)) if rows.axes else (d_acc, weight)


def _zeros(aval: Any) -> Any:
    if not jnp.issubdtype(aval.dtype, jnp.inexact):
        return np.zeros(aval.shape, jax.dtypes.float0)
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    zeros = jnp.zeros(aval.shape, aval.dtype, out_sharding=sharding)
    return vary(zeros, aval.manual_axis_type.varying)


def _typed(x: jax.Array, aval: Any) -> jax.Array:
    return jax.reshard(x, aval.sharding) if aval.sharding.mesh.explicit_axes else x


def _array(pending: Cotangent, aval: Any) -> jax.Array:
    typed = dataclasses.replace(pending, arrays=[_typed(x, aval) for x in pending.arrays])
    return _typed(typed.array(aval), aval)


def _ordinary(eqn: Any, record: Record, cotangents: Cotangents) -> None:
    seeds = [
        _array(cotangents[v], v.aval) if v in cotangents else _zeros(v.aval) for v in eqn.outvars
    ]
    active = [atom for atom, is_active in zip(eqn.invars, record.active, strict=True) if is_active]
    for var, array in zip(active, record.saved(seeds), strict=True):
        cotangents[var].arrays.append(array)


def _stage(eqn: Any, record: Record, cotangents: Cotangents) -> None:
    stage: Stage = eqn.params["stage"]
    pullback, traced, saved = record.pullback, stage.traced, record.saved
    assert pullback is not None
    x, weights, operands = stage.split(eqn.invars)
    x_active, weights_active, _ = stage.split(record.active)

    # The backward epilogue, with each result's cotangent written out as its sum.
    seeded = {i: cotangents[var] for i, var in enumerate(eqn.outvars) if var in cotangents}
    tiles = [seed for i, seed in seeded.items() if traced.kinds[i] == Kind.TILE and seed.products]
    host = tiles[0].host() if tiles and pullback.is_tile_local else []
    sums, arrays = {}, {key: saved[key] for key in pullback.needs}
    for i, seed in seeded.items():
        aval, leaf = eqn.outvars[i].aval, cotangent(traced, i)
        if leaf.kind != Kind.TILE:
            seed = Cotangent([_array(seed, aval)])
        sums[leaf], more = seed.expression(aval, leaf.kind, leaf.params[0], host)
        arrays |= more
    nodes = graph.substitute(pullback.cotangents(list(seeded)), sums)

    leaves = [traced.inputs[i].node for i in pullback.wanted]
    owners = [x if leaf.op == "accumulator" else operands[leaf.params[0]] for leaf in leaves]
    outputs = [
        Output(node, leaf.kind, owner.aval.dtype)
        for node, leaf, owner in zip(nodes, leaves, owners, strict=True)
    ]
    waiting = {i: seed.waiting for i, seed in seeded.items() if seed.waiting}
    outputs += [stage.program.outputs[i]._replace(node=pullback.rebuilt(i)) for i in waiting]  # type: ignore[arg-type]
    name = f"{stage.program.name}_backward"
    program = dataclasses.replace(stage.program, name=name, outputs=tuple(outputs))
    results = run_on(host, program, stage.rows, arrays)

    for callbacks, primal in zip(waiting.values(), results[len(leaves) :], strict=True):
        for callback in callbacks:
            callback(primal)

    def add_weight_gradient(weight: Any, d_acc: jax.Array, primal: jax.Array) -> None:
        gradient = weight_gradient(primal, d_acc, weight.aval, stage.transposed)
        cotangents[weight].arrays.append(gradient)

    for leaf, owner, result in zip(leaves, owners, results, strict=False):
        if leaf.op == "operand":
            cotangents[owner].arrays.append(result)
            continue
        (way,) = leaf.params
        if x_active:
            d_acc, weight = gathered_late(stage.rows, result, saved["weights"][way])
            cotangents[x].products.append(Pending(Product(d_acc, (weight,)), stage))
        if weights_active[way] and "x" in saved:
            add_weight_gradient(weights[way], result, saved["x"])
        elif weights_active[way]:
            cotangents[x].waiting.append(
                functools.partial(add_weight_gradient, weights[way], result)
            )


def backward(
    jaxpr: Any, records: Sequence[Record | None], seeds: Sequence[jax.Array | None]
) -> list[jax.Array | None]:
    """The cotangents of the jaxpr's inputs; None stands for zero, here and in `seeds`."""
    cotangents: Cotangents = collections.defaultdict(Cotangent)
    for atom, seed in zip(jaxpr.outvars, seeds, strict=True):
        is_variable = not isinstance(atom, core.Literal)
        if seed is not None and is_variable and jnp.issubdtype(atom.aval.dtype, jnp.inexact):
            cotangents[atom].arrays.append(seed)

    for eqn, record in reversed(list(zip(jaxpr.eqns, records, strict=True))):
        if record is None or not any(var in cotangents for var in eqn.outvars):
            continue
        if eqn.primitive is stage_p:
            _stage(eqn, record, cotangents)
        elif eqn.primitive is statistic_p:
            seed = _array(cotangents[eqn.outvars[0]], eqn.outvars[0].aval)
            term = Through(eqn.params["statistic"], record.saved, seed)
            cotangents[eqn.invars[0]].add_statistic(term)
        else:
            _ordinary(eqn, record, cotangents)
    return [_array(cotangents[v], v.aval) if v in cotangents else None for v in jaxpr.invars]
