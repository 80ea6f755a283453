"""The loss head in FP8."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import coda_jax as coda
from coda_jax.ops.loss import fp8
from tests.harness import BF16, F16, F32, compiled, h100s, normal, run, shapes_on, weight
from tests.numerics import assert_close, errors
from tests.ops.test_loss_masks import (
    EVERYTHING,
    ROWS,
    expected,
    fused_losses,
    plain_losses,
    problem,
    some_ignored,
    with_gradients,
)

pytestmark = pytest.mark.filterwarnings("ignore:this device has no FP8")
LIMIT = 0.04  # The error of one product in e4m3.
in_fp8 = functools.partial(fused_losses, precision="fp8")


@pytest.mark.parametrize(
    ("implementation", "dtype", "options"),
    [
        ("xla", BF16, {"chunk_size": 16, **EVERYTHING}),
        ("xla", F16, {"soft_cap": 5.0, "return_stats": True, **EVERYTHING}),
        ("interpret", BF16, {}),
        pytest.param("mosaic", BF16, {}, marks=pytest.mark.gpu),
        pytest.param("mosaic", F16, {"soft_cap": 5.0, **EVERYTHING}, marks=pytest.mark.gpu),
    ],
)
def test_options_and_masked_tokens_that_hold_anything(implementation, dtype, options):
    x, w, bias, gain, labels = problem(dtype=dtype)
    garbage = jnp.array([np.nan, np.inf, -np.inf, jnp.finfo(dtype).max / 2] * 2, dtype)
    labels, weights = labels.at[:4].set(-100), normal(ROWS, dtype=F32).at[4:8].set(0)
    bias = bias.at[labels[-1]].set(-200)  # That row is far behind, and is computed again.

    def build(implementation):
        return with_gradients(in_fp8, implementation=implementation, **options)

    spoiled = x.at[:8, ::2].set(garbage[:, None])
    found = run(build, implementation, spoiled, w, bias, gain, labels, weights)
    assert_close(found, expected(x, w, bias, gain, labels, weights, **options), LIMIT)


def test_no_loss_scale_is_needed_and_a_nan_shows():
    x, *args = problem()
    step, weights = jax.jit(with_gradients(in_fp8)), normal(ROWS, dtype=F32)
    exact = expected(x, *args, weights)
    for scale in (1e-9, 1.0, 1e6):
        assert_close(
            step(x, *args, scale * weights),
            jax.tree.map(functools.partial(jnp.multiply, scale), exact),
            LIMIT,
        )
    assert not any(np.any(np.float32(y)) for y in jax.tree.leaves(step(x, *args, 0 * weights)))
    loss, gradients = step(x.at[3, 0].set(np.nan), *args, weights)
    assert all(np.isnan(np.float32(y)).any() for y in (loss, *gradients))


@compiled
def test_skipped_rows_on_a_mesh(implementation):
    x, w, bias, gain, labels = jax.device_get(problem(4096))
    labels = np.concatenate([some_ignored(labels[:2048], 0.6), labels[2048:]])
    total, (dx, dw, *_) = jax.device_get(expected(x, w, bias, gain, labels, jnp.ones(4096)))

    def loss(x, w):
        options = {"reduction": "sum", "transposed": True, "implementation": implementation}
        return in_fp8(x, w.T, bias, gain, labels, **options)

    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:2], ("data",))):
        value, found = jax.jit(lambda *a: (loss(*a), jax.value_and_grad(loss, (0, 1))(*a)))(x, w)
    assert_close(found, (total, (dx, dw)), LIMIT)
    assert_close(value, found[0], 1e-5)


@compiled
def test_a_large_head_runs_in_chunks_and_skips_rows(implementation):
    x, w, bias, gain, labels = problem(8300)
    loss = functools.partial(in_fp8, reduction="sum", implementation=implementation, **EVERYTHING)
    step = jax.jit(jax.value_and_grad(loss, range(4)))
    exact = jax.jit(with_gradients(plain_losses, **EVERYTHING))
    for ignored in (labels, some_ignored(labels, 0.6)):
        spoiled = jnp.where(ignored[:, None] == -100, np.nan, x)
        with jax.default_matmul_precision("highest"):
            wanted = exact(x.astype(F32), w, bias, gain, ignored, jnp.ones(len(x)))
        assert_close(step(spoiled, w, bias, gain, ignored), wanted, LIMIT)


def language(rows, d, vocab, trained):
    """A head as it starts; or with Zipf's frequencies and a few large channels, as it ends."""
    x, w = normal(rows, d, dtype=F32), weight(d, vocab, F32)
    if trained:
        x = x.at[:, :4].multiply(8).at[:, 0].set(10)
        # At any size, the rarest token is 18 nats behind the commonest.
        w = w.at[0].set(-1.8 * jnp.log(jnp.arange(vocab) + 1.0) / np.log(vocab))
        w = w.at[1:4].multiply((d / 2048) ** 0.5)
    labels = jax.random.categorical(jax.random.key(0), x @ w[:, :512])
    return x.astype(BF16), w.astype(BF16).astype(F32), labels


