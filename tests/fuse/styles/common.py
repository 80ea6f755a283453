"""The sizes that all styles share, and the pieces whose spelling does not matter."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.harness import F32, is_float, normal

BATCH, LENGTH, WIDTH, HEADS, HEAD, HIDDEN, VOCABULARY = 2, 6, 48, 2, 32, 80, 112


def text(length=LENGTH, seed=0):
    return jnp.asarray(np.random.default_rng(seed).integers(VOCABULARY, size=(BATCH, length)))


def matrix(*shape, inputs=WIDTH):
    return normal(*shape, dtype=F32, scale=inputs**-0.5)


def gain(*shape, mean=1.0):
    return jnp.asarray(mean + np.asarray(normal(*shape, dtype=F32, scale=0.3)))


def filled(shapes):
    """Parameters for a tree of shapes. No gain is 1, and no bias is 0."""

    def draw(x):
        if not isinstance(x, jax.ShapeDtypeStruct) or not is_float(x):
            return x
        return gain(*x.shape, mean=0.5) if x.ndim == 1 else matrix(*x.shape)

    return jax.tree.map(draw, shapes)


def angles(length=LENGTH, size=HEAD):
    """`[length, size / 2]`."""
    return jnp.outer(jnp.arange(length), 1e4 ** -(jnp.arange(0, size, 2) / size))


def attend(q, k, v, **options):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, **options)
