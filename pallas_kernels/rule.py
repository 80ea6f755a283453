"""Picks a config for a problem without measuring."""

import dataclasses
import functools
import math
from collections.abc import Iterator

from coda_jax.pallas_kernels.config import GemmConfig, misfit
from coda_jax.pallas_kernels.problem import Problem

Tiling = tuple[int, int, bool]  # tile_m, tile_n, pingpong
_RESIDENT_BYTES = 12 << 20  # How much of one operand a band tries to keep in L2.


def _tilings(problem: Problem) -> Iterator[Tiling]:
    """Best first."""
    yield from ((128, 128, True), (64, 256, True), (64, 192, True), (64, 128, True), (64, 64, True))


def stagings(problem: Problem, base: GemmConfig) -> Iterator[GemmConfig]:
    """`base` with each choice of staging buffers, and the deepest pipeline that then fits."""
    for chunk in (problem.group,) if problem.group else (64, 32, 16):
        for in_slots, out_slots in ((2, 2), (2, 1), (1, 1)):
            sizes = {"chunk": chunk, "in_slots": in_slots, "out_slots": out_slots}
            configs = (dataclasses.replace(base, stages=s, **sizes) for s in range(6, 1, -1))  # type: ignore[arg-type]
            if config := next((c for c in configs if misfit(problem, c) is None), None):
                yield config


def fitted(problem: Problem, base: GemmConfig) -> GemmConfig | None:
    """The best of `stagings`: four stages matter most, then wide chunks, then two slots."""

    def merit(config: GemmConfig) -> tuple[int, ...]:
        slots = config.in_slots + config.out_slots
        return (
            min(config.stages, 4),
            min(config.chunk, 32),
            slots,
            min(config.stages, 5),
            config.chunk,
        )

    return max(stagings(problem, base), key=merit, default=None)


def ordered(problem: Problem, config: GemmConfig) -> GemmConfig:
    """`config` with the tile order that should read the least from memory.

    A band keeps its share of one operand in L2 while all of the other streams past.
    """
    sizes = (problem.m, problem.n * problem.ways)
    steps = (config.block_m * config.cluster[0], config.tile_n * config.cluster[1])
    resident = max(2048, _RESIDENT_BYTES // (sum(problem.ks) * problem.dtype.itemsize))
    bands = [math.ceil(size / resident) for size in sizes]
    reads = [sizes[axis] + bands[axis] * sizes[1 - axis] for axis in (0, 1)]
    axis = 0 if reads[0] < reads[1] else 1
    band = math.ceil(math.ceil(sizes[axis] / steps[axis]) / bands[axis])
    return dataclasses.replace(config, band_axis=axis, band=band)


@functools.lru_cache(maxsize=1024)
def choose(problem: Problem) -> GemmConfig | None:
    """A good config, or None if no tile can hold the epilogue."""
    if problem.group and (problem.group % 16 or problem.group > 256):
        return None
    bases = [GemmConfig(m, n, pingpong=pingpong) for m, n, pingpong in _tilings(problem)]
    configs = [config for base in bases if (config := fitted(problem, base))]
    best = max(configs, key=lambda config: min(config.stages, 4), default=None)
    return best and ordered(problem, best)