@pytest.mark.parametrize(("trained", "chunks"), [(False, 1), (True, 2), (True, 4)])
@compiled
def test_rare_tokens_keep_their_gradient(implementation, trained, chunks):
    """A step tells their gradient from a sample of the rows, so all samples are averaged."""
    rows, d, vocab = (2048, 32, 8192) if implementation == "xla" else (4096, 2048, 128_256)
    x, w, labels = language(rows, d, vocab, trained)

    def step(losses, **options):
        def loss(x, w, labels):
            return losses(x, w, jnp.zeros(vocab), None, labels, **options).mean()

        return jax.jit(jax.value_and_grad(loss, (0, 1)))

    with jax.default_matmul_precision("highest"):
        exact = step(plain_losses)(x.astype(F32), w, labels)
    options = {"chunk_size": rows // chunks, "reduction": "mean"} if chunks > 1 else {}
    fused = step(in_fp8, implementation=implementation, **options)
    found = fused(x, w, labels)
    assert_close(found[0], exact[0], 2e-3)
    assert_close(found[1], exact[1], LIMIT)

    def slopes(dw):
        """For the rarest half of the tokens, the quarter before it, and so on."""
        bands = [slice(vocab >> (i + 1), vocab >> i) for i in range(6)]
        terms, squares = (np.float64((a * exact[1][1]).sum(0)) for a in (dw, exact[1][1]))
        return [terms[band].sum() / squares[band].sum() for band in bands]

    shifts = range(fp8.stride(rows // chunks))
    each = [slopes(fused(jnp.roll(x, i, 0), w, jnp.roll(labels, i))[1][1]) for i in shifts]
    mean, deviation = np.mean(each, 0), np.std(each, 0)
    print(f"errors {errors(found, exact)}; tokens get {mean} +- {deviation} of their gradient")
    assert np.abs(mean - 1).max() < 0.015
    assert deviation.max() < 0.1


def test_the_published_shape_compiles_to_chunks_with_three_products_in_fp8(capfd, monkeypatch):
    rows, d, vocab = 16_384, 2048, 128_256

    def step(w, x, labels):
        options = {"transposed": True, "precision": "fp8", "implementation": "mosaic"}
        dx, dw = jax.grad(coda.linear_cross_entropy, (0, 1))(x, w, labels, **options)
        return w - dw, dx

    args = map(jax.ShapeDtypeStruct, ((vocab, d), (rows, d), (rows,)), (F32, BF16, jnp.int32))
    sharding = jax.NamedSharding(jax.sharding.Mesh(h100s(), ("data",)), jax.P())
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    lowered = jax.jit(step, donate_argnums=0).lower(*shapes_on(sharding, list(args)))
    program = lowered.compile({"xla_gpu_enable_triton_gemm": False})
    log = capfd.readouterr().out
    assert "coda_exponentials_4096x" in log
    assert max(map(int, re.findall(r"(\d+) bytes spill stores", log))) <= 128
    assert not re.search("C751[0-5]", log), "a wgmma is serialised"
    assert (
        len(re.findall(r"dot_general.*HIGHEST.*f8E4M3FN>, .*f8E4M3FN>\)", lowered.as_text())) == 2
    )
    assert re.search(r'f32\[128256,2048\].*matmul\$f8.*"beta":1', program.as_text()), "not in place"
    # A quarter of the logits in 16 bits and twice in 8, the float32 sum, and the weight twice in 8.
    needed = rows * vocab + 6 * vocab * d
    assert program.memory_analysis().temp_size_in_bytes < 1.07 * needed
