"""The ring of operand tiles between the loading warpgroup and the two that multiply.

Step `s` of a block, counted over all its tiles, lives in slot `s % stages`. Two barriers guard a
slot:

- `full`: the bulk copies into the slot have landed. A thread must see every phase of a barrier
  that it waits on. Under ping-pong a consumer skips the other's steps, so each has its own set.
- `empty`: every wgmma that read the slot has retired. A multicast also writes the slot of the other
  block in the cluster, so this barrier then counts the consumers of both.

The producer fills the ring in tile order, and that alone makes ping-pong consumers take turns.

A step takes 128 bytes of K in any dtype. So the 16-bit tail of an FP8 product passes through the
same slots, seen as another dtype, and under the same barriers.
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

from coda_jax.pallas_kernels.hopper.config import CONSUMERS, tile_k
from coda_jax.pallas_kernels.hopper.memory import Ref, Scratch, swizzled, untiled
from coda_jax.pallas_kernels.hopper.tiling import Tiling
from coda_jax.pallas_kernels.schedulers import CLUSTER, WARPGROUP, Index, Tile, TileOrder


class Slots(NamedTuple):
    """The ring's memory as one dtype: a buffer for A, and one for each accumulator's B."""

    a_smem: Ref
    b_smem: Sequence[Ref]


def _left_parts(tiling: Tiling) -> int:
    """The copies that fill a slot of A. A transposed one has a buffer for each consumer."""
    config = tiling.config
    return config.block_m // config.tile_m if tiling.problem.left_transposed else 1


def _slots(tiling: Tiling, dtype: np.dtype) -> Slots:
    """What to allocate for factors of `dtype`."""
    problem, config, depth = tiling.problem, tiling.config, tile_k(dtype)
    buffers = problem.accumulators if problem.split_accumulators else 1
    columns = config.tile_n // buffers
    b_shape = (columns, depth) if problem.transposed else (depth, columns)
    parts = _left_parts(tiling)
    a_shape = (parts, depth, config.tile_m) if problem.left_transposed else (config.block_m, depth)
    return Slots(
        swizzled((config.stages, *a_shape), dtype),
        [swizzled((config.stages, *b_shape), dtype)] * buffers,
    )


@dataclasses.dataclass(frozen=True)
class Ring:
    """`views` has the slots in the problem's dtype, and then in its tail's if it has one.

    If the copy engine fills a margin, it writes the first through an `untiled` view, the last.
    """

    tiling: Tiling
    views: Sequence[Slots]
    full: Ref
    empty: Ref

    @staticmethod
    def scratch(tiling: Tiling) -> Scratch:
        """What to allocate for the last three fields."""
        problem, config = tiling.problem, tiling.config
        each = [_slots(tiling, problem.dtype)]
        if problem.tail:
            each.append(_slots(tiling, problem.tail.dtype))
        if tiling.loads_untiled:
            rights = [untiled(b) if tiling.fills_margin else b for b in each[0].b_smem]
            each.append(Slots(untiled(each[0].a_smem), rights))
        # The interpreter tracks a union as a whole, and would take two slots for a race.
        views: Scratch = each if tiling.interpret or len(each) == 1 else plgpu.RefUnion(*each)
        readers = 1 if config.pingpong else CONSUMERS
        full = plgpu.Barrier(
            num_arrivals=_left_parts(tiling) + problem.accumulators,
            num_barriers=config.stages * CONSUMERS // readers,
        )
        if tiling.cluster_size == 1:
            return views, full, plgpu.Barrier(num_arrivals=readers, num_barriers=config.stages)
        empty = plgpu.ClusterBarrier(
            collective_axes=(CLUSTER,), num_arrivals=readers, num_barriers=config.stages
        )
        return views, full, empty

    def _full(self, tile: Tile, slot: jax.Array) -> Ref:
        config = self.tiling.config
        owner = lax.rem(tile.number, CONSUMERS) if config.pingpong else 0
        return self.full.at[owner * config.stages + slot]

    def produce(
        self, order: TileOrder, a_gmem: Sequence[Ref], b_gmem: Sequence[Sequence[Ref]]
    ) -> None:
        """Loads the operands of all this block's tiles. Copies past an edge give zeros."""

        def load_tile(tile: Tile) -> None:
            before = tile.steps_before
            for a, b, count in zip(a_gmem, b_gmem, tile.steps, strict=True):
                pl.loop(0, count)(functools.partial(self._load, a, b, tile, before))
                before += count

        steps = order.produce(load_tile)

        # A block must outlive the arrivals that its neighbour sends to its barriers.
        @pl.loop(0, lax.min(steps, self.tiling.config.stages))
        def _(slot: jax.Array) -> None:
            plgpu.barrier_wait(self.empty.at[slot])

    def _load(
        self, a_gmem: Ref, b_gmem: Sequence[Ref], tile: Tile, before: Index, k: jax.Array
    ) -> None:
        """Loads step `k` of one pair of factors. The block has had `before` steps ahead of it."""
        problem, config, width = self.tiling.problem, self.tiling.config, self.tiling.width
        main = -1 if self.tiling.loads_untiled else 0
        a_smem, b_smem = self.views[main if a_gmem.dtype == problem.dtype else 1]
        slot = lax.rem(before + k, config.stages)
        # The first lap finds the ring empty.
        pl.when(before + k >= config.stages)(lambda: plgpu.barrier_wait(self.empty.at[slot]))

        def copy(source: Ref, target: Ref, sharers: int) -> None:
            axes = CLUSTER if sharers > 1 else None
            plgpu.copy_gmem_to_smem(source, target, self._full(tile, slot), collective_axes=axes)

        columns = pl.ds(tile.column * width, width)
        depth = pl.ds((tile.first_step + k) * tile_k(a_gmem.dtype), tile_k(a_gmem.dtype))
        if problem.left_transposed:
            for part in range(_left_parts(self.tiling)):
                rows = pl.ds(tile.left_row + part * config.tile_m, config.tile_m)
                copy(a_gmem.at[depth, rows], a_smem.at[slot, part], config.cluster[1])
        else:
            rows = pl.ds(tile.left_row, config.block_m)
            copy(a_gmem.at[rows, depth], a_smem.at[slot], config.cluster[1])
        for i, b in enumerate(b_gmem):
            if problem.transposed:
                target = b_smem[0].at[slot, pl.ds(i * width, width)]
                copy(b.at[*tile.weight, columns, depth], target, config.cluster[0])
            else:
                copy(b.at[*tile.weight, depth, columns], b_smem[i].at[slot], config.cluster[0])

    def _left(self, a_smem: Ref) -> Ref:
        """This warpgroup's `[tile_m, depth]` of one slot of A."""
        config = self.tiling.config
        if self.tiling.problem.left_transposed:
            return a_smem.at[0 if config.pingpong else lax.axis_index(WARPGROUP)].transpose((1, 0))
        if config.pingpong:
            return a_smem
        return a_smem.at[pl.ds(lax.axis_index(WARPGROUP) * config.tile_m, config.tile_m)]

    def multiply(self, tile: Tile) -> list[jax.Array]:
        """This warpgroup's float32 accumulators for `tile`, one for each buffer of B."""
        problem, config = self.tiling.problem, self.tiling.config
        steps, before_tail = sum(tile.steps), sum(tile.steps[: len(problem.ks)])

        def release(k: Index) -> None:
            plgpu.barrier_arrive(self.empty.at[lax.rem(tile.steps_before + k, config.stages)])

        def step(accumulators: Sequence[Ref], slots: Slots, k: jax.Array) -> None:
            slot = lax.rem(tile.steps_before + k, config.stages)
            plgpu.barrier_wait(self._full(tile, slot))
            a = self._left(slots.a_smem.at[slot])
            for accumulator, buffer in zip(accumulators, slots.b_smem, strict=True):
                b = buffer.at[slot]
                plgpu.wgmma(accumulator, a, b.transpose((1, 0)) if problem.transposed else b)
            # Leave this step in flight, so that the tensor cores never idle. The one before it
            # has then retired, and its slot is free.
            plgpu.wgmma_wait(len(accumulators))
            pl.when(k > 0)(lambda: release(k - 1))

        def accumulate(*accumulators: Ref) -> list[jax.Array]:
            pl.loop(0, before_tail)(functools.partial(step, accumulators, self.views[0]))
            if problem.tail:
                pl.loop(before_tail, steps)(functools.partial(step, accumulators, self.views[1]))
            results = [accumulator[...] for accumulator in accumulators]  # Waits for the last.
            pl.when(steps > 0)(lambda: release(steps - 1))
            return results

        count = len(self.views[0].b_smem)
        shape = (config.tile_m, config.tile_n // count)
        return pl.run_scoped(accumulate, *[plgpu.ACC(shape, jnp.float32) for _ in range(count)])
