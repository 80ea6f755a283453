"""Rarer ways to write a norm, RoPE and a loss, which none of the styles has."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from tests.fuse.helpers import assert_same, words
from tests.harness import F32, normal, weight

ROWS, HEADS, HEAD = 4, 3, 32
COLUMNS = HEADS * HEAD
LABELS = np.array([3, 70, 95, 0])
PHASES = np.linspace(0, 9, ROWS * HEAD // 2, dtype="f").reshape(ROWS, 1, -1)
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def fused_words(fn):
    args = normal(ROWS, 16, dtype=F32), normal(16, dtype=F32), weight(16, COLUMNS, F32)
    (found,) = words(assert_same(fn, *args))
    return found


NORMS = {
    "eps outside": lambda x, g: g * x / (jnp.sqrt(jnp.mean(x**2, -1, keepdims=True)) + 0.3) + g,
    "a floor": lambda x, g: x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 4) * g,
    "eps inside": lambda x, g: x * lax.rsqrt((x * x / 8 + 0.1).sum(-1, keepdims=True)) * g,
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm(name):
    assert fused_words(lambda x, g, w: NORMS[name](x, g) @ w) == "RMSNorm, projection"


def halves(q, phases=PHASES):
    (a, b), cos, sin = jnp.split(q, 2, -1), np.cos(phases), np.sin(phases)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def as_complex(q, pair=lax.complex):
    z = pair(q[..., ::2], q[..., 1::2]) * np.exp(1j * PHASES)
    return jnp.stack([z.real, z.imag], -1).reshape(q.shape)


ROTATIONS = {
    "complex": as_complex,
    "times 1j": lambda q: as_complex(q, lambda a, b: a + 1j * b),
    "partial": lambda q: jnp.concatenate([halves(q[..., :16], PHASES[..., :8]), q[..., 16:]], -1),
    "a scale for each head": lambda q: halves(q) * np.arange(1.0, 1 + HEADS)[:, None],
    "dynamic slice": lambda q: halves(lax.dynamic_slice_in_dim(q, 2, 2, 1)),
}


@pytest.mark.parametrize("name", ROTATIONS)
def test_a_rotation(name):
    assert "RoPE" in fused_words(lambda x, _, w: ROTATIONS[name]((x @ w).reshape(ROWS, HEADS, -1)))


def padded_vocabulary_with_z_loss(z, _):
    z = jnp.where(np.arange(COLUMNS) < 90, z, -1e9)  # One label is in the padding, and is masked.
    return jnp.where(LABELS < 90, cross_entropy(z, LABELS), 0) + jax.nn.logsumexp(z, -1) ** 2


def from_shifted_logits(z, _):
    """One label is -1. In its row the shift does not cancel."""
    z -= lax.stop_gradient(z.max(-1, keepdims=True))
    return jnp.log(jnp.exp(z).sum(-1)) - (z * jax.nn.one_hot(LABELS - 1, COLUMNS)).sum(-1)


LOSSES = {
    "shifted": from_shifted_logits,
    "shifted and capped": lambda z, g: from_shifted_logits(2 * jnp.tanh(z / 2), g),
    "padded": padded_vocabulary_with_z_loss,
    "learned temperature": lambda z, g: cross_entropy(z * jnp.exp(g[0]), LABELS),
    "einsum": lambda z, _: jnp.einsum(
        "tv,tv", jax.nn.log_softmax(z), jax.nn.one_hot(LABELS - 1, COLUMNS)
    ),
    "two indices, and accuracy": lambda z, _: (
        jax.nn.log_softmax(z)[np.arange(ROWS), LABELS],
        z.argmax(-1),
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss(name):
    assert fused_words(lambda x, g, w: LOSSES[name](x @ w, g)) == "projection, cross-entropy"
