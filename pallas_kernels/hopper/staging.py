"""Moves an epilogue's tile operands and results through shared memory, a fragment at a time.

Each warpgroup has a small ring of slots for each of them:

- `loaded` says that a slot's operands have landed. The slot is filled again only after
  `commit_smem`, which waits for every thread that read it.
- A result slot is written only when the store that last used it has read it out.

Slots for a column group as wide as 256 would leave the mainloop no room. Such a fragment is stored
in several chunks, and its operands go from global memory straight to registers.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from coda_jax.pallas_kernels.hopper import ptx
from coda_jax.pallas_kernels.hopper.config import CONSUMERS, FRAGMENT_ROWS, staged_tiles
from coda_jax.pallas_kernels.hopper.memory import Ref, Scratch, swizzled, with_copied_view
from coda_jax.pallas_kernels.hopper.tiling import Tiling
from coda_jax.pallas_kernels.hopper.transpose import store_transposed
from coda_jax.pallas_kernels.schedulers import WARPGROUP


class Position(NamedTuple):
    """A place in a tile: which strip of 64 rows, and which chunk of columns."""

    strip: jax.Array | int
    chunk: int


@dataclasses.dataclass(frozen=True)
class Staging:
    """The traffic of the tile that starts at `row` and `column`. Each buffer is a list of views."""

    tiling: Tiling
    row: jax.Array
    column: jax.Array
    in_gmem: Sequence[Ref]
    out_gmem: Sequence[Ref]
    in_smem: Sequence[Sequence[Ref]]
    out_smem: Sequence[Sequence[Ref]]
    loaded: Ref

    @staticmethod
    def scratch(tiling: Tiling) -> Scratch:
        """What to allocate for the last three fields."""
        problem, config = tiling.problem, tiling.config
        shape = (FRAGMENT_ROWS, config.chunk)
        operands = staged_tiles(problem, config)

        def ring(slots: int, dtype: np.dtype, is_clipped: bool, flip: bool = False) -> Scratch:
            buffer = swizzled((CONSUMERS, slots, *(shape[::-1] if flip else shape)), dtype)
            return with_copied_view(buffer, is_clipped)

        results = problem.tiles_out
        return (
            [ring(config.in_slots, t.dtype, tiling.clips_rows) for t in operands],
            [ring(config.out_slots, t.dtype, tiling.clips(t), t.transposed) for t in results],
            plgpu.Barrier(
                num_arrivals=max(1, len(operands)),
                num_barriers=CONSUMERS * config.in_slots,
            ),
        )

    def origin(self, at: Position) -> tuple[jax.Array, jax.Array]:
        """The fragment's first row and column in the output."""
        chunk = self.tiling.config.chunk
        return self.row + at.strip * FRAGMENT_ROWS, self.column + at.chunk * chunk

    def _slot(self, at: Position, slots: int) -> tuple[jax.Array, jax.Array | int]:
        """Fragments take the slots in turn. Where it can, this spares the kernel the division."""
        chunks, warpgroup = self.tiling.chunks, lax.axis_index(WARPGROUP)
        number = at.chunk + (at.strip * chunks if chunks % slots else 0)
        return warpgroup, number % slots if isinstance(number, int) else lax.rem(number, slots)

    def _operand(self, i: int, at: Position) -> Ref:
        row, column = self.origin(at)
        start = 0 if self.tiling.problem.tiles_in[i].repeated else column
        columns = pl.ds(start, self.tiling.fragment_width)
        return self.in_gmem[i].at[pl.ds(row, FRAGMENT_ROWS), columns]

    def _result(self, i: int, at: Position) -> Ref:
        row, column = self.origin(at)
        problem = self.tiling.problem
        is_transposed = problem.tiles_out[i].transposed
        if is_transposed and problem.square:  # Each matrix is mirrored in its own diagonal.
            within = lax.rem(row, problem.n)
            row, column = within, column + row - within
        window = pl.ds(row, FRAGMENT_ROWS), pl.ds(column, self.tiling.config.chunk)
        return self.out_gmem[i].at[window[::-1] if is_transposed else window]

    def _is_stored(self, i: int) -> jax.Array | bool:
        """False for the mirror image of a square on the diagonal, which is computed whole."""
        problem = self.tiling.problem
        if problem.square is None or not problem.tiles_out[i].transposed:
            return True
        row = lax.rem(self.row, problem.n)
        return lax.div(row, problem.square) != lax.div(self.column, problem.square)

    def _loaded(self, at: Position) -> Ref:
        slots = self.tiling.config.in_slots
        warpgroup, slot = self._slot(at, slots)
        return self.loaded.at[warpgroup * slots + slot]

    def _fetch(self, at: Position) -> None:
        slot = self._slot(at, self.tiling.config.in_slots)
        for i, (*_, buffer) in enumerate(self.in_smem):
            source = self._operand(i, at)
            plgpu.copy_gmem_to_smem(source, buffer.at[slot], self._loaded(at))

    def _store(self, at: Position, values: Sequence[jax.Array]) -> None:
        tiling, slots = self.tiling, self.tiling.config.out_slots
        if at.chunk == 0 and tiling.strips * tiling.chunks % slots:
            # A tile starts at slot 0, which the tile before may have used last.
            pl.when(at.strip == 0)(lambda: plgpu.wait_smem_to_gmem(0, wait_read_only=True))
        plgpu.wait_smem_to_gmem(slots - 1, wait_read_only=True)
        slot, specs = self._slot(at, slots), tiling.problem.tiles_out
        for (buffer, *_), value, spec in zip(self.out_smem, values, specs, strict=True):
            if spec.transposed:
                store_transposed(buffer.at[slot], value, tiling.interpret)
            else:
                buffer[slot] = value.astype(buffer.dtype)
        plgpu.commit_smem()
        for i, (*_, buffer) in enumerate(self.out_smem):
            ends = buffer.at[slot], self._result(i, at)
            store = functools.partial(plgpu.copy_smem_to_gmem, *ends, commit_group=False)
            pl.when(self._is_stored(i))(store)
        plgpu.commit_smem_to_gmem_group()

    def start(self) -> None:
        """Fetches the operands of the first fragments."""
        tiling = self.tiling
        for number in range(min(tiling.config.in_slots, tiling.strips * tiling.chunks)):
            self._fetch(Position(*divmod(number, tiling.chunks)))

    def wait(self, at: Position) -> None:
        if self.in_smem:
            plgpu.barrier_wait(self._loaded(at))

    def read(self, i: int, at: Position) -> jax.Array:
        if not self.in_smem:
            return plgpu.load(self._operand(i, at), layout=plgpu.Layout.WGMMA, optimized=False)
        buffer = self.in_smem[i][0].at[self._slot(at, self.tiling.config.in_slots)]
        tile = plgpu.load(buffer, layout=plgpu.Layout.WGMMA)
        return ptx.widen(tile) if tile.dtype == jnp.bfloat16 and not self.tiling.interpret else tile

    def finish(self, at: Position, values: Sequence[jax.Array]) -> None:
        """Stores a fragment's results, and passes its operands' slot on to a later fragment."""
        tiling, width = self.tiling, self.tiling.config.chunk
        if values and tiling.fragment_width > width:
            for i, start in enumerate(range(0, tiling.fragment_width, width)):
                pieces = [value[:, start : start + width] for value in values]
                self._store(Position(at.strip, at.chunk + i), pieces)
        elif values:
            self._store(at, values)
        elif self.in_smem:
            plgpu.commit_smem()
        ahead, chunk = divmod(at.chunk + tiling.config.in_slots, tiling.chunks)
        if self.in_smem and ahead < tiling.strips:
            fetch = functools.partial(self._fetch, Position(at.strip + ahead, chunk))
            pl.when(ahead == 0 or at.strip + ahead < tiling.strips)(fetch)
