"""Buffers in the layout that bulk copies and tensor cores agree on, and moves to and from them."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any  # Pallas has no public type for a reference or a view of one.
type Scratch = pl.MemoryRef | plgpu.Barrier | plgpu.ClusterBarrier | Sequence[Scratch] | None

# Bulk copies move whole swizzle tiles, so arrays are padded to these multiples at least.
ROW_MULTIPLE, COLUMN_MULTIPLE = 8, 64


@contextlib.contextmanager
def narrow_indices() -> Iterator[None]:
    """A kernel's integers are 32 bits wide, even in a program that has turned on 64."""
    with jax.enable_x64(False):
        yield


def swizzle_columns(columns: int, dtype: np.dtype) -> int:
    """The elements in the widest swizzle that divides a buffer's rows of `columns`."""
    return math.gcd(128 // dtype.itemsize, columns)


def swizzle_transforms(width: int, dtype: np.dtype) -> tuple[Any, ...]:
    """The layout of a buffer with that swizzle."""
    columns = swizzle_columns(width, dtype)
    return (
        plgpu.TilingTransform((ROW_MULTIPLE, columns)),  # type: ignore[abstract]
        plgpu.SwizzleTransform(columns * dtype.itemsize),  # type: ignore[abstract]
    )


def swizzled(shape: tuple[int, ...], dtype: np.dtype) -> pl.MemoryRef:
    """A shared-memory buffer in that layout."""
    return plgpu.SMEM(shape, dtype, transforms=swizzle_transforms(shape[-1], dtype))


def untiled(buffer: pl.MemoryRef) -> pl.MemoryRef:
    """Another view of a `swizzled` buffer that is one swizzle wide, for a `plgpu.RefUnion`.

    Its bytes lie the same. But a bulk copy through it takes an array of any height, and of any
    width that `is_pitch`. It leaves out the margin, or reads zeros there.
    """
    swizzle = plgpu.SwizzleTransform(buffer.shape[-1] * buffer.dtype.itemsize)  # type: ignore[abstract]
    return plgpu.SMEM(buffer.shape, buffer.dtype, transforms=(swizzle,))


def with_copied_view(buffer: pl.MemoryRef, is_clipped: bool) -> Scratch:
    """Views of a `swizzled` buffer: the first is for the threads, and the last for bulk copies."""
    return plgpu.RefUnion(buffer, untiled(buffer)) if is_clipped else [buffer]


def is_pitch(size: int) -> bool:
    """Whether the copy engine can take rows of so many bytes as they are."""
    return size % 16 == 0 and size >= 128


def pad(x: jax.Array, *shape: int) -> jax.Array:
    """`x` filled up with zeros to `shape`."""
    widths = [(0, to - size) for size, to in zip(x.shape, shape, strict=True)]
    return x if x.shape == shape else jnp.pad(x, widths)


def load_vector(gmem: Ref, reduced_axis: int) -> jax.Array:
    """A vector, laid out to be broadcast along `reduced_axis` of an accumulator."""
    return plgpu.load(gmem, layout=plgpu.Layout.WGMMA.reduce(reduced_axis), optimized=False)


def store_narrow(ref: Ref, value: jax.Array) -> None:
    """Writes a vector, or a few columns, from registers to global memory."""
    if store := getattr(plgpu, "store", None):
        store(ref, value, optimized=False)  # JAX 0.12 otherwise insists on whole cache lines.
    else:
        ref[...] = value
