"""Gives each launch a name, by which a profile shows it and `explain` finds it in a jaxpr."""

import dataclasses
import functools
import re
import zlib
from collections.abc import Callable
from typing import Any

import jax

from coda_jax.pallas_kernels.config import GemmConfig


@dataclasses.dataclass(frozen=True)
class Launch:
    """One GEMM with its epilogue, or one elementwise pass.

    Attributes:
      name: Its name in a profile.
      implementation: `"mosaic"`, `"interpret"` or `"xla"`.
      shape: `(M, N, K)` on one device; N counts paired weights, and K is 0 without a GEMM.
      loads: The types of the epilogue's operands.
      stores: The types of its results.
      config: The kernel's tiling; None under XLA.
      reason: Why this implementation and config were chosen.
    """

    name: str
    implementation: str
    shape: tuple[int, int, int]
    loads: tuple[str, ...]
    stores: tuple[str, ...]
    config: GemmConfig | None = None
    reason: str = ""


LAUNCHES: dict[str, Launch] = {}


def unique_name(name: str, shape: tuple[int, int, int], *details: Any) -> str:
    """A name that differs when `details` do, and is the same in every process."""
    label = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
    return f"coda_{label}_{'x'.join(map(str, shape))}_{zlib.crc32(repr(details).encode()):08x}"


def record(launch: Launch, fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` as a call that bears the launch's name in a jaxpr."""
    LAUNCHES[launch.name] = launch
    named = functools.partial(fn)
    named.__name__ = launch.name  # type: ignore[attr-defined]
    return jax.jit(named)
