"""The ready ops in 16 bits, for small and large values, against what plain JAX achieves."""

import functools

import jax
import jax.numpy as jnp
import pytest

import coda_jax as coda
from tests.harness import BF16, F16, F32, IMPLEMENTATIONS, normal, reference, run, weight
from tests.numerics import assert_close
from tests.ops import plain
from tests.ops.plain import CASES
from tests.ranges import assert_within_twice_plain, compile_strictly


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize(
    "name", ["norm-rope", "norm-bias-headnorm-rope", "residual-norm-linear", "mlp"]
)
def test_the_error_is_within_twice_that_of_plain_jax(name, dtype):
    case = CASES[name]
    _, *rest = case.arguments(48, 128, dtype)

    def inputs(draw):
        activations = (draw.activation(48, 128, dtype) if y.dtype == dtype else y for y in rest)
        return draw.activation(48, 128, dtype), *activations

    assert_within_twice_plain(functools.partial(case.fused, "xla"), case.plain, inputs, dtype)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_a_norm_keeps_a_float16_cotangent_in_range(implementation):
    x, w, gain, dy = normal(16, 64, dtype=F32), weight(64, 64, F16), jnp.ones(64), normal(16, 64)

    def gradient(linear, x, w, dy):
        y, pullback = jax.vjp(functools.partial(linear, x), w)
        return y, pullback(dy)

    @functools.cache
    def build(implementation):
        options = {"norm": coda.RMSNorm(gain, plain.EPS), "implementation": implementation}
        return functools.partial(gradient, functools.partial(coda.linear, **options))

    for rows, size in ((x.at[0].set(0), 64), (1000 * x, 1e-4)):
        args = rows.astype(F16), w.astype(F32), (size * dy.astype(F32)).astype(F16)
        expected = reference(
            functools.partial(gradient, lambda x, w: plain.norm(x, gain) @ w), *args
        )
        assert_close(run(build, implementation, *args), expected, 6e-4)
        if implementation == "xla":
            assert_close(compile_strictly(build("xla"), *args)(*args), expected, 6e-4)
