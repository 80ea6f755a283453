"""The pass that casts an array to FP8, as it lies and transposed, from one read of it.

Each block is one warpgroup, which walks over a short run of tiles with a few loads in flight. The
GPU starts a block wherever one has ended, so a collective that holds multiprocessors delays none.
`commit_smem` waits for all threads, so after it a slot may be filled again and its copies stored.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from coda_jax.pallas_kernels.hopper.memory import (
    COLUMN_MULTIPLE,
    ROW_MULTIPLE,
    Ref,
    Scratch,
    is_pitch,
    load_vector,
    narrow_indices,
    pad,
    swizzled,
    with_copied_view,
)
from coda_jax.pallas_kernels.hopper.transpose import store_transposed
from coda_jax.pallas_kernels.precompile import precompiled
from coda_jax.pallas_kernels.problem import COLUMNS, FP8, ROWS
from coda_jax.pallas_kernels.schedulers import GRID


@dataclasses.dataclass(frozen=True)
class CastConfig:
    """How the pass is tiled. It changes only the speed.

    Attributes:
      tile: Its rows and columns. With 128 of each, both copies are stored in whole cache lines.
      stages: Tiles in flight in each block.
      blocks: How many a multiprocessor holds at once.
      run: The most tiles that a block takes.
      band: Tiles are visited in bands of this many columns of them.
    """

    tile: tuple[int, int] = (128, 128)
    stages: int = 2
    blocks: int = 2
    run: int = 4
    band: int = 16


def default_config(dtype: np.dtype) -> CastConfig:
    """The deepest pipeline with which two blocks fit in a multiprocessor's shared memory."""
    return CastConfig(stages=4 // dtype.itemsize)


class _Copy(NamedTuple):
    """One result: its scale, where it is staged, the view that is stored, and where it goes."""

    transposed: bool
    scale_gmem: Ref
    smem: Ref
    stored: Ref
    gmem: Ref


def _walk(
    config: CastConfig,
    grid: tuple[int, int],
    together: int,
    interpret: bool,
    inputs: Sequence[Ref],
    copies: Sequence[_Copy],
    x_smem: Ref,
    loaded: Ref,
) -> None:
    """Casts this block's share of the `grid` of tiles. Stacked matrices lie below each other.

    The GPU holds `together` blocks at once.
    """
    x_gmem, rows_gmem, columns_gmem, offsets_gmem = inputs
    # The blocks of one round run together, and take their tiles in turn.
    block = lax.axis_index(GRID)
    first = lax.div(block, together) * together * config.run + lax.rem(block, together)
    count = lax.min(lax.div(math.prod(grid) - first + together - 1, together), config.run)

    def place(tile: jax.Array) -> tuple[jax.Array, jax.Array]:
        i, j = plgpu.planar_snake(first + tile * together, grid, COLUMNS, min(config.band, grid[1]))
        return grid[0] - 1 - i, j  # The last rows first: the kernel before has left them in L2.

    def window(tile: jax.Array) -> tuple[jax.Array | pl.Slice, ...]:
        """The tile's matrix, if they are stacked, and then its rows and its columns."""
        (i, j), (height, width), matrix = place(tile), config.tile, []
        if len(x_gmem.shape) == 3:
            tiles_each = grid[0] // x_gmem.shape[0]
            matrix, i = [lax.div(i, tiles_each)], lax.rem(i, tiles_each)
        return *matrix, pl.ds(i * height, height), pl.ds(j * width, width)

    def inverse_scale(copy: _Copy, tile: jax.Array) -> jax.Array:
        return 1 / copy.scale_gmem[lax.div(place(tile)[0], grid[0] // copy.scale_gmem.shape[0])]

    def fetch(tile: jax.Array) -> None:
        slot = lax.rem(tile, config.stages)
        plgpu.copy_gmem_to_smem(x_gmem.at[window(tile)], x_smem.at[slot], loaded.at[slot])

    pl.loop(0, lax.min(count, config.stages))(fetch)
    shared = [1 / copy.scale_gmem[0] for copy in copies if copy.scale_gmem.shape == (1,)]

    @pl.loop(0, count)
    def _(tile: jax.Array) -> None:
        (*matrix, rows, columns), slot = window(tile), lax.rem(tile, config.stages)
        inverses = shared or [inverse_scale(copy, tile) for copy in copies]
        r = None if rows_gmem is None else load_vector(rows_gmem.at[rows], COLUMNS)
        gain = None if columns_gmem is None else load_vector(columns_gmem.at[columns], ROWS)
        offset = None if offsets_gmem is None else load_vector(offsets_gmem.at[rows], COLUMNS)
        plgpu.barrier_wait(loaded.at[slot])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The tile before has left the buffers.

        x = plgpu.load(x_smem.at[slot], layout=plgpu.Layout.WGMMA).astype(jnp.float32)
        if offset is not None:
            x -= lax.broadcast_in_dim(offset, config.tile, (ROWS,))
        for copy, factor in zip(copies, inverses, strict=True):
            if r is not None:
                factor = lax.broadcast_in_dim(r * factor, config.tile, (ROWS,))
            scaled = x * factor
            if copy.transposed:
                store_transposed(copy.smem, scaled, interpret)
                continue
            if gain is not None:
                scaled *= lax.broadcast_in_dim(gain, config.tile, (COLUMNS,))
            copy.smem[...] = scaled.astype(FP8)
        plgpu.commit_smem()

        pl.when(tile + config.stages < count)(functools.partial(fetch, tile + config.stages))
        for copy in copies:
            target = copy.gmem.at[
                *matrix, *((columns, rows) if copy.transposed else (rows, columns))
            ]
            plgpu.copy_smem_to_gmem(copy.stored, target, commit_group=False)
        plgpu.commit_smem_to_gmem_group()

    plgpu.wait_smem_to_gmem(0)  # Shared memory must outlive the stores that read it.


@narrow_indices()
def cast_to_fp8(
    x: jax.Array,
    *,
    plain: jax.Array | None,
    transposed: jax.Array | None,
    rows: jax.Array | None = None,
    columns: jax.Array | None = None,
    offsets: jax.Array | None = None,
    multiprocessors: int,
    name: str,
    interpret: bool,
    config: CastConfig | None = None,
) -> tuple[jax.Array | None, jax.Array | None]:
    """Returns `e4m3(x * rows / scale)` as `[m, n]` and `[n, m]`, computed in float32.

    Keep the scaled values within ±448: beyond that the GPU saturates, even from infinity, and the
    interpreter gives NaN.

    Args:
      x: `[m, n]` in any float dtype, or a stack `[experts, m, n]`, whose copies are stacks too.
      plain, transposed: The float32 `scale` of each copy; None if it is not wanted. Both are one
        number, or one for each matrix of a stack, or one for each tile of rows.
      rows: Float32 factors of `[m]`, for both.
      columns: Float32 factors of `[n]`, for the plain copy alone.
      offsets: Float32 numbers of `[m]`, which are first subtracted from the rows of `x`.
      multiprocessors: How many the device has.
      name: The kernel's name in a profile.
      interpret: Run in Pallas's interpreter.
      config: The tiling, if not the default for the dtype.
    """
    wanted = [(flip, v) for flip, v in ((False, plain), (True, transposed)) if v is not None]
    if not wanted:
        return None, None
    (*stack, m, n), tiling = x.shape, config or default_config(x.dtype)
    grid = pl.cdiv(m, tiling.tile[0]), pl.cdiv(n, tiling.tile[1])
    covered = grid[0] * tiling.tile[0], grid[1] * tiling.tile[1]
    grid = math.prod(stack) * grid[0], grid[1]
    together = multiprocessors * tiling.blocks
    rounds, rest = divmod(math.prod(grid), together * tiling.run)
    flips, height = [flip for flip, _ in wanted], pl.align_to(m, ROW_MULTIPLE)

    def is_clipped(flip: bool) -> bool:
        """Whether the copy engine leaves out a copy's margin, so that no slice has to."""
        size, tile = (m, tiling.tile[0]) if flip else (n, tiling.tile[1])
        return tile == 128 and size % tile != 0 and is_pitch(size) and not interpret

    def buffer(flip: bool) -> Scratch:
        staged = swizzled(tiling.tile[::-1] if flip else tiling.tile, FP8)
        return with_copied_view(staged, is_clipped(flip))

    shapes = {
        False: (height, n if is_clipped(False) else covered[1]),
        True: (pl.align_to(n, ROW_MULTIPLE), m if is_clipped(True) else covered[0]),
    }

    def body(
        inputs: Sequence[Ref], results: Sequence[Ref], buffers: Sequence[Ref], *ring: Ref
    ) -> None:
        *arrays, scales = inputs
        copies = [
            _Copy(flip, scale, views[0], views[-1], result)
            for flip, scale, views, result in zip(flips, scales, buffers, results, strict=True)
        ]
        _walk(tiling, grid, together, interpret, arrays, copies, *ring)

    inputs = (
        pad(x, *stack, height, pl.align_to(n, max(COLUMN_MULTIPLE, 128 // x.dtype.itemsize))),
        None if rows is None else pad(rows, covered[0]),
        None if columns is None else pad(columns, covered[1]),
        None if offsets is None else pad(offsets, covered[0]),
        [scale.reshape(-1) for _, scale in wanted],
    )
    [results] = plgpu.kernel(
        body,
        out_type=([jax.ShapeDtypeStruct((*stack, *shapes[flip]), FP8) for flip in flips],),
        scratch_types=(
            list(map(buffer, flips)),
            swizzled((tiling.stages, *tiling.tile), x.dtype),
            plgpu.Barrier(num_barriers=tiling.stages),
        ),
        grid=(rounds * together + min(rest, together),),
        grid_names=(GRID,),
        kernel_name=name,
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
        compiler_params=plgpu.CompilerParams(
            unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
        ),
    )(inputs)  # type: ignore[arg-type]
    results = precompiled(results, name)
    return (
        None if plain is None else results[0][..., :m, :n],
        None if transposed is None else results[-1][..., :n, :m],
    )
