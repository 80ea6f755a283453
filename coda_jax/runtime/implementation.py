"""Chooses between the kernel, its interpreter and XLA."""

import functools
import typing
import warnings
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from coda_jax.runtime import interpreter
from coda_jax.runtime.product import FP8

Implementation = Literal["mosaic", "interpret", "xla", "autodiff"]
Precision = Literal["fp8"]
KERNEL_DTYPES = (jnp.bfloat16, jnp.float16)
H100_MULTIPROCESSORS = 132
INTERPRETED_MULTIPROCESSORS = 2  # Few, so that small tests wrap the persistent loop.


def _default_device() -> jax.Device | None:
    """The device that computes by default, unless the program is being traced for another."""
    device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    target = jax.sharding.get_abstract_mesh().abstract_device
    return device if target is None or target.device_kind == device.device_kind else None


def hopper() -> jax.Device | None:
    """The device that computes by default, if it is a Hopper GPU."""
    device = _default_device()
    return device if getattr(device, "compute_capability", None) == "9.0" else None


def has_fp8(implementation: Implementation | None) -> bool:
    """Whether FP8 products run as such: on NVIDIA GPUs from compute capability 8.9."""
    if implementation == "mosaic":
        return True
    device = _default_device()
    is_cuda = device is not None and "cuda" in device.client.platform_version
    return is_cuda and float(getattr(device, "compute_capability", 0)) >= 8.9


def multiprocessors(implementation: Implementation) -> int:
    if implementation == "interpret":
        return INTERPRETED_MULTIPROCESSORS
    return device.core_count if (device := hopper()) else H100_MULTIPROCESSORS


def default_implementation(dtype: DTypeLike = jnp.bfloat16) -> Implementation:
    """What `implementation=None` means on this machine for activations of `dtype`."""
    return "mosaic" if hopper() and jnp.dtype(dtype) in (*KERNEL_DTYPES, FP8) else "xla"


@functools.cache
def warn_of_xla(reason: str) -> None:
    """Warns once for each reason."""
    warnings.warn(f"coda_jax uses XLA, not its kernel: {reason}", stacklevel=2)


def check_name(implementation: Implementation | None) -> None:
    names = (*typing.get_args(Implementation), None)
    if implementation not in names:
        raise ValueError(f"implementation must be one of {names}, got {implementation!r}")


def check(implementation: Implementation | None, dtype: np.dtype) -> None:
    """Refuses an implementation that does not exist or cannot take `dtype`."""
    check_name(implementation)
    if implementation == "interpret":
        interpreter.warn_of_few_threads()
    if dtype in KERNEL_DTYPES:
        return
    reason = f"x must be bfloat16 or float16, and is {dtype}"
    if implementation in ("mosaic", "interpret"):
        raise TypeError(f"for implementation={implementation!r}, {reason}")
    if implementation is None and hopper():
        warn_of_xla(reason)


def check_precision(precision: Precision | None, implementation: Implementation | None) -> None:
    """Refuses a precision that does not exist, and says so if the device can only simulate it."""
    names = (*typing.get_args(Precision), None)
    if not isinstance(precision, str | None) or precision not in names:
        raise ValueError(f"precision must be one of {names}, got {precision!r}")
    if precision and implementation == "autodiff":
        raise ValueError('precision="fp8" needs the derived backward, which "autodiff" leaves out')
    if precision and not has_fp8(implementation):
        warnings.warn(
            "this device has no FP8, so coda_jax only simulates it: the rounding is the same, "
            "and nothing is faster",
            stacklevel=1,
        )
