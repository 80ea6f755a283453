"""The static description of one launch: what is multiplied, and what the epilogue moves."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import jax
import numpy as np

ROWS, COLUMNS = 0, 1


class Fragment(Protocol):
    """The 64 rows and few columns of the output that an epilogue sees at once."""

    shape: tuple[int, int]

    def accumulator(self, i: int) -> jax.Array: ...
    def tile(self, i: int) -> jax.Array: ...
    def row_vector(self, i: int) -> jax.Array: ...
    def column_vector(self, i: int) -> jax.Array: ...
    def index(self, axis: int) -> jax.Array: ...
    def is_column(self, index: jax.Array) -> jax.Array: ...


class Epilogue(Protocol):
    """Maps a fragment to the tiles to store and the terms to reduce. It must be hashable."""

    def __call__(self, fragment: Fragment) -> tuple[Sequence[jax.Array], Sequence[jax.Array]]: ...


class TileIn(NamedTuple):
    """An `[m, n]` operand, or an `[m, group]` one that is `repeated` for every group."""

    dtype: np.dtype
    repeated: bool = False


class TileOut(NamedTuple):
    """An `[m, n]` result, written over the tile operand numbered `overwrites` if there is one."""

    dtype: np.dtype
    overwrites: int | None = None


class RowIn(NamedTuple):
    """An `[m]` operand, or an `[m, n / group]` one."""

    per_group: bool = False


class Reduction(NamedTuple):
    """A float32 reduction over `axis`. With a column group, one over `COLUMNS` stays within it."""

    op: Literal["sum", "max", "min", "logsumexp", "argmax"]
    axis: int


@dataclasses.dataclass(frozen=True)
class Problem:
    """`ways` accumulators of `[m, n]`, each the sum of one product for each entry of `ks`.

    Attributes:
      transposed: The right operands are stored `[n, k]`, not `[k, n]`.
      group: The epilogue must see exactly this many columns at once.
    """

    m: int
    n: int
    ks: tuple[int, ...]
    dtype: np.dtype
    transposed: bool = False
    ways: int = 1
    group: int | None = None
    tiles_in: tuple[TileIn, ...] = ()
    rows_in: tuple[RowIn, ...] = ()
    columns_in: int = 0
    tiles_out: tuple[TileOut, ...] = ()
    reductions: tuple[Reduction, ...] = ()

    @property
    def reduces_rows(self) -> bool:
        return any(reduction.axis == ROWS for reduction in self.reductions)

    @property
    def split_accumulators(self) -> bool:
        """Whether each way needs a wgmma of its own.

        Two `[n, k]` operands stack into one shared-memory tile. Two `[k, n]` operands would have
        to lie side by side, which a bulk copy cannot write.
        """
        return self.ways > 1 and not self.transposed
