"""A problem under a config: the sizes of its tiles and of its grid."""

import dataclasses

from jax.experimental import pallas as pl

from coda_jax.pallas_kernels.hopper.config import FRAGMENT_ROWS, GemmConfig, staged_tiles, tile_k
from coda_jax.pallas_kernels.hopper.memory import ROW_MULTIPLE, is_pitch, swizzle_columns
from coda_jax.pallas_kernels.problem import FP8, Problem, TileOut
from coda_jax.pallas_kernels.schedulers import TileGrid

_LONGEST_COPY = 256  # Along any dimension of a bulk copy.
_QUEUED_TILES = 3


@dataclasses.dataclass(frozen=True)
class Tiling:
    """`interpret` builds the kernel for Pallas's interpreter, which lacks some instructions."""

    problem: Problem
    config: GemmConfig
    multiprocessors: int
    interpret: bool = False

    @property
    def width(self) -> int:
        """Output columns of one tile."""
        return self.config.tile_n // self.problem.accumulators

    @property
    def strips(self) -> int:
        """Fragments down one warpgroup's tile."""
        return self.config.tile_m // FRAGMENT_ROWS

    @property
    def chunks(self) -> int:
        """Chunks across it."""
        return self.width // self.config.chunk

    @property
    def fragment_width(self) -> int:
        """The columns that the epilogue sees at once: one chunk, or a group of several."""
        return self.problem.group or self.config.chunk

    @property
    def cluster_size(self) -> int:
        return self.config.cluster[0] * self.config.cluster[1]

    @property
    def grid(self) -> tuple[int, int]:
        """The output, counted in the tiles of whole clusters."""
        along_m, along_n = self.config.cluster
        return (
            pl.cdiv(self.problem.m, self.config.block_m * along_m),
            pl.cdiv(self.problem.n, self.width * along_n),
        )

    @property
    def covered(self) -> tuple[int, int]:
        """The rows and columns that the tiles cover: the output and its ragged margin."""
        along_m, along_n = self.config.cluster
        return self.grid[0] * along_m * self.config.block_m, self.grid[1] * along_n * self.width

    @property
    def clusters(self) -> int:
        return min(self.multiprocessors // self.cluster_size, self.grid[0] * self.grid[1])

    @property
    def is_dynamic(self) -> bool:
        """Whether clusters take their tiles from a queue.

        Each claims three at its start, so with fewer than that some would be left idle.
        """
        return self.grid[0] * self.grid[1] >= _QUEUED_TILES * self.clusters

    @property
    def fills_margin(self) -> bool:
        """Whether the copy engine fills a ragged K up with zeros, in place of a padded copy."""
        problem = self.problem
        is_ragged = any(k % tile_k(FP8) for k in problem.ks)
        can_copy = all(map(is_pitch, problem.ks)) and self.config.block_m <= _LONGEST_COPY
        return problem.dtype == FP8 and is_ragged and can_copy and not self.interpret

    @property
    def clips_rows(self) -> bool:
        """Whether the copy engine stops at a ragged last row, in place of padded copies."""
        problem, config = self.problem, self.config
        dtypes = [t.dtype for t in staged_tiles(problem, config)]
        dtypes += [t.dtype for t in problem.tiles_out if not t.transposed]
        can_copy = all(swizzle_columns(config.chunk, dtype) == config.chunk for dtype in dtypes)
        can_copy &= config.block_m <= _LONGEST_COPY and not problem.left_transposed
        is_ragged = problem.m > FRAGMENT_ROWS and problem.m % ROW_MULTIPLE != 0
        return is_ragged and can_copy and not problem.rows_per_run and not self.interpret

    @property
    def loads_untiled(self) -> bool:
        """Whether the factors are loaded through an `untiled` view, for either kind of margin."""
        return self.fills_margin or self.clips_rows

    def clips(self, out: TileOut) -> bool:
        """Whether the copy engine leaves out the rows past the last, when it stores `out`."""
        if not out.transposed:
            return self.clips_rows
        m, is_narrow = self.problem.m, out.dtype.itemsize <= 2  # Its buffer is one swizzle wide.
        can_copy = is_narrow and is_pitch(m * out.dtype.itemsize) and not self.problem.square
        return m % FRAGMENT_ROWS != 0 and can_copy and not self.interpret

    @property
    def tile_grid(self) -> TileGrid:
        """What a scheduler needs to know of all this."""
        config, depths = self.config, tuple(tile_k(dtype) for _, dtype in self.problem.pairs)
        return TileGrid(
            self.grid,
            config.block_m,
            config.cluster,
            self.clusters,
            config.band_axis,
            config.band,
            depths,
        )
