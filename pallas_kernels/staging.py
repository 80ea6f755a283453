"""Runs an epilogue over one warpgroup's accumulators, a fragment at a time.

Tile operands and results pass through small rings of shared memory that belong to the warpgroup:

- `loaded` says that a slot's operands have landed. The slot is filled again only after
  `commit_smem`, which waits for every thread that read it.
- A result slot is written only when the store that last used it has read it out.
- `turn` keeps the two consumers' epilogues apart when they reduce over rows. Mosaic passes such a
  reduction through one scratch buffer for the whole block.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from coda_jax.pallas_kernels.config import CONSUMERS, FRAGMENT_ROWS
from coda_jax.pallas_kernels.memory import Ref, swizzled
from coda_jax.pallas_kernels.problem import COLUMNS, ROWS, Epilogue
from coda_jax.pallas_kernels.reductions import REDUCERS, State
from coda_jax.pallas_kernels.schedule import WARPGROUP, Schedule


class Globals(NamedTuple):
    """The epilogue's references to global memory."""

    tiles_in: Sequence[Ref]
    rows_in: Sequence[Ref]
    columns_in: Sequence[Ref]
    tiles_out: Sequence[Ref]
    partials: Sequence[Sequence[Ref]]


class Staging(NamedTuple):
    in_smem: Sequence[Ref]
    out_smem: Sequence[Ref]
    loaded: Ref
    turn: Ref

    @staticmethod
    def scratch(schedule: Schedule) -> tuple[Any, ...]:
        problem, config = schedule.problem, schedule.config
        shape = (FRAGMENT_ROWS, config.chunk)
        return (
            [swizzled((CONSUMERS, config.in_slots, *shape), t.dtype) for t in problem.tiles_in],
            [swizzled((CONSUMERS, config.out_slots, *shape), t.dtype) for t in problem.tiles_out],
            plgpu.Barrier(
                num_arrivals=max(1, len(problem.tiles_in)),
                num_barriers=CONSUMERS * config.in_slots,
            ),
            plgpu.Barrier(num_barriers=CONSUMERS),
        )


def _load_vector(ref: Ref, reduced_axis: int) -> jax.Array:
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(reduced_axis), optimized=False)


def _store_vector(ref: Ref, value: jax.Array) -> None:
    if store := getattr(plgpu, "store", None):
        store(ref, value, optimized=False)  # JAX 0.12 otherwise insists on whole cache lines.
    else:
        ref[...] = value


