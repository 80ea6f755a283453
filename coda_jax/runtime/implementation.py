"""Chooses between the kernel, its interpreter and XLA."""

import functools
import typing
import warnings
from typing import Any, Literal

import jax
import jax.numpy as jnp

from coda_jax.runtime import interpreter

Implementation = Literal["mosaic", "interpret", "xla", "autodiff"]
KERNEL_DTYPES = (jnp.bfloat16, jnp.float16)
H100_MULTIPROCESSORS = 132
INTERPRETED_MULTIPROCESSORS = 2  # Few, so that small tests wrap the persistent loop.


def hopper() -> Any:
    """The device that computes by default, if it is a Hopper GPU."""
    device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    target = jax.sharding.get_abstract_mesh().abstract_device
    if target is not None and target.device_kind != device.device_kind:
        return None
    return device if getattr(device, "compute_capability", None) == "9.0" else None


def multiprocessors(implementation: Implementation) -> int:
    if implementation == "interpret":
        return INTERPRETED_MULTIPROCESSORS
    return device.core_count if (device := hopper()) else H100_MULTIPROCESSORS


def default_implementation(dtype: Any = jnp.bfloat16) -> Implementation:
    """What `implementation=None` means on this machine for activations of `dtype`."""
    return "mosaic" if hopper() and jnp.dtype(dtype) in KERNEL_DTYPES else "xla"


@functools.cache
def warn_of_xla(reason: str) -> None:
    """Warns once for each reason."""
    warnings.warn(f"coda_jax uses XLA, not its kernel: {reason}", stacklevel=2)


def check(implementation: Implementation | None, dtype: Any) -> None:
    """Refuses an implementation that does not exist or cannot take `dtype`."""
    names = (*typing.get_args(Implementation), None)
    if implementation not in names:
        raise ValueError(f"implementation must be one of {names}, got {implementation!r}")
    if implementation == "interpret":
        interpreter.warn_of_few_threads()
    if dtype in KERNEL_DTYPES:
        return
    reason = f"x must be bfloat16 or float16, and is {dtype}"
    if implementation in ("mosaic", "interpret"):
        raise TypeError(f"for implementation={implementation!r}, {reason}")
    if implementation is None and hopper():
        warn_of_xla(reason)
