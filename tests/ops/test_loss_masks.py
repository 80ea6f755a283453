"""Tokens that do not count: they poison no gradient, and their rows are skipped."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import coda_jax as coda
from coda_jax.ops.loss import chunks
from tests.harness import BF16, F16, F32, compiled, h100s, normal, run, shapes_on, weight
from tests.numerics import assert_close
from tests.ops import plain
from tests.ranges import assert_within_twice_plain

ROWS, D, VOCAB, LIMIT = 24, 32, 70, 5e-3
EVERYTHING = {"label_smoothing": 0.1, "z_loss": 1e-2}


def plain_losses(x, w, bias, gain, labels, soft_cap=None, label_smoothing=0.0, z_loss=0.0, **_):
    logits = plain.dot(x if gain is None else plain.norm(x, gain), w).astype(F32) + bias[None]
    logits = soft_cap * jnp.tanh(logits / soft_cap) if soft_cap else logits
    lse = jax.nn.logsumexp(logits, 1)
    target = jnp.take_along_axis(logits, jnp.maximum(labels, 0)[:, None], 1)[:, 0]
    if label_smoothing:
        target += label_smoothing * (logits.mean(1) - target)
    return jnp.where(labels == -100, 0.0, lse - target + z_loss * lse**2)


def fused_losses(x, w, bias, gain, labels, reduction="none", **options):
    norm = None if gain is None else coda.RMSNorm(gain, plain.EPS)
    found = coda.linear_cross_entropy(
        x, w, labels, bias=bias, norm=norm, reduction=reduction, **options
    )
    return found[0] if options.get("return_stats") else found


def problem(rows=ROWS, dtype=BF16, norm=True):
    labels = jnp.asarray(np.random.default_rng(2).integers(1, VOCAB, rows), jnp.int32)
    gain = 1 + normal(D, dtype=F32, scale=0.3) if norm else None
    w = weight(D, VOCAB, dtype).astype(F32)
    return normal(rows, D, dtype=dtype, scale=2.0), w, normal(VOCAB, dtype=F32), gain, labels


def with_gradients(losses, **options):
    """The weighted sum of the losses whose weight is not 0, and its gradients."""

    def total(x, w, bias, gain, labels, weights):
        return jnp.where(
            weights != 0, weights * losses(x, w, bias, gain, labels, **options), 0
        ).sum()

    return jax.value_and_grad(total, (0, 1, 2, 3))


def expected(x, *args, **options):
    with jax.default_matmul_precision("highest"):
        return jax.jit(with_gradients(plain_losses, **options))(x.astype(F32), *args)


@pytest.mark.parametrize(
    ("implementation", "dtype", "norm", "options"),
    [
        ("xla", BF16, False, {}),
        ("xla", BF16, True, {"chunk_size": 16, **EVERYTHING}),
        ("xla", BF16, False, {"soft_cap": 5.0, "return_stats": True, "z_loss": 1e-2}),
        ("xla", BF16, True, {"soft_cap": 5.0, **EVERYTHING}),
        ("xla", F16, True, EVERYTHING),
        ("autodiff", F32, True, EVERYTHING),
        ("interpret", BF16, True, {}),
        pytest.param("mosaic", BF16, True, {}, marks=pytest.mark.gpu),
        pytest.param("mosaic", F16, False, {}, marks=pytest.mark.gpu),
    ],
)
def test_a_masked_token_may_hold_anything(implementation, dtype, norm, options):
    x, w, bias, gain, labels = problem(dtype=dtype, norm=norm)
    garbage = jnp.array([np.nan, np.inf, -np.inf, jnp.finfo(dtype).max / 2] * 2, dtype)
    garbage = garbage.at[3::4].set(1e4) if implementation == "autodiff" else garbage
    # Rows 0 to 3 are ignored. The caller masks 4 to 7, a forbidden label and an unknown one.
    labels, weights = labels.at[:4].set(-100), normal(ROWS, dtype=F32).at[4:10].set(0)
    if "label_smoothing" not in options:
        bias = bias.at[0].set(-np.inf)
    spoiled = (
        x.at[:8, ::2].set(garbage[:, None]),
        w,
        bias,
        gain,
        labels.at[8].set(0).at[9].set(VOCAB),
    )

    def build(implementation):
        return with_gradients(fused_losses, implementation=implementation, **options)

    found = run(build, implementation, *spoiled, weights)
    assert_close(found, expected(x, w, bias, gain, labels, weights, **options), LIMIT)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_nan_in_a_token_that_counts_reaches_the_loss_and_the_gradients(dtype):
    x, *args = problem(dtype=dtype)
    step = jax.jit(with_gradients(fused_losses))
    loss, gradients = step(x.at[3, 0].set(np.nan), *args, jnp.ones(ROWS))
    assert all(np.isnan(np.float32(y)).any() for y in (loss, *gradients))


def test_more_rows_far_behind_than_are_repaired_at_once():
    x, w, bias, gain, labels = problem(300)
    args = (x, w, bias.at[0].set(-200), gain, labels.at[20:].set(0), normal(300, dtype=F32))
    assert_close(jax.jit(with_gradients(fused_losses))(*args), expected(*args), LIMIT)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("norm", [False, True])
def test_the_error_is_within_twice_that_of_plain_jax(dtype, norm):
    def inputs(draw):
        _, w, bias, gain, labels = problem(96, dtype, norm)
        masked = bias.at[0].set(-np.inf), labels.at[::5].set(-100)
        return draw.activation(96, D, dtype), w, *masked, *[gain] * norm

    def of(losses):
        return lambda x, w, bias, labels, gain=None: losses(x, w, bias, gain, labels)

    assert_within_twice_plain(of(fused_losses), of(plain_losses), inputs, dtype)


def some_ignored(labels, share):
    return jnp.where(np.random.default_rng(3).random(len(labels)) < share, -100, labels)


@compiled
def test_one_program_skips_any_number_of_rows(implementation):
    rows = 4100
    x, w, bias, gain, labels = problem(rows)
    assert chunks.skipping(rows, D) == (1152, 2)
    loss = functools.partial(fused_losses, reduction="mean", implementation=implementation)

    @jax.jit
    def step(*args):
        return loss(*args), jax.value_and_grad(lambda *a: 3 * loss(*a), (0, 1, 2, 3))(*args)

    reference = jax.jit(with_gradients(plain_losses))
    for share in (0.0, 0.3, 0.5, 0.9, 1.0):
        ignored = some_ignored(labels, share)
        weights = jnp.full(rows, 3 / max((ignored != -100).sum(), 1))
        with jax.default_matmul_precision("highest"):
            exact = reference(x.astype(F32), w, bias, gain, ignored, weights)
        spoiled = jnp.where(ignored[:, None] == -100, np.nan, x)
        assert_close(step(spoiled, w, bias, gain, ignored), (exact[0] / 3, exact), LIMIT)
    assert step._cache_size() == 1


def test_only_the_chunks_that_count_are_computed():
    def step(calls, rows):
        return calls + 1, rows

    counted = jnp.arange(20) % 4 == 1
    calls, seen = chunks.loop(step, 0, jnp.full(20, -1), counted, 4, skip=True)
    assert calls == 2
    np.testing.assert_array_equal(seen, np.where(counted, np.arange(20), -1))


@pytest.mark.parametrize("transform", ["vmap", "mesh"])
def test_batches_and_devices_may_skip_different_rows(transform):
    x, w, bias, gain, labels = problem(4096)
    labels = labels.at[:2048].set(some_ignored(labels[:2048], 0.8))

    def loss(x, w, gain):
        whole = functools.partial(fused_losses, w=w, bias=bias, gain=gain, reduction="sum")
        if transform == "mesh":
            return whole(x, labels=labels)
        return jax.vmap(whole)(x.reshape(2, -1, D), labels=labels.reshape(2, -1)).sum()

    total, (dx, dw, _, d_gain) = jax.device_get(expected(x, w, bias, gain, labels, jnp.ones(4096)))
    cpus = jax.devices("cpu")[: 2 if transform == "mesh" else 1]
    x, w, bias, gain, labels = jax.device_get((x, w, bias, gain, labels))
    with jax.set_mesh(jax.sharding.Mesh(cpus, ("data",))):
        found = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(x, w, gain)
    assert_close(found, (total, (dx, dw, d_gain)), LIMIT)


def test_skipping_keeps_half_the_logits_at_most():
    rows, d, vocab = 16_384, 2048, 128_256

    def loss(x, w, labels):
        return coda.linear_cross_entropy(x, w, labels, transposed=True, implementation="mosaic")

    args = map(jax.ShapeDtypeStruct, ((rows, d), (vocab, d), (rows,)), (BF16, BF16, jnp.int32))
    sharding = jax.NamedSharding(jax.sharding.Mesh(h100s(), ("data",)), jax.P())
    program = jax.jit(jax.grad(loss, (0, 1))).lower(*shapes_on(sharding, list(args))).compile()
    assert "coda_exponentials_4224x" in program.as_text()
    assert program.memory_analysis().temp_size_in_bytes < 0.6 * 2 * rows * vocab


def test_a_stream_from_a_chain_and_a_frozen_weight_with_a_low_rank_pair():
    x, w, _, gain, labels = problem(dtype=F32)
    args = x, weight(D, D, F32), gain, weight(4, D, F32), weight(VOCAB, 4, F32)

    @coda.chain
    def fused(x, inner, gain, a, b):
        stream = coda.linear_residual(x, inner, x)
        head = coda.LowRank(coda.freeze(w.T, transposed=True), a, b, scale=0.5)
        norm = coda.RMSNorm(gain, plain.EPS)
        return coda.linear_cross_entropy(stream, head, labels, norm=norm, transposed=True)

    def unfused(x, inner, gain, a, b):
        merged = w + (b @ a).T / 2
        return plain_losses(x @ inner + x, merged, jnp.zeros(VOCAB), gain, labels).mean()

    with jax.default_matmul_precision("highest"):
        both = [jax.jit(jax.value_and_grad(fn, range(5)))(*args) for fn in (fused, unfused)]
    assert_close(*both, 2e-5)


def test_the_rule_leaks_no_tracer():
    with jax.checking_leaks():
        found = jax.eval_shape(with_gradients(fused_losses), *problem(), jnp.ones(ROWS))
    assert found[1][0].shape == (ROWS, D)
