"""Random chains of random epilogues, against JAX's autodiff of the plain program."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import coda_jax as coda
from tests.epilogues.plain import plain_gemm
from tests.epilogues.random_programs import random_chain
from tests.harness import F16, F32, TOLERANCE, normal, reference, run, with_gradients
from tests.numerics import errors

# A sum may cancel to nothing, as that of a softmax's gradient does. Inputs are of size 1.
SMALLEST_NORM = 0.25


def draw(seed, dtype):
    """The inputs of a random chain, and that chain for an implementation or for "plain"."""
    chain = functools.partial(random_chain, seed, dtype=dtype, kinked=dtype == F32)
    specs = []

    def note(shape, scale, dtype):
        specs.append((shape, scale, dtype))
        return jnp.zeros(shape)

    jax.eval_shape(lambda: chain(plain_gemm, note))

    def build(implementation):
        def program(*args):
            remaining = iter(args)
            if implementation == "plain":
                return chain(plain_gemm, lambda *_: next(remaining))
            gemm = functools.partial(coda.gemm, implementation=implementation)
            return coda.chain(chain)(gemm, lambda *_: next(remaining))

        return with_gradients(program)

    return [normal(*shape, scale=scale, dtype=dtype) for shape, scale, dtype in specs], build


def worst_difference(found, expected):
    return np.max(list(errors(found, expected, smallest_norm=SMALLEST_NORM).values()))


def worst_error(seed, implementation, dtype):
    args, build = draw(seed, dtype)
    found = run(build, implementation, *args)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = reference(build("plain"), *jax.device_get(args))
    return worst_difference(found, expected)


@pytest.mark.parametrize("seed", range(16))
def test_in_float32(seed):
    assert worst_error(seed, "xla", F32) <= TOLERANCE[F32]


# Some random chains amplify a 16-bit rounding, in plain JAX as well. These seeds' do not.
@pytest.mark.parametrize("seed", [1, 7, 14])
def test_interpreted(seed):
    assert worst_error(seed, "interpret", F16) <= TOLERANCE[F16]


@pytest.mark.parametrize("seed", [0, 6])
def test_chains_that_amplify_rounding(seed):
    """The derivation is checked in float32, and the kernel against XLA, which rounds alike."""
    args, build = draw(seed, F16)
    with jax.default_device(jax.devices("cpu")[0]):
        args = jax.device_get(args)
        derived, plain = (reference(build(name), *args) for name in ("xla", "plain"))
        kernel, xla = (run(build, name, *args) for name in ("interpret", "xla"))
    assert worst_difference(derived, plain) <= TOLERANCE[F32]
    assert worst_difference(kernel, xla) <= TOLERANCE[F16]


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [1, 7, 14, 16, 19])
def test_on_the_kernel(seed):
    assert worst_error(seed, "mosaic", F16) <= TOLERANCE[F16]
