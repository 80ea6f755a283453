"""Runs a program after a sum of products, on each device's rows."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import jax

from coda_jax.ir import graph
from coda_jax.ir.graph import Kind
from coda_jax.ir.program import Output, Program
from coda_jax.pallas_kernels.config import GemmConfig
from coda_jax.runtime import configs, launches, mosaic
from coda_jax.runtime import implementation as implementations
from coda_jax.runtime.arrays import Evaluator, Product, multiply
from coda_jax.runtime.implementation import Implementation
from coda_jax.runtime.sharding import Rows, vary


@dataclasses.dataclass(frozen=True)
class Plan:
    """Everything static about a launch.

    Attributes:
      library_gemm: With no epilogue to fuse, use cuBLAS even if the kernel was asked for.
    """

    program: Program
    rows: Rows
    transposed: bool = False
    implementation: Implementation | None = None
    config: GemmConfig | None = None
    library_gemm: bool = False


def run(
    plan: Plan, products: Sequence[Product], operands: Mapping[str, jax.Array]
) -> list[jax.Array]:
    """The program's outputs. Equal ones are stored once, and a bare operand is not copied."""
    program = plan.program
    results: dict[Output, jax.Array] = {}
    for out in program.outputs:
        if out.node.op == "operand" and out.node.kind == out.kind:
            results[out] = operands[out.node.params[0]].astype(out.dtype)
    if remaining := tuple(dict.fromkeys(out for out in program.outputs if out not in results)):
        trimmed = dataclasses.replace(program, outputs=remaining)
        if all(node.op != "accumulator" for node in trimmed.nodes):
            products = []
        used = {key: operands[key] for key in trimmed.operands}
        values = _run(dataclasses.replace(plan, program=trimmed), list(products), used)
        results.update(zip(remaining, values, strict=True))
    return [vary(results[out], plan.rows.varying) for out in program.outputs]


@functools.partial(jax.jit, static_argnums=0)
def _run(plan: Plan, products: list[Product], operands: dict[str, jax.Array]) -> list[jax.Array]:
    has_rows = {key: Kind.ROW in kind for key, kind in plan.program.operands.items()}
    returns_rows = [Kind.ROW in out.kind for out in plan.program.outputs]
    rows, rank = plan.rows, len(plan.rows.shape)
    devices = [
        math.prod(rows.mesh.shape[a] for a in axes) if rows.mesh else 1 for axes in rows.spec
    ]
    shape = tuple(size // count for size, count in zip(rows.shape, devices, strict=True))

    def flat(x: jax.Array) -> jax.Array:
        return x.reshape(math.prod(shape), *x.shape[rank:])

    def local(products: list[Product], operands: dict[str, jax.Array]) -> list[jax.Array]:
        products = [Product(flat(x), weights) for x, weights in products]
        operands = {key: flat(x) if has_rows[key] else x for key, x in operands.items()}
        results = _run_local(plan, math.prod(shape), products, operands)
        pairs = zip(results, returns_rows, strict=True)
        return [x.reshape((*shape, *x.shape[1:])) if is_rows else x for x, is_rows in pairs]

    are_rows = ([Product(True, False)] * len(products), has_rows)  # type: ignore[arg-type]
    return rows.map(local, (products, operands), are_rows, returns_rows)


def _is_plain(program: Program, products: Sequence[Product]) -> bool:
    results = [(out.node, out.dtype) for out in program.outputs]
    return len(products) == 1 and results == [(graph.accumulator(0), products[0].x.dtype)]


def _run_local(
    plan: Plan, count: int, products: Sequence[Product], operands: Mapping[str, jax.Array]
) -> list[jax.Array]:
    implementation, reason = plan.implementation, "asked for"
    if not products:
        implementation, reason = "xla", "no GEMM to fuse with"
    elif (plan.library_gemm or implementation is None) and _is_plain(plan.program, products):
        implementation, reason = "xla", "no epilogue"
    elif implementation is None:
        implementation = implementations.default_implementation(products[0].x.dtype)
        reason = "the kernel needs a Hopper GPU and 16-bit operands"

    if implementation in ("mosaic", "interpret"):
        evaluator = Evaluator(plan.program, count, operands, plan.rows.axes)
        arrays = mosaic.operands(evaluator, products)
        problem = mosaic.problem(plan.program, arrays, plan.transposed)
        obstacle = configs.obstacle(problem) or configs.slower_than_xla(problem)
        if obstacle is None or plan.implementation is not None:
            kernel = mosaic.Kernel(plan.program, plan.transposed, implementation, plan.config)
            return mosaic.run(evaluator, kernel, arrays)
        implementations.warn_of_xla(reason := obstacle)
    return _run_xla(plan, count, products, operands, reason)


def _run_xla(
    plan: Plan,
    count: int,
    products: Sequence[Product],
    operands: Mapping[str, jax.Array],
    reason: str,
) -> list[jax.Array]:
    program, ways = plan.program, len(products[0].weights) if products else 1

    def compute(products: Sequence[Product], operands: Mapping[str, jax.Array]) -> list[jax.Array]:
        if _is_plain(program, products):
            x, weights = products[0]
            return [multiply(x, weights[0], plan.transposed, x.dtype)]
        evaluator = Evaluator(program, count, operands, plan.rows.axes)
        evaluator.accumulate(products, plan.transposed)
        return [evaluator.output(out) for out in program.outputs]

    shape = (count, program.columns * ways, sum(x.shape[1] for x, _ in products))
    loads = tuple(
        program.describe(k, operands[key].dtype, count) for key, k in program.operands.items()
    )
    stores = tuple(program.describe(out.kind, out.dtype, count) for out in program.outputs)
    name = launches.unique_name(program.name, shape, program.listing(), loads, reason)
    launch = launches.Launch(name, "xla", shape, loads, stores, reason=reason)
    return launches.record(launch, compute)(products, operands)