class TileEpilogue:
    """Make one before a tile's mainloop, which hides its first loads, and `run` it after."""

    def __init__(
        self, schedule: Schedule, gmem: Globals, staging: Staging, tile: jax.Array
    ) -> None:
        self.schedule, self.gmem, self.staging, self.tile = schedule, gmem, staging, tile
        problem, config = schedule.problem, schedule.config
        self.warpgroup = lax.axis_index(WARPGROUP)
        self.row, self.column_tile = schedule.place(tile)
        if not config.pingpong:
            self.row += self.warpgroup * config.tile_m
        self.column = self.column_tile * schedule.width
        bands = range(0, config.tile_m, FRAGMENT_ROWS)
        self.offsets = [(r, c) for r in bands for c in range(0, schedule.width, config.chunk)]

        for number in range(min(config.in_slots, len(self.offsets))):
            self._fetch(number)
        self.row_vectors = {
            (i, r): _load_vector(ref.at[pl.ds(self.row + r, FRAGMENT_ROWS)], COLUMNS)
            for i, ref in enumerate(gmem.rows_in)
            for r in bands
            if not problem.rows_in[i].per_group
        }

    def _window(self, ref: Ref, number: int, repeated: bool = False) -> Ref:
        r, c = self.offsets[number]
        columns = pl.ds(0 if repeated else self.column + c, self.schedule.config.chunk)
        return ref.at[pl.ds(self.row + r, FRAGMENT_ROWS), columns]

    def _loaded(self, number: int) -> Ref:
        slots = self.schedule.config.in_slots
        return self.staging.loaded.at[self.warpgroup * slots + number % slots]

    def _fetch(self, number: int) -> None:
        slot = number % self.schedule.config.in_slots
        for i, spec in enumerate(self.schedule.problem.tiles_in):
            source = self._window(self.gmem.tiles_in[i], number, spec.repeated)
            target = self.staging.in_smem[i].at[self.warpgroup, slot]
            plgpu.copy_gmem_to_smem(source, target, self._loaded(number))

    def _store(self, number: int, values: Sequence[jax.Array]) -> None:
        slots = self.schedule.config.out_slots
        # A tile starts at slot 0, which the tile before may have used last.
        in_flight = slots - 1 if number or len(self.offsets) % slots == 0 else 0
        plgpu.wait_smem_to_gmem(in_flight, wait_read_only=True)
        for buffer, value in zip(self.staging.out_smem, values, strict=True):
            buffer[self.warpgroup, number % slots] = value.astype(buffer.dtype)
        plgpu.commit_smem()
        for buffer, ref in zip(self.staging.out_smem, self.gmem.tiles_out, strict=True):
            source = buffer.at[self.warpgroup, number % slots]
            plgpu.copy_smem_to_gmem(source, self._window(ref, number), commit_group=False)
        plgpu.commit_smem_to_gmem_group()

    def _reduce(
        self, i: int, term: jax.Array, fragment: "_Fragment", carried: State | None
    ) -> State | None:
        """Folds `term` into reduction `i`. Returns its state, or None once that is stored."""
        problem, chunk = self.schedule.problem, self.schedule.config.chunk
        op, axis = problem.reductions[i]
        reducer, size = REDUCERS[op], (problem.m, problem.n)[axis]
        if size < self.schedule.covered[axis] and not (axis == COLUMNS and problem.group):
            term = jnp.where(fragment.index(axis) < size, term, reducer.identity)
        state = reducer.start(term, axis, fragment)
        if carried is not None:
            state = reducer.merge(carried, state)

        row, column = fragment.origin
        if axis == ROWS:
            where = (lax.div(row, FRAGMENT_ROWS), pl.ds(column, chunk))
        elif problem.group:
            where = (lax.div(column, chunk), pl.ds(row, FRAGMENT_ROWS))
        elif self.offsets[fragment.number][1] + chunk == self.schedule.width:
            where = (self.column_tile, pl.ds(row, FRAGMENT_ROWS))
        else:
            return state
        for ref, value in zip(self.gmem.partials[i], state, strict=True):
            _store_vector(ref.at[where], value)
        return None

    def run(self, epilogue: Epilogue, accumulators: Sequence[jax.Array]) -> None:
        problem, config, turn = self.schedule.problem, self.schedule.config, self.staging.turn
        per_tile = 1 if config.pingpong else CONSUMERS
        order = self.tile if config.pingpong else self.tile * CONSUMERS + self.warpgroup
        if problem.reduces_rows:
            pl.when(order > 0)(lambda: plgpu.barrier_wait(turn.at[self.warpgroup]))

        states: list[State | None] = [None] * len(problem.reductions)
        for number in range(len(self.offsets)):
            if problem.tiles_in:
                plgpu.barrier_wait(self._loaded(number))
            fragment = _Fragment(self, accumulators, number)
            values, terms = epilogue(fragment)
            states = [self._reduce(i, term, fragment, states[i]) for i, term in enumerate(terms)]
            if values:
                self._store(number, values)
            elif problem.tiles_in:
                plgpu.commit_smem()
            if number + config.in_slots < len(self.offsets):
                self._fetch(number + config.in_slots)

        if problem.reduces_rows:
            has_next = order + 1 < self.schedule.tile_count() * per_tile
            pl.when(has_next)(lambda: plgpu.barrier_arrive(turn.at[1 - self.warpgroup]))


@dataclasses.dataclass
class _Fragment:
    owner: TileEpilogue
    accumulators: Sequence[jax.Array]
    number: int

    def __post_init__(self) -> None:
        self.shape = (FRAGMENT_ROWS, self.owner.schedule.config.chunk)
        self.r, self.c = self.owner.offsets[self.number]
        self.origin = (self.owner.row + self.r, self.owner.column + self.c)

    def accumulator(self, i: int) -> jax.Array:
        if self.owner.schedule.problem.split_accumulators:
            whole, c = self.accumulators[i], self.c
        else:
            whole, c = self.accumulators[0], self.c + i * self.owner.schedule.width
        return whole[self.r : self.r + FRAGMENT_ROWS, c : c + self.shape[1]]

    def tile(self, i: int) -> jax.Array:
        slot = self.number % self.owner.schedule.config.in_slots
        buffer = self.owner.staging.in_smem[i].at[self.owner.warpgroup, slot]
        return plgpu.load(buffer, layout=plgpu.Layout.WGMMA)

    def row_vector(self, i: int) -> jax.Array:
        if (i, self.r) in self.owner.row_vectors:
            return self.owner.row_vectors[i, self.r]
        group, rows = lax.div(self.origin[1], self.shape[1]), pl.ds(self.origin[0], FRAGMENT_ROWS)
        return _load_vector(self.owner.gmem.rows_in[i].at[group, rows], COLUMNS)

    def column_vector(self, i: int) -> jax.Array:
        ref = self.owner.gmem.columns_in[i].at[pl.ds(self.origin[1], self.shape[1])]
        return lax.broadcast_in_dim(_load_vector(ref, ROWS), self.shape, (1,))

    def index(self, axis: int) -> jax.Array:
        local = plgpu.broadcasted_iota(jnp.int32, self.shape, axis, layout=plgpu.Layout.WGMMA)
        return local + self.origin[axis]
