"""Shared-memory buffers in the layout that bulk copies and tensor cores agree on."""

import math
from typing import Any

import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any  # Pallas has no public type for a reference or a view of one.


def swizzled(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """A buffer with the widest swizzle that divides its rows."""
    swizzle = math.gcd(128, shape[-1] * dtype.itemsize)
    transforms = (
        plgpu.TilingTransform((8, swizzle // dtype.itemsize)),  # type: ignore[abstract]
        plgpu.SwizzleTransform(swizzle),  # type: ignore[abstract]
    )
    return plgpu.SMEM(shape, dtype, transforms=transforms)
