"""Cotangents that are not computed until it is known which epilogue can absorb them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from coda_jax.autodiff.derive import cotangent, derive
from coda_jax.autodiff.stage import Stage, Statistic, operand_key
from coda_jax.ir import graph
from coda_jax.ir.graph import Kind, Node
from coda_jax.ir.program import Output, Program
from coda_jax.runtime import dispatch
from coda_jax.runtime.arrays import Product
from coda_jax.runtime.sharding import Rows


class Pending(NamedTuple):
    """A backward GEMM, `d_acc @ weight.T`, that has not run."""

    product: Product
    stage: Stage

    @property
    def launch(self) -> tuple[Any, ...]:
        """Products that agree in this can share one accumulator."""
        return not self.stage.transposed, self.stage.implementation


class Through(NamedTuple):
    """A cotangent that reaches `x` through one of its cached statistics."""

    statistic: Statistic
    x: jax.Array
    cotangent: jax.Array


@dataclasses.dataclass
class Cotangent:
    """The sum of all these terms.

    Attributes:
      waiting: Weight gradients that need the primal value, which was not saved.
    """

    arrays: list[jax.Array] = dataclasses.field(default_factory=list)
    products: list[Pending] = dataclasses.field(default_factory=list)
    statistics: dict[Node, Through] = dataclasses.field(default_factory=dict)
    waiting: list[Callable[[jax.Array], None]] = dataclasses.field(default_factory=list)

    def add_statistic(self, term: Through) -> None:
        """Q, K and V read the same statistic, and its pullback runs once for the three."""
        (key,) = term.statistic.traced.nodes
        if earlier := self.statistics.get(key):
            term = term._replace(cotangent=earlier.cotangent + term.cotangent)
        self.statistics[key] = term

    def expression(
        self, aval: Any, kind: Kind, prefix: str, host: Sequence[Pending]
    ) -> tuple[Node, dict[str, jax.Array]]:
        """The sum as a graph with its operands. `host` is what the accumulator will hold."""
        hosted = {id(pending) for pending in host}
        others = [pending for pending in self.products if id(pending) not in hosted]
        arrays = self.arrays + ([Cotangent(products=others).array(aval)] if others else [])
        operands = {f"{prefix}_{i}": array for i, array in enumerate(arrays)}
        terms = [graph.accumulator(0)] if len(others) < len(self.products) else []
        terms += [graph.operand(key, kind) for key in operands]
        for i, (statistic, x, seed) in enumerate(self.statistics.values()):
            traced, keys = statistic.traced, (f"{prefix}_x{i}", f"{prefix}_statistic{i}")
            leaves = (graph.operand(operand_key(0), Kind.TILE), cotangent(traced, 0))
            renamed = {n: graph.operand(k, n.kind) for n, k in zip(leaves, keys, strict=True)}
            terms += graph.substitute(derive(traced, [0], [0]), renamed)
            operands |= dict(zip(keys, (x, seed), strict=True))
        return functools.reduce(functools.partial(graph.apply, "add"), terms), operands

    def host(self) -> list[Pending]:
        """The products that one kernel can sum."""
        return [pending for pending in self.products if pending.launch == self.products[0].launch]

    def array(self, aval: Any) -> jax.Array:
        """Computes the sum, for a value whose producer has no epilogue to offer."""
        if not self.products and not self.statistics:
            return functools.reduce(jnp.add, self.arrays)
        host = self.host()
        node, operands = self.expression(aval, Kind.TILE, "cotangent", host)
        name = "norm_backward" if self.statistics else "input_gradient"
        program = Program(name, (Output(node, Kind.TILE, aval.dtype),), aval.shape[-1])
        return run_on(host, program, Rows.of(aval), operands)[0]


def run_on(
    host: Sequence[Pending], program: Program, rows: Rows, operands: dict[str, jax.Array]
) -> list[jax.Array]:
    """Runs a backward program as the epilogue of `host`, or as a pass of its own without one."""
    transposed, implementation = host[0].launch if host else (False, "xla")
    plan = dispatch.Plan(program, rows, transposed, implementation, library_gemm=True)
    return dispatch.run(plan, [pending.product for pending in host], operands)
