"""`explain` reports the launches and the saved arrays that the lowered program really has."""

import jax
import jax.numpy as jnp
import pytest

import coda_jax as coda
from tests.harness import BF16, F32, lower_for_cuda, with_gradients

X, W1, W2 = (jax.ShapeDtypeStruct(s, BF16) for s in ((256, 128), (128, 512), (512, 128)))
BIAS = jax.ShapeDtypeStruct((512,), F32)


def bias_gelu(z, b):
    return jax.nn.gelu(z + b)


def mlp(x, w1, bias, w2):
    h = coda.gemm(x, w1, bias_gelu, coda.per_column(bias), implementation="mosaic")
    return coda.gemm(h, w2, implementation="mosaic", name="down")


def kernels(launches):
    return [launch for launch in launches if launch.implementation == "mosaic"]


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["bare", "jit"])
def test_a_chain(wrap):
    found = coda.explain(wrap(coda.chain(mlp)), X, W1, BIAS, W2)
    up, down = found.forward
    assert (up.shape, down.shape) == ((256, 512, 128), (256, 128, 512))
    assert up.name.startswith("coda_bias_gelu") and down.name.startswith("coda_down")
    assert (up.loads, up.stores) == (("float32[512]",), ("bfloat16[256,512]",) * 2)
    assert isinstance(up.config, coda.GemmConfig)

    (pullback,) = kernels(found.backward)
    assert pullback.loads == ("bfloat16[256,512]", "float32[512]")
    assert pullback.stores == ("bfloat16[256,512]", "float32[512]")
    assert sorted(x.shape for x in found.saved) == [(256, 512)] * 2
    assert found.saved_bytes == 2 * 256 * 512 * 2
    assert all(launch.name in str(found) for launch in (*found.forward, *found.backward))


def test_its_kernels_are_those_that_are_lowered():
    found = coda.explain(coda.chain(mlp), X, W1, BIAS, W2)
    text = lower_for_cuda(with_gradients(coda.chain(mlp)), X, W1, BIAS, W2).as_text()
    listed = kernels((*found.forward, *found.backward))
    assert text.count("custom_call @mosaic_gpu") == len(listed) == 3
    assert all(launch.name in text for launch in listed)


def test_without_a_chain_the_pullback_is_a_pass_of_its_own():
    found = coda.explain(mlp, X, W1, BIAS, W2)
    assert not kernels(found.backward)
    assert [launch.shape for launch in found.backward if launch.shape[2] == 0] == [(256, 512, 0)]


def test_a_frozen_weight_costs_no_gemm():
    def frozen(x, w1, bias, w2):
        return coda.chain(mlp)(x, *map(jax.lax.stop_gradient, (w1, bias, w2)))

    found = coda.explain(frozen, X, W1, BIAS, W2)
    assert len(found.backward) == 2
    assert [x.shape for x in found.saved] == [(256, 512)]


def test_integer_arguments_and_results():
    def picked(x, w, labels):
        def epilogue(z, label, column):
            return jnp.where(column == label, z, 0.0).sum(1), z.argmax(1)

        operands = coda.per_row(labels), coda.column_index()
        return coda.gemm(x, w, epilogue, *operands, implementation="mosaic")

    found = coda.explain(picked, X, W1, jax.ShapeDtypeStruct((256,), jnp.int32))
    assert found.forward[0].stores == ("float32[256]", "int32[256]")
    assert found.saved == ()
