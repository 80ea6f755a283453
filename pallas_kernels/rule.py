"""Picks a config for a problem without measuring."""

import dataclasses
from collections.abc import Iterator

from coda_jax.pallas_kernels.config import GemmConfig, misfit
from coda_jax.pallas_kernels.problem import Problem


def _tilings(problem: Problem) -> Iterator[tuple[int, int, bool]]:
    """Yields (tile_m, tile_n, pingpong), best first."""
    yield from ((128, 128, True), (64, 256, True), (64, 192, True), (64, 128, True), (64, 64, True))


def fitted(problem: Problem, base: GemmConfig, min_stages: int) -> GemmConfig | None:
    """`base` with the deepest pipeline and the largest staging buffers that fit."""
    chunks = (problem.group,) if problem.group else (64, 32, 16)
    for stages in range(5, min_stages - 1, -1):
        for in_slots, out_slots in ((2, 2), (1, 1)):
            for chunk in chunks:
                config = dataclasses.replace(
                    base, stages=stages, chunk=chunk, in_slots=in_slots, out_slots=out_slots
                )
                if misfit(problem, config) is None:
                    return config
    return None


def choose(problem: Problem) -> GemmConfig | None:
    """A good config, or None if no tile can hold the epilogue."""
    if problem.group and (problem.group % 16 or problem.group > 256):
        return None
    for min_stages in (4, 2):
        for tile_m, tile_n, pingpong in _tilings(problem):
            base = GemmConfig(tile_m, tile_n, pingpong=pingpong)
            if config := fitted(problem, base, min_stages):
                return config
    return None
