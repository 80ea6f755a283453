"""What cannot run is refused at trace time, with the operation and line or the argument's name."""

import inspect

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import coda_jax as coda
from tests.harness import BF16, F16, F32

SIZE = 32  # M equals N, so no shape gives a mistake away.
X = jax.ShapeDtypeStruct((SIZE, SIZE), BF16)
BIAS = jnp.ones((1, SIZE))

# The epilogue, its group, and what the message must hold.
REFUSED = [
    (lambda z: jax.nn.softmax(z), None, "`reduce_max`.*not tile-local"),
    (lambda z: z - z.mean(1, keepdims=True), None, "`reduce_sum`.*not tile-local"),
    (lambda z: z - z.mean(0, keepdims=True), 16, "`reduce_sum`.*not tile-local"),
    (lambda z: z / z.sum(1).max(), 16, "`reduce_max`.*not tile-local"),
    (lambda z: z.var(1), None, "`reduce_sum`.*not tile-local"),
    (lambda z: z - coda.row_logsumexp(z)[:, None], None, "not tile-local"),
    (lambda z: jnp.cumsum(z, axis=1), 16, "`cumsum`"),
    (lambda z: jnp.sort(z, axis=1), None, "`sort`"),
    (lambda z: z[:, z.argmax(1)], None, "`gather`.*by index"),
    (lambda z: z @ z, None, "`dot_general`"),
    (lambda z: z + z.T, None, "`transpose`"),
    (lambda z: jnp.arctan2(z, 1 + z), None, "`atan2`"),
    (lambda z: lax.cond(True, jnp.sin, jnp.cos, z), None, "`cond`"),
    (lambda z: jnp.split(z, 2, axis=1), None, "`split`.*group=head_size"),
    (lambda z: jnp.roll(z, 8, axis=0), 16, "between rows"),
    (lambda z: z[:, :4].sum(1), 16, "`slice`.*multiples of 8"),
    (lambda z: lax.slice(z, (0, 0), z.shape, (1, 2)).sum(1), 16, "`slice`.*by halves"),
    (lambda z: z.reshape(SIZE, 2, -1).sum(), None, "`reshape`.*group=head_size"),
    (lambda z: z + z.sum(1)[None], None, "`add`.*lines rows up with columns"),
    (lambda z: z + jnp.arange(SIZE)[None], None, "`iota`.*column_index"),
    (lambda z: z + BIAS, None, "`add`.*coda.per_column"),
    (lambda z: (z > 0).sum(1), None, "`reduce_sum`.*take floats"),
    (lambda z: z.argmax(0), None, "`argmax`.*whole rows"),
    (lambda z: z.astype(jnp.int8), None, "`convert_element_type`.*int8"),
    (lambda z: z.astype(jnp.float8_e4m3fn).astype(F32), None, "float8_e4m3fn"),
    (lambda z: z.astype(jnp.complex64), None, "complex64"),
]


def trace(epilogue, **options):
    return jax.eval_shape(lambda x: coda.gemm(x, x, epilogue, **options), X)


@pytest.mark.parametrize("implementation", ["xla", "interpret", "mosaic", "autodiff"])
@pytest.mark.parametrize(("epilogue", "group", "message"), REFUSED, ids=[r[2] for r in REFUSED])
def test_the_operation_and_the_line(implementation, epilogue, group, message):
    with pytest.raises(coda.EpilogueError, match=message) as raised:
        trace(epilogue, group=group, implementation=implementation)
    assert f"{__file__}:{epilogue.__code__.co_firstlineno}:" in str(raised.value)


def test_a_library_function_is_blamed_on_the_call_of_gemm():
    with pytest.raises(coda.EpilogueError) as raised:
        trace(jax.nn.softmax)
    assert f"{__file__}:{inspect.getsourcelines(trace)[1] + 1}:" in str(raised.value)


def test_a_traced_value_must_be_an_operand():
    with pytest.raises(coda.EpilogueError, match=r"from outside.*coda\.scalar"):
        jax.eval_shape(lambda x, s: coda.gemm(x, x, lambda z: z * s), X, 2.0)


@pytest.mark.parametrize(
    ("epilogue", "message"),
    [
        (lambda z: None, "no array"),
        (lambda z: z[None], "returned shape"),
        (lambda z: z[:, :8], "returned shape"),
        (lambda z: z.sum(1)[None], "returned shape"),
    ],
)
def test_results_of_no_known_kind(epilogue, message):
    with pytest.raises(coda.EpilogueError, match=message):
        trace(epilogue, group=16)


def ones(*shape, dtype=BF16):
    return jnp.ones(shape, dtype)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": [1.0]}, "x must be an array"),
        ({"x": ones(4, 8, dtype=jnp.int32)}, "x must be bfloat16"),
        ({"x": ones(0, 8)}, "x must .* not be empty"),
        ({"x": ones(4, 8, dtype=F32), "implementation": "mosaic"}, "x must be bfloat16 or float16"),
        ({"w": ones(48, 8)}, r"w must have shape \[8, N\]"),
        ({"transposed": True}, r"w must have shape \[N, 8\]"),
        ({"transposed": "yes"}, "transposed must"),
        ({"w": (ones(8, 48), ones(8, 16))}, "w must be one weight or a pair"),
        ({"w": (ones(8, 48),) * 3}, "w must be one weight or a pair"),
        ({"epilogue": ones(48)}, "epilogue must be a function"),
        ({"epilogue": lambda z, bias: z + bias}, "epilogue must take 1 argument"),
        ({"group": 32}, "group must .* divides N = 48"),
        ({"group": 24, "implementation": "mosaic"}, "multiple of 16"),
        ({"out_dtype": jnp.int32}, "out_dtype must"),
        ({"out_dtype": "half precision"}, "out_dtype must"),
        ({"out_dtype": (F32, F32)}, "out_dtype must"),
        ({"out_dtype": F32, "epilogue": lambda z: z.astype(F16)}, "out_dtype is"),
        ({"epilogue": lambda z: z > 0}, "a tile result must"),
        ({"add_to": ones(4, 8)}, r"add_to must have shape \(4, 48\)"),
        ({"add_to": ones(4, 48), "epilogue": jnp.sum}, "add_to needs a tile"),
        ({"recompute": "yes"}, "recompute must"),
        ({"name": 3}, "name must"),
        ({"implementation": "triton"}, "implementation must"),
        ({"config": {}, "implementation": "mosaic"}, "config must"),
        ({"config": coda.GemmConfig(), "implementation": "xla"}, "config needs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: coda.gemm(**{"x": ones(4, 8), "w": ones(8, 48)} | options))


@pytest.mark.parametrize(
    ("operand", "message"),
    [
        (ones(48), "operand 0 must declare its kind"),
        (coda.tile(None), r"operand 0 \(coda.tile\) must be an array"),
        (coda.tile(ones(48)), r"operand 0 \(coda.tile\) must have shape \(4, 48\)"),
        (coda.per_row(ones(48)), r"operand 0 \(coda.per_row\) must have shape \(4,\)"),
        (coda.per_column(ones(4)), r"operand 0 \(coda.per_column\) must have shape \(48,\)"),
        (coda.scalar(ones(4)), r"operand 0 \(coda.scalar\) must have shape \(\)"),
        (coda.scalar(jax.random.key(0)), r"operand 0 \(coda.scalar\) must hold floats"),
        (coda.per_row(ones(4, dtype=jnp.uint32)), "must hold floats"),
        (coda.repeated(ones(4, 16)), "needs a column group"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_operand_is_named(operand, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: coda.gemm(ones(4, 8), ones(8, 48), jnp.add, operand))
