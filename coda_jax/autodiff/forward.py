"""Runs a chain's jaxpr forward, and keeps what its backward will read."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core, source_info_util

from coda_jax.autodiff.pullback import Pullback
from coda_jax.autodiff.saving import result_key
from coda_jax.autodiff.stage import Stage, stage_p, statistic_p
from coda_jax.ir.graph import Kind
from coda_jax.runtime.sharding import left_sharded


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    """What one equation leaves for the backward.

    Attributes:
      saved: Arrays by name; for ordinary JAX code, its `jax.vjp` function.
      active: Which of the equation's inputs need a cotangent.
    """

    saved: Any
    active: tuple[bool, ...] = dataclasses.field(metadata={"static": True})
    pullback: Pullback | None = dataclasses.field(default=None, metadata={"static": True})


def _evaluate(eqn: Any, args: Sequence[Any]) -> list[Any]:
    """Runs one ordinary equation."""
    invars = [core.Var(atom.aval) for atom in eqn.invars]
    outvars = [core.Var(var.aval) for var in eqn.outvars]
    single = eqn.replace(invars=invars, outvars=outvars)
    info = core.DebugInfo("chain", eqn.primitive.name, None, None)
    return jax.core.eval_jaxpr(
        core.Jaxpr([], invars, outvars, [single], eqn.effects, info), [], *args
    )


def _ordinary(eqn: Any, args: Sequence[Any], active: tuple[bool, ...]) -> tuple[list, Record]:
    def of_active(*values: jax.Array) -> list[Any]:
        remaining = iter(values)
        return _evaluate(
            eqn, [next(remaining) if a else x for x, a in zip(args, active, strict=True)]
        )

    results, pullback = jax.vjp(of_active, *(x for x, a in zip(args, active, strict=True) if a))
    return results, Record(pullback, active)


def _stage(
    stage: Stage, args: Sequence[Any], active: tuple[bool, ...], keep_x: bool
) -> tuple[list, Record]:
    x, weights, operands = stage.split(args)
    x_active, weights_active, operands_active = stage.split(active)
    accumulators = [way for way in range(stage.ways) if x_active or weights_active[way]]
    leaves = [value.node for value in stage.traced.inputs]
    wanted = accumulators + [
        i
        for i, leaf in enumerate(leaves)
        if leaf.op == "operand" and operands_active[leaf.params[0]]
    ]
    pullback = Pullback.plan(stage, wanted, x.dtype)

    values = stage.run(args, list(pullback.extra.values()))
    values = [checkpoint_name(value, f"coda_{stage.program.name}") for value in values]
    results = values[: len(stage.program.outputs)]
    available = operands | {result_key(i): result for i, result in enumerate(results)}
    available |= dict(zip(pullback.extra, values[len(results) :], strict=True))
    saved = {key: available[key] for key in pullback.needs}
    if x_active:
        saved["weights"] = weights
    if any(weights_active) and keep_x:
        saved["x"] = x
    return results, Record(saved, active, pullback)


def _hold_back_weights(stages: Sequence[Any], values: dict[Any, Any]) -> None:
    """Ties a chain's weights to its first input, or XLA would gather every layer's at the start."""
    weights = [w for eqn in stages for w in eqn.params["stage"].split(eqn.invars)[1]]
    atoms = [atom for atom in (stages[0].invars[0], *weights) if not isinstance(atom, core.Literal)]
    tied = [var for var in dict.fromkeys(atoms) if var in values]
    held = jax.lax.optimization_barrier([values[var] for var in tied])
    values.update(zip(tied, map(left_sharded, held), strict=True))


def forward(
    jaxpr: Any, inputs: Sequence[Any], perturbed: Sequence[bool]
) -> tuple[list[Any], list[Record | None]]:
    """The jaxpr's results, and a record for each equation that a perturbed input reaches."""
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    reached = {
        var for var, is_perturbed in zip(jaxpr.invars, perturbed, strict=True) if is_perturbed
    }
    computed: set[Any] = set()  # Values that depend on a stage.
    rebuildable: set[Any] = set()

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    def among(atom: Any, variables: set[Any]) -> bool:
        return not isinstance(atom, core.Literal) and atom in variables

    records: list[Record | None] = []
    stages = [eqn for eqn in jaxpr.eqns if eqn.primitive is stage_p]
    for eqn in jaxpr.eqns:
        if stages and eqn is stages[0] and eqn.params["stage"].rows.axes:
            _hold_back_weights(stages, values)
        args, record = [read(atom) for atom in eqn.invars], None
        active = tuple(among(atom, reached) for atom in eqn.invars)
        floats = [var for var in eqn.outvars if jnp.issubdtype(var.aval.dtype, jnp.inexact)]
        is_active = any(active) and bool(floats) and eqn.primitive.name != "stop_gradient"
        if eqn.primitive is statistic_p:
            results, record = [args[1]], Record(args[0], active) if active[0] else None
        elif eqn.primitive is stage_p:
            stage = eqn.params["stage"]
            x, weights, _ = stage.split(eqn.invars)
            keep_x = not among(x, rebuildable) or any(among(w, computed) for w in weights)
            with source_info_util.extend_name_stack(str(eqn.source_info.name_stack) or "coda"):
                if is_active:
                    results, record = _stage(stage, args, active, keep_x)
                else:
                    results = stage.run(args)
            if record and record.pullback and stage.recompute:
                outputs = zip(eqn.outvars, stage.program.outputs, strict=True)
                for i, (var, out) in enumerate(outputs):
                    if out.kind == Kind.TILE and record.pullback.rebuilt(i):
                        rebuildable.add(var)
        elif is_active:
            results, record = _ordinary(eqn, args, active)
        else:
            results = _evaluate(eqn, args)
        values.update(zip(eqn.outvars, results, strict=True))
        reached.update(floats if record else ())
        if eqn.primitive is stage_p or any(among(atom, computed) for atom in eqn.invars):
            computed.update(eqn.outvars)
        records.append(record)
    return [read(atom) for atom in jaxpr.outvars], records
