"""The configs worth measuring, in rounds that each vary one thing."""

import dataclasses
from collections.abc import Iterator

from coda_jax.pallas_kernels import rule
from coda_jax.pallas_kernels.config import GemmConfig
from coda_jax.pallas_kernels.problem import Problem

_TILINGS = 6


def tilings(problem: Problem, best: GemmConfig) -> Iterator[GemmConfig]:
    """The rule's runners-up, and the largest tile, which pays only on some shapes."""
    yield from [c for c in rule.ranked(problem) if c.cluster != (1, 1)][:_TILINGS]
    if (largest := rule.fitted(problem, GemmConfig(128, 192, pingpong=False))) is not None:
        yield rule.ordered(problem, largest)


def orders(problem: Problem, best: GemmConfig) -> Iterator[GemmConfig]:
    sizes = (problem.m, problem.n * problem.ways)
    steps = (best.block_m * best.cluster[0], best.tile_n * best.cluster[1])
    for axis in (0, 1):
        for extent in (1024, 2048, 4096):
            band = -(-min(extent, sizes[axis]) // steps[axis])
            yield dataclasses.replace(best, band_axis=axis, band=band)


def stagings(problem: Problem, best: GemmConfig) -> Iterator[GemmConfig]:
    for config in rule.stagings(problem, best):
        is_moot = config.in_slots != config.out_slots and not (
            problem.tiles_in and problem.tiles_out
        )
        if config.stages >= min(best.stages, 4) and not is_moot:
            yield config
            if any(not tile.repeated for tile in problem.tiles_in):
                yield dataclasses.replace(config, prefetch=not config.prefetch)


ROUNDS = (tilings, orders, stagings)
