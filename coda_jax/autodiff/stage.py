"""One GEMM with its epilogue, as an equation in the jaxpr of a chain."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.sharding import NamedSharding

from coda_jax.ir.graph import Kind
from coda_jax.ir.program import Output, Program
from coda_jax.ir.trace import Traced
from coda_jax.pallas_kernels.config import GemmConfig
from coda_jax.runtime import dispatch
from coda_jax.runtime.arrays import Product
from coda_jax.runtime.implementation import Implementation
from coda_jax.runtime.sharding import Rows


def operand_key(i: int) -> str:
    return f"operand{i}"


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """Takes `x`, then `ways` weights, then the operands; gives `program.outputs`.

    Attributes:
      recompute: The next GEMM's weight gradient may rebuild this stage's output, not save it.
    """

    traced: Traced
    program: Program
    rows: Rows
    ways: int
    transposed: bool
    implementation: Implementation | None
    config: GemmConfig | None
    recompute: bool

    def split(self, args: Sequence[Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        operands = {operand_key(i): arg for i, arg in enumerate(args[1 + self.ways :])}
        return args[0], tuple(args[1 : 1 + self.ways]), operands

    def run(self, args: Sequence[jax.Array], extra: Sequence[Output] = ()) -> list[jax.Array]:
        """The stage's outputs, then the `extra` values that the same kernel stores."""
        x, weights, operands = self.split(args)
        program = dataclasses.replace(self.program, outputs=(*self.program.outputs, *extra))
        plan = dispatch.Plan(program, self.rows, self.transposed, self.implementation, self.config)
        return dispatch.run(plan, [Product(x, weights)], operands)


stage_p = core.Primitive("coda_gemm")
stage_p.multiple_results = True


@stage_p.def_abstract_eval
def _(x: Any, *_: Any, stage: Stage) -> list[Any]:
    def aval(out: Output) -> Any:
        has_rows = Kind.ROW in out.kind
        shape = stage.rows.shape * has_rows + stage.program.trailing_shape(out.kind)
        spec = stage.rows.partition(has_rows, explicit_only=True)
        sharding = NamedSharding(stage.rows.mesh or x.sharding.mesh, spec)
        return x.update(shape=shape, dtype=out.dtype, sharding=sharding, weak_type=False)

    return [aval(out) for out in stage.program.outputs]


@dataclasses.dataclass(frozen=True, eq=False)
class Statistic:
    """Takes `x` and a cached row statistic of it; gives that statistic, differentiable in `x`.

    Its pullback is tile-local, so it joins the epilogue that sums `x`'s other cotangents.
    """

    traced: Traced


statistic_p = core.Primitive("coda_statistic")
statistic_p.def_abstract_eval(lambda x, cached, statistic: cached)
