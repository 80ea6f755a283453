"""A norm's gain goes on the activation, and keeps its own gradient and the weight's accurate."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import coda_jax as coda
from tests.fp8.layer import AGAINST_FLOAT32
from tests.fp8.test_recipe import rounded
from tests.harness import F32, check, normal, reference, weight, with_gradients
from tests.numerics import assert_close, relative_error
from tests.ops.plain import EPS, norm

D = 128
# Each has its own way to a normed projection, which `project` stands for.
PROGRAMS = {
    "an input": lambda gemm, project, x, gain, w: project(x, gain),
    "a computed gain": lambda gemm, project, x, gain, w: project(x, 1 + gain) + x,
    "a stage's result": lambda gemm, project, x, gain, w: project(gemm(x, w), gain),
    "a view": lambda gemm, project, x, gain, w: project(gemm(x, w).reshape(2, -1, D), gain),
    "one gain twice": lambda gemm, project, x, gain, w: project(project(x, gain), gain),
    "two gains": lambda gemm, project, x, gain, w: project(x, gain) * project(x, gain[::-1]),
    "a gain made from the input": lambda gemm, project, x, gain, w: project(
        y := gemm(x, w), gain + y.astype(F32).mean(0)
    ),
    "a constant input": lambda gemm, project, x, gain, w: project(jax.lax.stop_gradient(x), gain),
}


def arguments():
    return normal(48, D), 1 + normal(D, dtype=F32, scale=0.2), weight(D, D, F32)


def fused(name, implementation, x, gain, w):
    gemm = functools.partial(coda.linear, precision="fp8", implementation=implementation)

    def project(x, gain):
        return gemm(x, w, norm=coda.RMSNorm(gain, eps=EPS))

    return coda.chain(PROGRAMS[name])(gemm, project, x, gain, w)


def plain(name, x, gain, w):
    return PROGRAMS[name](jnp.matmul, lambda x, gain: norm(x, gain) @ w, x, gain, w)


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_route_to_a_gain(name):
    fns = functools.partial(fused, name), functools.partial(plain, name)
    check(*fns, "xla", *arguments(), tolerance=AGAINST_FLOAT32)


def test_the_gains_gradient_does_not_read_the_float32_weight():
    x, gain, w = arguments()
    found = coda.explain(functools.partial(fused, "an input", "mosaic"), x, gain, w)
    assert {x.dtype.name for x in found.saved if x.shape == w.shape} == {"float8_e4m3fn"}


def test_the_gains_gradient_takes_the_rounded_weight():
    x, gain, w = arguments()
    step = jax.jit(with_gradients(functools.partial(fused, "an input", "xla")))
    _, (_, d_gain, dw) = step(x, gain, w)
    assert relative_error(d_gain, (rounded(w) * np.asarray(dw)).sum(1) / gain) < 1e-3


@pytest.mark.parametrize("wanted", [0, 1, 2])
def test_each_gradient_alone(wanted):
    def gradient(fn, *args):
        dy = np.random.default_rng(0).standard_normal((48, D), np.float32)
        return jax.grad(lambda *args: (fn(*args) * dy).sum(), wanted)(*args)

    args, fns = (
        arguments(),
        (functools.partial(fused, "an input", "xla"), functools.partial(plain, "an input")),
    )
    found = jax.jit(functools.partial(gradient, fns[0]))(*args)
    assert_close(found, reference(functools.partial(gradient, fns[1]), *args), AGAINST_FLOAT32)


def test_a_small_gain_keeps_its_gradients():
    x, _, w = arguments()
    args = x, jnp.logspace(0, -7, D, dtype=F32).at[::8].set(0), w
    step = with_gradients(functools.partial(fused, "an input", None))
    _, (_, d_gain, dw) = jax.jit(step)(*args)
    _, (_, *expected) = reference(with_gradients(functools.partial(plain, "an input")), *args)
    length = np.linalg.norm
    assert length((d_gain - expected[0])[::8]) < AGAINST_FLOAT32 * length(expected[0][::8])
    assert (length(dw - expected[1], axis=1) <= AGAINST_FLOAT32 * length(expected[1], axis=1)).all()


def test_a_gain_of_zero_gives_zero():
    x, gain, w = arguments()
    y = jax.jit(functools.partial(fused, "an input", None))(x.at[0].set(0), 0 * gain, w)
    assert not y.any()
