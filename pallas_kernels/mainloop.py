"""The ring of operand tiles between the loading warpgroup and the two that multiply.

Step `s` of a block, counted over all its tiles, lives in slot `s % stages`. Two barriers guard a
slot:

- `full`: the bulk copies into the slot have landed. A thread must see every phase of a barrier
  that it waits on. Under ping-pong a consumer skips the other's steps, so each has its own set.
- `empty`: every wgmma that read the slot has retired. A multicast also writes the slot of the other
  block in the cluster, so this barrier then counts the consumers of both.

The producer fills the ring in tile order, and that alone makes ping-pong consumers take turns.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from coda_jax.pallas_kernels.config import CONSUMERS, TILE_K
from coda_jax.pallas_kernels.memory import Ref, swizzled
from coda_jax.pallas_kernels.schedule import CLUSTER, WARPGROUP, Place, Schedule


@dataclasses.dataclass(frozen=True)
class Ring:
    schedule: Schedule
    a_smem: Ref
    b_smem: Sequence[Ref]
    full: Ref
    empty: Ref

    @staticmethod
    def scratch(schedule: Schedule) -> tuple[Any, ...]:
        """What to allocate for the fields after `schedule`."""
        problem, config = schedule.problem, schedule.config
        buffers = problem.ways if problem.split_accumulators else 1
        columns = config.tile_n // buffers
        b_shape = (columns, TILE_K) if problem.transposed else (TILE_K, columns)
        readers = 1 if config.pingpong else CONSUMERS
        barrier: Any = plgpu.Barrier
        if schedule.cluster_size > 1:
            barrier = functools.partial(plgpu.ClusterBarrier, collective_axes=(CLUSTER,))
        return (
            swizzled((config.stages, config.block_m, TILE_K), problem.dtype),
            [swizzled((config.stages, *b_shape), problem.dtype)] * buffers,
            plgpu.Barrier(
                num_arrivals=1 + problem.ways, num_barriers=config.stages * CONSUMERS // readers
            ),
            barrier(num_arrivals=readers, num_barriers=config.stages),
        )

    def _full(self, tile: jax.Array, slot: jax.Array) -> Ref:
        config = self.schedule.config
        owner = lax.rem(tile, CONSUMERS) if config.pingpong else 0
        return self.full.at[owner * config.stages + slot]

    def produce(self, a_gmem: Sequence[Ref], b_gmem: Sequence[Sequence[Ref]]) -> None:
        """Loads the operands of all this block's tiles. Copies past an edge give zeros."""
        schedule, stages = self.schedule, self.schedule.config.stages
        steps, tiles = sum(schedule.k_steps), schedule.tile_count()

        @pl.loop(0, tiles)
        def _(tile: jax.Array) -> None:
            place, first = schedule.place(tile), tile * steps
            for a, b, count in zip(a_gmem, b_gmem, schedule.k_steps, strict=True):
                pl.loop(0, count)(functools.partial(self._load, a, b, tile, place, first))
                first += count

        # A block must outlive the arrivals that its neighbour sends to its barriers.
        @pl.loop(0, lax.min(tiles * steps, stages))
        def _(slot: jax.Array) -> None:
            plgpu.barrier_wait(self.empty.at[slot])

    def _load(
        self,
        a_gmem: Ref,
        b_gmem: Sequence[Ref],
        tile: jax.Array,
        place: Place,
        first: jax.Array,
        k: jax.Array,
    ) -> None:
        problem, config, width = self.schedule.problem, self.schedule.config, self.schedule.width
        slot = lax.rem(first + k, config.stages)
        # The first lap finds the ring empty.
        pl.when(first + k >= config.stages)(lambda: plgpu.barrier_wait(self.empty.at[slot]))

        def copy(source: Ref, target: Ref, sharers: int) -> None:
            axes = CLUSTER if sharers > 1 else None
            plgpu.copy_gmem_to_smem(source, target, self._full(tile, slot), collective_axes=axes)

        rows, columns = pl.ds(place[0], config.block_m), pl.ds(place[1] * width, width)
        depth = pl.ds(k * TILE_K, TILE_K)
        copy(a_gmem.at[rows, depth], self.a_smem.at[slot], config.cluster[1])
        for way, b in enumerate(b_gmem):
            if problem.transposed:
                target = self.b_smem[0].at[slot, pl.ds(way * width, width)]
                copy(b.at[columns, depth], target, config.cluster[0])
            else:
                copy(b.at[depth, columns], self.b_smem[way].at[slot], config.cluster[0])

    def multiply(self, tile: jax.Array) -> list[jax.Array]:
        """This warpgroup's float32 accumulators for `tile`, one for each buffer of B."""
        problem, config = self.schedule.problem, self.schedule.config
        steps = sum(self.schedule.k_steps)

        def release(k: jax.Array | int) -> None:
            plgpu.barrier_arrive(self.empty.at[lax.rem(tile * steps + k, config.stages)])

        def accumulate(*accumulators: Ref) -> list[jax.Array]:
            @pl.loop(0, steps)
            def _(k: jax.Array) -> None:
                slot = lax.rem(tile * steps + k, config.stages)
                plgpu.barrier_wait(self._full(tile, slot))
                a = self.a_smem.at[slot]
                if not config.pingpong:
                    a = a.at[pl.ds(lax.axis_index(WARPGROUP) * config.tile_m, config.tile_m)]
                for accumulator, buffer in zip(accumulators, self.b_smem, strict=True):
                    b = buffer.at[slot]
                    plgpu.wgmma(accumulator, a, b.transpose((1, 0)) if problem.transposed else b)
                # Leave this step in flight, so that the tensor cores never idle. The one before
                # it has then retired, and its slot is free.
                plgpu.wgmma_wait(len(accumulators))
                pl.when(k > 0)(lambda: release(k - 1))

            results = [accumulator[...] for accumulator in accumulators]  # Waits for the last.
            release(steps - 1)
            return results

        shape = (config.tile_m, config.tile_n // len(self.b_smem))
        return pl.run_scoped(accumulate, *[plgpu.ACC(shape, jnp.float32) for _ in self.b_smem])
