"""Gradients in 16 bits, for small and large values, against what plain JAX achieves."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import coda_jax as coda
from tests.epilogues.plain import plain_gemm, squeezed
from tests.harness import BF16, F16, F32, IMPLEMENTATIONS, normal, run, weight
from tests.numerics import assert_close
from tests.ranges import assert_within_twice_plain, compile_strictly

M, K, N = 96, 32, 64


def logsumexp(z):
    return coda.row_logsumexp(z)[:, None]


def stage(epilogue, **options):
    return lambda gemm, x, w, b: gemm(x, w, epilogue, coda.per_column(b), **options)


def shifted_by_its_maximum(gemm, x, w, b):
    top = lax.stop_gradient(gemm(x, w, lambda z: z.max(1)).reshape(M))
    total = gemm(x, w, lambda z, top: jnp.exp(z - top).sum(1), coda.per_row(top))
    return top + jnp.log(total.reshape(M))


def softmax_of_groups(z, b):
    return jnp.exp(z + b - logsumexp(z + b))


def head_norm(z, b):
    y = z * lax.rsqrt(jnp.square(z).mean(1, keepdims=True) + 1e-6)
    return y, jnp.square(y + b).mean(1, keepdims=True)


def masked(z, b):
    return logsumexp(z + jnp.where(b > 0, -jnp.inf, b))


PROGRAMS = {
    "logsumexp": stage(lambda z, b: logsumexp(z + b)),
    "logsumexp beside the logits": stage(lambda z, b: (z, logsumexp(z + b))),
    "masked logsumexp": stage(masked),
    "shifted sum of exp": shifted_by_its_maximum,
    "softmax of groups": stage(softmax_of_groups, group=16),
    "norm of groups": stage(head_norm, group=16),
    "row norm": stage(lambda z, b: lax.rsqrt(jnp.square(z + b).mean(1, keepdims=True))),
    "gelu": stage(lambda z, b: jax.nn.gelu(z + b)),
    "squared relu": stage(lambda z, b: jax.nn.relu(z) ** 2),
    "soft cap": stage(lambda z, b: 30 * jnp.tanh(z / 30) + b),
}


def unfused(x, w, epilogue, *operands, **options):
    """What plain JAX does: a 16-bit product, then the epilogue in float32."""

    def widened(z, *rest):
        results = epilogue(z.astype(F32), *rest)
        return jax.tree.map(lambda y: y.astype(z.dtype) if y.shape == z.shape else y, results)

    return plain_gemm(x, w, widened, *operands, **options)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_error_is_within_twice_that_of_plain_jax(name, dtype):
    def inputs(draw):
        w = draw.normal(K, N, dtype=dtype, scale=K**-0.5)
        return draw.activation(M, K, dtype), w, draw.normal(N, dtype=F32)

    def fused(*args):
        return squeezed(coda.chain(PROGRAMS[name])(coda.gemm, *args))

    def plain(*args):
        return squeezed(PROGRAMS[name](unfused, *args))

    assert_within_twice_plain(fused, plain, inputs, dtype)


def two_ones(dtype, top):
    """`x` and `w` whose product has `top + 0.12` in its first column, and zeros elsewhere."""
    x = jnp.zeros((8, 64), dtype).at[:, :2].set(1)
    return x, jnp.zeros((64, 64), dtype).at[0, 0].set(top).at[1, 0].set(0.12)


SOFTMAXES = {
    "logsumexp": lambda gemm: gemm(coda.row_logsumexp),
    "beside the logits": lambda gemm: gemm(lambda z: (z, coda.row_logsumexp(z)))[1],
    "log of a sum": lambda gemm: gemm(lambda z: jnp.log(jnp.exp(z).sum(1))),
    "log outside": lambda gemm: jnp.log(gemm(lambda z: jnp.exp(z).sum(1))),
    "mean logit": lambda gemm: jnp.divide(
        *gemm(lambda z: ((z * jnp.exp(z)).sum(1), jnp.exp(z).sum(1)))
    ),
}


@pytest.mark.parametrize(
    ("name", "implementation", "top"),
    [(name, "xla", 32) for name in SOFTMAXES]
    + [("logsumexp", "xla", 1e30), ("logsumexp", "interpret", 32)]
    + [pytest.param("logsumexp", "mosaic", 32, marks=pytest.mark.gpu)],
)
def test_a_softmax_sums_to_one(name, implementation, top):
    def build(implementation):
        def loss(x, w):
            gemm = functools.partial(coda.gemm, x, w, implementation=implementation)
            return SOFTMAXES[name](gemm).mean()

        return jax.grad(loss, 1)

    args = two_ones(BF16, top)
    found = [run(build, implementation, *args)]
    if implementation == "xla":
        found.append(compile_strictly(build("xla"), *args)(*args))
    np.testing.assert_allclose([np.float32(dw[0, 0]) for dw in found], 1, atol=4e-3)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_a_masked_row_of_a_logsumexp_may_hold_anything(implementation):
    x, w, counts = normal(8, 64), weight(64, 64), jnp.arange(8) > 2
    garbage = jnp.zeros((8, 64), BF16).at[:3].set(jnp.array([[-np.inf], [np.inf], [np.nan]], BF16))

    def build(implementation):
        def loss(x, w, added):
            options = {"implementation": implementation}
            lse = coda.gemm(x, w, lambda z, t: logsumexp(z + t), coda.tile(added), **options)
            return jnp.where(counts, lse[:, 0], 0).sum()

        return jax.grad(loss, (0, 1))

    expected = jax.grad(lambda x, w: jax.nn.logsumexp((x @ w)[3:], 1).sum(), (0, 1))
    found = run(build, implementation, x, w, garbage)
    assert_close(found, jax.jit(expected)(x.astype(F32), w.astype(F32)), 8e-3)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_an_accumulator_past_the_range_of_float16(implementation):
    x, w = jnp.full((8, 64), 64, F16), jnp.full((64, 64), 32, F16)

    def epilogue(z):
        return 1024 * jax.nn.gelu(z * 2**-17)

    def build(implementation):
        gemm = functools.partial(coda.gemm, implementation=implementation)
        return jax.grad(lambda w, x: gemm(x, w, epilogue).astype(F32).sum())

    expected = jax.grad(lambda w: epilogue(x.astype(F32) @ w).sum())(w.astype(F32))
    assert_close(run(build, implementation, w, x), expected, 1e-3)
    assert_close(compile_strictly(build("xla"), w, x)(w, x), expected, 1e-3)


def test_a_masked_result_may_overflow_float16():
    x, w, counts = normal(8, 64, dtype=F16), weight(64, 64, F16), jnp.arange(8)[:, None] > 0

    def loss(gemm, mean_square):
        y = gemm(x, w, lambda z, s: z * lax.rsqrt(s), coda.per_row(mean_square))
        return jnp.where(counts, y, 0).astype(F32).sum()

    s = jnp.ones(8).at[0].set(1e-12)
    found = compile_strictly(jax.grad(functools.partial(loss, coda.gemm)), s)(s)
    assert_close(found, jax.grad(functools.partial(loss, unfused))(s), 1e-3)


@pytest.mark.parametrize(
    ("epilogue", "dtype", "saved"),
    [
        (lambda z, s: jax.nn.gelu(z), F16, "float32"),
        (lambda z, s: jax.nn.gelu(z * lax.rsqrt(s)), F16, "float16"),
        (lambda z, s: jax.nn.leaky_relu(z + s), F16, "float16"),
        (lambda z, s: logsumexp(z), BF16, "bfloat16"),
        (lambda z, s: jnp.exp(z - s).sum(1), BF16, "bfloat16"),
        (lambda z, s: (z * jnp.exp(z - s)).sum(1), BF16, "float32"),
    ],
)
def test_the_dtype_of_the_saved_tile(epilogue, dtype, saved):
    def program(x, w, s):
        return coda.gemm(x, w, epilogue, coda.per_row(s))

    found = coda.explain(program, normal(M, K, dtype=dtype), weight(K, N, dtype), jnp.ones(M))
    assert [x.dtype.name for x in found.saved if x.shape == (M, N)] == [saved]


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_float32_can_be_asked_for(implementation):
    x, w = two_ones(BF16, 1)
    w = w.at[0].set(1).at[1].set(2**-9)  # The accumulator is 1.002, which bfloat16 rounds to 1.

    def build(implementation, **options):
        gemm = functools.partial(coda.gemm, implementation=implementation, **options)
        return jax.grad(lambda w, x: gemm(x, w, lambda z: jnp.log(z - 1)).astype(F32).mean())

    found = run(functools.partial(build, save_dtype=F32), implementation, w, x)
    np.testing.assert_allclose(np.float32(found[:2]), 512 / 64, rtol=4e-3)
    assert not np.isfinite(np.float32(compile_strictly(build("xla"), w, x)(w, x))).all()


def test_float16_can_be_asked_for():
    def program(x, w):
        return coda.gemm(x, w, jax.nn.gelu, save_dtype=F16)

    found = coda.explain(program, normal(M, K, dtype=F16), weight(K, N, F16))
    assert [x.dtype.name for x in found.saved if x.shape == (M, N)] == ["float16"]


def test_the_refusal_of_jax_logsumexp_names_ours():
    with pytest.raises(coda.EpilogueError, match=r"coda\.row_logsumexp"):
        coda.gemm(normal(M, K), weight(K, N), lambda z: jax.nn.logsumexp(z, axis=1))
