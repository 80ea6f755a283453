"""`gemm`: one matrix product with an epilogue, differentiable."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from coda_jax import checks
from coda_jax.autodiff.direct import call_directly
from coda_jax.autodiff.stage import Stage, operand_key, stage_p
from coda_jax.chain import chain
from coda_jax.ir import graph
from coda_jax.ir.graph import FLOAT, Kind
from coda_jax.ir.primitives import node_dtype
from coda_jax.ir.program import Output, Program
from coda_jax.ir.trace import Traced, stored, trace
from coda_jax.operands import Operand, checked, tile
from coda_jax.pallas_kernels.config import GemmConfig
from coda_jax.runtime import implementation as implementations
from coda_jax.runtime.implementation import Implementation
from coda_jax.runtime.sharding import Rows, cast_weight, vary_together


@chain
def gemm(
    x: ArrayLike,
    w: ArrayLike | tuple[ArrayLike, ArrayLike],
    epilogue: Callable[..., Any] | None = None,
    *operands: Operand,
    group: int | None = None,
    out_dtype: Any = None,
    add_to: ArrayLike | None = None,
    transposed: bool = False,
    recompute: bool = False,
    implementation: Implementation | None = None,
    config: GemmConfig | None = None,
    name: str | None = None,
) -> Any:
    """Computes `epilogue(x @ w, *operands)` while the product's tile is still on chip.

    >>> import jax, jax.numpy as jnp, coda_jax as coda
    >>> x, w, bias = jnp.ones((4, 8), jnp.bfloat16), jnp.ones((8, 16)), jnp.ones(16)
    >>> y, total = coda.gemm(x, w, lambda z, b: (z + b, z.sum(1)), coda.per_column(bias))
    >>> y.shape, y.dtype.name, total.tolist()
    ((4, 16), 'bfloat16', [128.0, 128.0, 128.0, 128.0])

    Args:
      x: `[..., K]`. The leading dimensions are the M rows.
      w: `[K, N]`, or a pair of such weights, which gives the epilogue two accumulators over the
        same columns. Weights are cast to the dtype of `x`.
      epilogue: A `jax.numpy` function of the float32 `[M, N]` accumulators and then the operands.
        It returns any tree of tiles and of reductions along rows or columns.
      *operands: Arrays with their kinds, such as `coda.per_column(bias)`.
      group: Call the epilogue on each run of this many columns, as `[M, group]`. It may then slice
        and reduce along them. A reduction that it returns has one entry for each group.
      out_dtype: The dtype of float32 tile results: one, or a tree like the results. The default is
        that of `x`. Reductions stay float32.
      add_to: A `[..., N]` buffer to which the first result is added, in place where XLA allows.
      transposed: The weights are stored `[N, K]`.
      recompute: In a chain, do not save this stage's tile results for the next stage's weight
        gradient if the backward epilogue can rebuild them from what it reads anyway.
      implementation: `"mosaic"`, `"interpret"`, `"xla"`, `"autodiff"`, or None for the kernel
        wherever it can run.
      config: The forward kernel's tiling, in place of the automatic choice.
      name: What profiles and `jax.checkpoint` policies call this stage, after `coda_`. The default
        is the epilogue's name.
    """
    x = checks.activation("x", x)
    weights = _weights(w, x, transposed)
    columns = checks.columns(weights[0], transposed)
    _check_options(x, columns, group, implementation, config)
    if not isinstance(recompute, bool):
        raise TypeError(f"recompute must be True or False, got {recompute!r}")
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a string or None, got {name!r}")
    name = name or getattr(epilogue, "__name__", "gemm").strip("<>")
    epilogue = _identity if epilogue is None else epilogue
    _check_epilogue(epilogue, len(weights), len(operands))
    if add_to is not None:
        add_to = checks.shaped("add_to", add_to, (*x.shape[:-1], columns))
        epilogue, operands = _adding(epilogue), (*operands, tile(add_to))

    layout = Program(name, (), columns, group)
    leaves, arrays = _operands(operands, x.shape[:-1], layout)
    leaves = [graph.accumulator(way) for way in range(len(weights))] + leaves
    traced = trace(epilogue, leaves, math.prod(x.shape[:-1]), columns, group)
    outputs = _outputs(traced, out_dtype, x.dtype)
    if add_to is not None:
        outputs[0] = Output(outputs[0].node, Kind.TILE, add_to.dtype, operand_key(len(arrays) - 1))

    program = Program(name, tuple(outputs), columns, group)
    if implementation == "autodiff" and not traced.is_smooth:
        options: Any = {"transposed": transposed, "implementation": implementation, "name": name}
        accumulators = [gemm(x, one, out_dtype=FLOAT, **options) for one in weights]
        results = call_directly(epilogue, program, leaves, accumulators, arrays)
    else:
        args = vary_together([x, *(cast_weight(w, x.dtype) for w in weights), *arrays])
        rows = Rows.of(jax.typeof(args[0]))
        stage = Stage(
            traced, program, rows, len(weights), transposed, implementation, config, recompute
        )
        results = stage_p.bind(*args, stage=stage)
    shaped = [_as_returned(y, traced, i, group) for i, y in enumerate(results)]
    return jax.tree.unflatten(traced.tree, shaped)


def _identity(*values: jax.Array) -> Any:
    return values[0] if len(values) == 1 else values


def _adding(epilogue: Callable[..., Any]) -> Callable[..., Any]:
    def added(*args: jax.Array) -> Any:
        (first, *rest), tree = jax.tree.flatten(epilogue(*args[:-1]))
        if first.shape != args[-1].shape:
            raise ValueError(f"add_to needs a tile as the first result, got shape {first.shape}")
        return jax.tree.unflatten(tree, [args[-1] + first.astype(FLOAT), *rest])

    return added


def _weights(w: Any, x: jax.Array, transposed: bool) -> list[jax.Array]:
    if not isinstance(w, tuple | list):
        return [checks.weight("w", w, x, transposed)]
    weights = [checks.weight(f"w[{i}]", one, x, transposed) for i, one in enumerate(w)]
    if len(weights) != 2 or weights[0].shape != weights[1].shape:
        shapes = [one.shape for one in weights]
        raise ValueError(f"w must be one weight or a pair of one shape, got shapes {shapes}")
    return weights


def _check_epilogue(epilogue: Any, ways: int, operands: int) -> None:
    if not callable(epilogue):
        raise TypeError(f"epilogue must be a function, got {type(epilogue).__name__}")
    try:
        inspect.signature(epilogue, follow_wrapped=False).bind(*range(ways + operands))
    except ValueError:
        pass  # It has no signature to read.
    except TypeError as error:
        raise TypeError(
            f"epilogue must take {ways + operands} argument(s), for {ways} accumulator(s) and then "
            f"{operands} operand(s): {error}"
        ) from None


def _check_options(
    x: jax.Array, columns: int, group: Any, implementation: Any, config: Any
) -> None:
    implementations.check(implementation, x.dtype)
    if group is not None and not (isinstance(group, int) and group > 1 and columns % group == 0):
        raise ValueError(
            f"group must be an integer above 1 that divides N = {columns}, got {group}"
        )
    if config is not None and not isinstance(config, GemmConfig):
        raise TypeError(f"config must be a coda.GemmConfig, got {type(config).__name__}")
    if config is not None and implementation not in ("mosaic", "interpret"):
        raise ValueError(
            f'config needs implementation="mosaic" or "interpret", got {implementation}'
        )


def _operands(
    operands: Sequence[Operand], rows: tuple[int, ...], layout: Program
) -> tuple[list[graph.Node], list[jax.Array]]:
    leaves: list[graph.Node] = []
    arrays: list[jax.Array] = []
    for i, operand in enumerate(operands):
        if not isinstance(operand, Operand):
            raise TypeError(
                f"operand {i} must declare its kind: wrap it in coda.tile, coda.per_row, "
                f"coda.per_column or coda.scalar. Got {type(operand).__name__}"
            )
        label = f"operand {i} (coda.{operand.constructor})"
        if operand.kind == Kind.TABLE and layout.group is None:
            raise ValueError(f"{label} needs a column group: pass group=head_size")
        if operand.constructor == "column_index":
            leaves.append(graph.column_index())
            continue
        array = checked(operand, label, rows, layout.trailing_shape(operand.kind))
        leaves.append(
            graph.operand(operand_key(len(arrays)), operand.kind, node_dtype(array.dtype))
        )
        arrays.append(array)
    return leaves, arrays


def _is_tile_float(dtype: Any) -> bool:
    try:
        return jnp.dtype(dtype) in (*implementations.KERNEL_DTYPES, FLOAT)
    except TypeError:
        return False


def _outputs(traced: Traced, out_dtype: Any, default: np.dtype) -> list[Output]:
    numbers = jax.tree.unflatten(traced.tree, range(len(traced.nodes)))
    try:
        asked = jax.tree.broadcast(out_dtype, numbers, is_leaf=lambda leaf: leaf is None)
    except ValueError:
        raise ValueError(
            f"out_dtype must be one dtype or a tree like {traced.tree}, got {out_dtype}"
        ) from None

    outputs = []
    for i, wish in enumerate(traced.tree.flatten_up_to(asked)):
        dtype, kind = jax.dtypes.canonicalize_dtype(traced.dtype(i)), traced.kinds[i]
        if wish is not None and not _is_tile_float(wish):
            raise TypeError(f"out_dtype must be bfloat16, float16 or float32, got {wish}")
        if kind == Kind.TILE and dtype.itemsize >= 4 and traced.nodes[i].dtype == FLOAT:
            dtype = jnp.dtype(default if wish is None else wish)
        elif kind == Kind.TILE and wish is not None and jnp.dtype(wish) != dtype:
            raise ValueError(f"out_dtype is {wish}, but the epilogue casts result {i} to {dtype}")
        elif kind == Kind.TILE and dtype not in (*implementations.KERNEL_DTYPES, graph.INT):
            raise TypeError(f"a tile result must be a 16- or 32-bit float or int32, got {dtype}")
        outputs.append(Output(stored(traced.nodes[i], dtype), kind, dtype))
    return outputs


def _as_returned(y: jax.Array, traced: Traced, i: int, group: int | None) -> jax.Array:
    """Gives a reduction back the dimensions of size 1 that the epilogue kept."""
    roles = traced.results[i].roles
    if group or all(roles):
        return y
    if Kind.ROW in roles:
        return y[..., None]
    return y.reshape([-1 if role else 1 for role in roles])
