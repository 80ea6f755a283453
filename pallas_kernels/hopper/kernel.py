"""The kernel itself: its roles, its buffers, and the padding around it."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from coda_jax.pallas_kernels.duration import with_duration
from coda_jax.pallas_kernels.hopper.config import (
    CONSUMERS,
    FRAGMENT_ROWS,
    REDUCTION_SCRATCH_BYTES,
    WARP_ROWS,
    staged_tiles,
    tile_k,
)
from coda_jax.pallas_kernels.hopper.epilogue import Globals, TileEpilogue
from coda_jax.pallas_kernels.hopper.mainloop import Ring
from coda_jax.pallas_kernels.hopper.memory import (
    COLUMN_MULTIPLE,
    ROW_MULTIPLE,
    Ref,
    narrow_indices,
    pad,
    swizzle_columns,
)
from coda_jax.pallas_kernels.hopper.tile_queue import TileQueue
from coda_jax.pallas_kernels.hopper.tiling import Tiling
from coda_jax.pallas_kernels.precompile import precompiled
from coda_jax.pallas_kernels.problem import ROWS, Epilogue, Reduction, TileOut
from coda_jax.pallas_kernels.reductions import REDUCERS, State
from coda_jax.pallas_kernels.schedulers import (
    CLUSTER,
    GRID,
    WARPGROUP,
    DealtTiles,
    Tile,
    TileOrder,
    scheduler_for,
)


class Operands(NamedTuple):
    """The arrays of a `Problem`.

    `b[i]` has a right factor of `a[i]` for each accumulator, and a tail comes last. `table` is the
    int32 vector that a scheduler for experts reads.
    """

    a: Sequence[jax.Array]
    b: Sequence[Sequence[jax.Array]]
    tiles: Sequence[jax.Array] = ()
    rows: Sequence[jax.Array] = ()
    columns: Sequence[jax.Array] = ()
    scalars: Sequence[jax.Array] = ()
    table: jax.Array | None = None


def _width(size: int, swizzle: int, covered: int) -> int:
    """`size` in whole swizzles, and in at least two if the tiles reach past the first.

    Mosaic drops a copy's index along a dimension of one swizzle. The copy engine then cannot tell
    that a store lies in the margin, and writes it over the result.
    """
    return max(pl.align_to(size, swizzle), 2 * swizzle if covered > swizzle else 0)


def _padded_shape(tiling: Tiling) -> tuple[int, int]:
    problem, chunk = tiling.problem, tiling.config.chunk
    swizzles = [swizzle_columns(chunk, t.dtype) for t in problem.tiles_in + problem.tiles_out]
    columns = max([COLUMN_MULTIPLE, *swizzles])
    rows = problem.m if tiling.clips_rows else pl.align_to(problem.m, ROW_MULTIPLE)
    return rows, _width(problem.n, columns, tiling.covered[1])


def _result(tiling: Tiling, out: TileOut) -> jax.ShapeDtypeStruct | None:
    """The padded array to allocate for `out`, if it needs one."""
    if out.transposed and tiling.problem.square:
        return None
    m, n = _padded_shape(tiling)
    if out.transposed:
        m = tiling.problem.m if tiling.clips(out) else _width(m, FRAGMENT_ROWS, tiling.covered[0])
    shape = (n, m) if out.transposed else (m, n)
    return jax.ShapeDtypeStruct(shape, out.dtype) if out.overwrites is None else None


def _padded(tiling: Tiling, operands: Operands) -> Operands:
    problem, (m, n) = tiling.problem, _padded_shape(tiling)
    rows, columns = tiling.covered  # Only bulk copies check their bounds.
    tile_m, tile_n = (m, n) if staged_tiles(problem, tiling.config) else (rows, columns)
    ks = [pl.align_to(k, tile_k(dtype)) for k, dtype in problem.pairs]
    if tiling.fills_margin:
        ks[: len(problem.ks)] = problem.ks

    def left(a: jax.Array, k: int) -> jax.Array:
        if problem.left_transposed:
            return pad(a, k, pl.align_to(problem.left_rows, COLUMN_MULTIPLE))
        is_clipped = tiling.clips_rows and a.dtype == problem.dtype  # A tail is narrow.
        return pad(a, m if is_clipped else pl.align_to(problem.left_rows, ROW_MULTIPLE), k)

    def right(b: jax.Array, k: int) -> jax.Array:
        return pad(b, *b.shape[:-2], *((n, k) if problem.transposed else (k, n)))

    return Operands(
        [left(a, k) for a, k in zip(operands.a, ks, strict=True)],
        [[right(b, k) for b in rights] for rights, k in zip(operands.b, ks, strict=True)],
        [
            pad(tile, tile_m, tile.shape[1] if spec.repeated else tile_n)
            for tile, spec in zip(operands.tiles, problem.tiles_in, strict=True)
        ],
        [
            pad(v.T, columns // tiling.fragment_width, rows) if v.ndim == 2 else pad(v, rows)
            for v in operands.rows
        ],
        [
            pad(v, rows // FRAGMENT_ROWS, columns) if v.ndim == 2 else pad(v, columns)
            for v in operands.columns
        ],
        [scalar.reshape(1) for scalar in operands.scalars],
        operands.table,
    )


def _partials(tiling: Tiling, reduction: Reduction) -> list[jax.ShapeDtypeStruct]:
    rows, columns = tiling.covered
    if reduction.axis == ROWS:
        shape = (rows // (WARP_ROWS if reduction.is_by_warp else FRAGMENT_ROWS), columns)
    else:
        shape = (columns // (tiling.problem.group or tiling.width), rows)
    return [jax.ShapeDtypeStruct(shape, jnp.float32)] * REDUCERS[reduction.op].size


def _finish(tiling: Tiling, reduction: Reduction, state: State) -> jax.Array:
    problem, finish = tiling.problem, REDUCERS[reduction.op].finish
    if reduction.op == "strip_sum":
        return finish(state)[: pl.cdiv(problem.m, FRAGMENT_ROWS), : problem.n]
    if reduction.axis == ROWS:
        return finish(state)[: problem.n]
    if problem.group:
        return finish([s[None] for s in state])[: problem.n // problem.group, : problem.m].T
    return finish(state)[: problem.m]


def _run(
    tiling: Tiling,
    epilogue: Epilogue,
    inputs: Operands,
    gmem: Globals,
    scratch: Sequence[Ref],
) -> None:
    ring = Ring(tiling, *scratch[0]) if tiling.problem.ks else None
    warpgroup = lax.axis_index(WARPGROUP)
    scheduler = scheduler_for(tiling.problem, tiling.tile_grid, inputs.table)
    order: TileOrder = DealtTiles(scheduler)
    if tiling.is_dynamic:
        order = TileQueue(scheduler, tiling.interpret, *scratch[2])

    @pl.when(warpgroup == CONSUMERS)
    def _producer() -> None:
        plgpu.set_max_registers(40, action="decrease")
        if ring:
            ring.produce(order, inputs.a, inputs.b)
        elif tiling.is_dynamic:
            order.produce(lambda _: None)

    @pl.when(warpgroup < CONSUMERS)
    def _consumer() -> None:
        plgpu.set_max_registers(232, action="increase")

        def compute(tile: Tile) -> None:
            pending = TileEpilogue(tiling, gmem, scratch[1], tile)
            pending.run(epilogue, ring.multiply(tile) if ring else [])

        first, stride = (warpgroup, CONSUMERS) if tiling.config.pingpong else (0, 1)
        TileEpilogue.finish(tiling, scratch[1], order.consume(compute, first, stride))


@narrow_indices()
def launch(
    operands: Operands, *, tiling: Tiling, epilogue: Epilogue, name: str
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Returns the tile results and the finished reductions of `tiling.problem`."""
    problem, operands = tiling.problem, _padded(tiling, operands)
    overwritten = [out.overwrites for out in problem.tiles_out if out.overwrites is not None]
    in_place = {i: jax.new_ref(operands.tiles[i]) for i in overwritten}
    others = [None if i in in_place else tile for i, tile in enumerate(operands.tiles)]

    def body(
        inputs: Operands, fresh: Sequence[Ref], partials: Sequence[Sequence[Ref]], *scratch: Ref
    ) -> None:
        tiles_in = [in_place.get(i, ref) for i, ref in enumerate(inputs.tiles)]
        tiles_out = [
            ref if out.overwrites is None else in_place[out.overwrites]
            for ref, out in zip(fresh, problem.tiles_out, strict=True)
        ]
        tiles_out = [fresh[0]] * 2 if problem.square else tiles_out
        gmem = Globals(tiles_in, inputs.rows, inputs.columns, inputs.scalars, tiles_out, partials)
        _run(tiling, epilogue, inputs, gmem, scratch)

    call = plgpu.kernel(
        body,
        out_type=(
            [_result(tiling, out) for out in problem.tiles_out],
            [_partials(tiling, reduction) for reduction in problem.reductions],
        ),
        scratch_types=(
            Ring.scratch(tiling) if problem.ks else (),
            TileEpilogue.scratch(tiling),
            TileQueue.scratch() if tiling.is_dynamic else (),
        ),
        grid=(tiling.clusters,),
        grid_names=(GRID,),
        cluster=(tiling.cluster_size,),
        cluster_names=(CLUSTER,),
        num_threads=CONSUMERS + 1,
        thread_name=WARPGROUP,
        kernel_name=name,
        interpret=plgpu.InterpretGPUParams(detect_races=True) if tiling.interpret else None,
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            unsafe_no_auto_barriers=True,  # Every barrier is placed by hand.
            reduction_scratch_bytes=REDUCTION_SCRATCH_BYTES if problem.reduces_across_warps else 0,
        ),
    )
    with with_duration(problem):
        fresh, partials = call(operands._replace(tiles=others))  # type: ignore[arg-type]

    tiles = [
        tile if out.overwrites is None else jax.freeze(in_place[out.overwrites])
        for tile, out in zip(fresh, problem.tiles_out, strict=True)
    ]
    tiles, partials = precompiled((tiles, partials), name)
    finished = [_finish(tiling, *pair) for pair in zip(problem.reductions, partials, strict=True)]
    return [
        tile[: problem.n, : problem.m] if out.transposed else tile[: problem.m, : problem.n]
        for tile, out in zip(tiles, problem.tiles_out, strict=True)
        if tile is not None
    ], finished
