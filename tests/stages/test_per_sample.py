"""An operand with one row for each sample, as in DiT's modulation."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

import coda_jax as coda
from tests.harness import F32, IMPLEMENTATIONS, check, normal, reference, weight
from tests.numerics import assert_close
from tests.ops.test_sharding import mesh_of

K, N = 32, 64


def modulated(z, scale, shift):
    return jnp.tanh(z * (1 + scale) + shift)


@coda.chain
def fused(implementation, x, w, scale, shift):
    operands = coda.per_sample(scale), coda.per_sample(shift)
    h = coda.gemm(x, w, modulated, *operands, implementation=implementation)
    return coda.gemm(h, w, transposed=True, implementation=implementation)


def plain(x, w, scale, shift):
    return modulated(x @ w, scale, shift) @ w.T


def arguments(*rows, **options):
    shape = (rows[0], *[1] * (len(rows) - 1), N)
    vectors = normal(*shape, scale=0.3, **options), normal(*shape, dtype=F32, scale=0.3)
    return normal(*rows, K, **options), weight(K, N, F32), *vectors


@pytest.mark.parametrize("implementation", [*IMPLEMENTATIONS, "autodiff"])
def test_values_and_gradients(implementation):
    check(fused, plain, implementation, *arguments(3, 128))


@pytest.mark.parametrize("rows", [(2, 24), (2, 8, 8), (1, 64)])
def test_other_lengths(rows):
    check(fused, plain, "xla", *arguments(*rows))


def test_no_pass_holds_it_as_a_tile():
    found = coda.explain(functools.partial(fused, "mosaic"), *arguments(3, 128))
    (pullback,) = [launch for launch in found.backward if launch.config]
    assert found.forward[0].loads == ("float32[6,64]",) * 2
    assert pullback.stores == ("bfloat16[384,64]", "float32[6,64]", "float32[6,64]")
    assert max(p.bytes for p in found.passes) < 384 * N * 2


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_sharded_samples(kind):
    def gradients(fn):
        return jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), range(4))

    args = arguments(4, 64, dtype=F32)
    expected = reference(gradients(plain), *args)
    with jax.set_mesh(mesh_of(kind)):
        placed = jax.device_put(args, (jax.P("data"), jax.P(), jax.P("data"), jax.P("data")))
        found = jax.jit(gradients(functools.partial(fused, "xla")))(*placed)
    assert_close(found, expected, 2e-5)


def test_errors_name_the_shape_and_the_kind():
    x, w, scale, _ = arguments(2, 64)
    with pytest.raises(ValueError, match=r"must have shape \(2, 1, 64\)"):
        coda.gemm(x, w, jnp.multiply, coda.per_sample(scale[:, 0]))
    for kind in (coda.tile, coda.per_column):
        with pytest.raises(ValueError, match=r"use coda\.per_sample"):
            coda.gemm(x, w, jnp.multiply, kind(scale))
