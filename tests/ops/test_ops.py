"""The ready ops: values, gradients, and what they store."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import coda_jax as coda
from tests import harness
from tests.harness import (
    BF16,
    F16,
    F32,
    IMPLEMENTATIONS,
    check,
    compiled,
    normal,
    run,
    weight,
    with_gradients,
)
from tests.numerics import assert_close, errors
from tests.ops import plain
from tests.ops.plain import CASES

everywhere = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
MLP = CASES["mlp"]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("implementation", "dtype"), [("xla", F32), ("interpret", BF16)])
def test_values_and_gradients(name, implementation, dtype):
    case = CASES[name]
    args = case.arguments(77, 128, dtype)
    _, gradients = check(case.fused, case.plain, implementation, *args)
    assert [g.dtype for g in gradients] == [x.dtype for x in args]


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_error_is_at_most_twice_that_of_plain_jax(name):
    case = CASES[name]
    args = case.arguments(2000, 1024, BF16)
    expected = harness.reference(with_gradients(case.plain), *args)
    ours = errors(jax.jit(with_gradients(functools.partial(case.fused, "mosaic")))(*args), expected)
    theirs = errors(jax.jit(with_gradients(case.plain))(*args), expected)
    ratios = {key: round(ours[key] / theirs[key], 2) for key in ours if ours[key] > 1e-6}
    print(f"error ratios of {name}: {ratios}")
    assert max(ratios.values()) <= 2


@everywhere
def test_float16(implementation):
    check(MLP.fused, MLP.plain, implementation, *MLP.arguments(24, 64, F16))


@everywhere
def test_gate_and_up_are_not_swapped(implementation):
    one = jnp.ones((1, 1), F16)
    found = run(
        lambda i: functools.partial(coda.linear_swiglu, implementation=i),
        implementation,
        one,
        one,
        2 * one,
    )
    np.testing.assert_allclose(np.float32(found), 1.462117, rtol=5e-4)


@everywhere
def test_both_forward_bodies_agree_and_a_pullback_can_be_reused(implementation):
    args = MLP.arguments(24, 64, BF16)
    fn = functools.partial(MLP.fused, implementation)
    before, (y, pullback) = jax.device_get(args), jax.vjp(fn, *args)
    np.testing.assert_array_equal(fn(*args), y)
    np.testing.assert_array_equal(jax.jit(fn)(*args), y)
    first = pullback(y)
    jax.tree.map(np.testing.assert_array_equal, first, pullback(y))
    jax.tree.map(np.testing.assert_array_equal, args, before)


@compiled
def test_donation_changes_nothing(implementation):
    args = MLP.arguments(24, 64, BF16)
    fn = with_gradients(functools.partial(MLP.fused, implementation))
    kept = jax.jit(fn)(*args)
    donated = jax.jit(fn, donate_argnums=range(len(args)))(*jax.tree.map(jnp.copy, args))
    jax.tree.map(np.testing.assert_array_equal, kept, donated)


@pytest.mark.parametrize("chained", [False, True])
def test_a_stream_used_in_several_places(chained):
    def fused(i, x, w, residual, gamma, w2):
        h = coda.linear_residual(x, w, residual, implementation=i)
        ys = [
            coda.linear(h, v, norm=coda.RMSNorm(gamma, plain.EPS), implementation=i)
            for v in (w, w2)
        ]
        edited = coda.Stream(3 * h.value + 1)
        z = coda.linear(edited, w2, norm=coda.RMSNorm(gamma, plain.EPS), implementation=i)
        return ys, z, jnp.sin(h.value) * residual

    def expected(x, w, residual, gamma, w2):
        h = x @ w + residual
        ys = [plain.norm(h, gamma) @ v for v in (w, w2)]
        return ys, plain.norm(3 * h + 1, gamma) @ w2, jnp.sin(h) * residual

    args = CASES["residual-norm-linear"].arguments(9, 32, F32)
    check(coda.chain(fused) if chained else fused, expected, "xla", *args)


def test_a_float32_residual_stays_float32():
    x, w, residual = normal(8, 64), weight(64, 64), normal(8, 64, dtype=F32)
    found = coda.linear_residual(x, w, residual).value
    assert_close(found, harness.reference(lambda x, w, r: x @ w + r, x, w, residual), 1e-5)


@everywhere
def test_a_low_rank_update_of_a_frozen_weight(implementation):
    x, frozen, up = normal(24, 64), weight(64, 64, F32), weight(64, 64, F32)
    a, b = weight(64, 4, F32), weight(4, 64, F32)

    def fused(i, x, a, b):
        return coda.linear_swiglu(x, frozen + a @ b, up, implementation=i)

    check(fused, lambda x, a, b: plain.swiglu(x, frozen + a @ b, up), implementation, x, a, b)


def test_frozen_weights_cost_no_gemm():
    x, *weights = MLP.arguments(24, 64, BF16)
    text = str(jax.make_jaxpr(with_gradients(lambda x: MLP.fused("mosaic", x, *weights)))(x))
    assert "coda_swiglu_backward" in text
    assert "dot_general" not in text


def test_what_a_layer_saves():
    m, d = 256, 128

    def tiles(name):
        case = CASES[name]
        found = coda.explain(functools.partial(case.fused, "mosaic"), *case.arguments(m, d, BF16))
        return sum(x.shape == (m, d) for x in found.saved), found

    assert tiles("norm-rope")[0] == 1  # Its own output, which attention keeps anyway.
    assert tiles("mlp")[0] == 2  # The gate and the product, which give the third.
    count, found = tiles("mlp-recomputed")
    assert count == 2
    kernels = [launch.name for launch in found.forward + found.backward if launch.config]
    assert len(set(kernels)) == 4
    assert all(launch.shape[2] for launch in found.backward), "an elementwise pass is left"


X, W = jnp.zeros((4, 64), BF16), jnp.zeros((64, 64))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: coda.linear(X, W[:32]), r"w must have shape \[64, N\]"),
        (lambda: coda.linear(X, W[:, :32], transposed=True), r"w must have shape \[N, 64\]"),
        (lambda: coda.linear(X.astype(jnp.int32), W), "x must be bfloat16, float16 or float32"),
        (lambda: coda.linear(X[:0], W), "x must .* not be empty"),
        (lambda: coda.linear(X, W, bias=W), r"bias must have shape \(64,\)"),
        (lambda: coda.linear(X, W, norm=W[0]), "norm must be a coda.RMSNorm"),
        (lambda: coda.linear(X, W, norm=coda.RMSNorm(W)), r"norm.weight must have shape \(64,\)"),
        (lambda: coda.linear(X, W, norm=coda.RMSNorm(W[0], -1.0)), "norm.eps must"),
        (lambda: coda.linear(X, W, implementation="cuda"), "implementation must be one of"),
        (lambda: coda.linear(W, W, implementation="mosaic"), "x must be bfloat16 or float16"),
        (lambda: coda.linear_swiglu(X, W, W[:, :32]), "w_gate and w_up must have one shape"),
        (lambda: coda.linear_rope(X, W, jnp.zeros((4, 48))), "table must have shape"),
        (lambda: coda.linear_rope(X, W, jnp.zeros((5, 64))), "table must have shape"),
        (lambda: coda.linear_residual(X, W, X[:2]), r"residual must have shape \(4, 64\)"),
        (lambda: coda.rope_table(X[0], W[0]), "positions must be integers or float32"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(call)
