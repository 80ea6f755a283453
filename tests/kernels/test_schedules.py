"""The kernel under each schedule, on ragged shapes."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import coda_jax as coda
from coda_jax import GemmConfig
from coda_jax.implementation import tiling_for
from coda_jax.pallas_kernels.hopper import kernel
from coda_jax.pallas_kernels.problem import ROWS, Problem, Reduction, TileOut
from tests.harness import (
    BF16,
    F16,
    F32,
    KERNELS,
    TOLERANCE,
    lower_for_cuda,
    normal,
    reference,
    run,
    weight,
)
from tests.numerics import assert_close

on_kernels = pytest.mark.parametrize("implementation", KERNELS)
CONFIGS = {
    "pingpong": GemmConfig(64, 128, 3, cluster=(1, 1), band=1),
    "pingpong-m": GemmConfig(128, 192, 2, chunk=32, band_axis=0, in_slots=3),
    "pingpong-n": GemmConfig(192, 128, 2, cluster=(1, 2), in_slots=1, out_slots=1),
    "cooperative": GemmConfig(64, 128, 2, False, (1, 1), chunk=16, band_axis=0, band=2),
    "cooperative-m": GemmConfig(64, 256, 2, False, (2, 1), out_slots=3),
    "cooperative-n": GemmConfig(128, 128, 2, False, (1, 2), chunk=32),
}


def everything(z, tile, row, column):
    """Uses each kind of operand and result, and maps the padding's zeros to something else."""
    y = z * row + tile + column + 1
    return y, y.sum(1), y.sum(0), (-jnp.abs(y) - 1).max(1), coda.row_logsumexp(y)


def gated(gate, up, *rest):
    return everything(gate - 2 * up, *rest)


def compare(implementation, m, n, k, *, dtype=BF16, ways=1, transposed=False, config=None):
    epilogue = everything if ways == 1 else gated
    ws = tuple(weight(k, n, dtype, transposed) for _ in range(ways))
    args = normal(m, k, dtype=dtype), ws, normal(m, n, dtype=dtype), normal(m), normal(n, dtype=F32)

    def build(implementation):
        options = {"transposed": transposed, "implementation": implementation, "config": config}
        return lambda x, ws, tile, row, column: coda.gemm(
            x,
            ws if ways == 2 else ws[0],
            epilogue,
            coda.tile(tile),
            coda.per_row(row),
            coda.per_column(column),
            **options,
        )

    def plain(x, ws, tile, row, column):
        accumulators = [x @ (w.T if transposed else w) for w in ws]
        return epilogue(*accumulators, tile, row[:, None], column[None])

    found, expected = run(build, implementation, *args), reference(plain, *args)
    assert_close(found[0], expected[0], TOLERANCE[dtype] / 2)
    assert_close(found[1:], expected[1:], 1e-5)


@on_kernels
@pytest.mark.parametrize("name", CONFIGS)
def test_each_schedule(implementation, name):
    # On the GPU, enough tiles to wrap the persistent loop on every multiprocessor.
    shape = (300, 264, 136) if implementation == "interpret" else (5000, 4104, 328)
    compare(implementation, *shape, transposed=name.endswith("m"), config=CONFIGS[name])


@on_kernels
def test_tiles_from_the_queue(implementation):
    shape = (250, 136, 72) if implementation == "interpret" else (9000, 4104, 328)
    config = GemmConfig(64, 64, 2)
    problem = Problem(*shape[:2], shape[2:], np.dtype(BF16))
    assert tiling_for(problem, config, implementation).is_dynamic
    compare(implementation, *shape, config=config)


@on_kernels
@pytest.mark.parametrize("transposed", [False, True])
def test_two_accumulators(implementation, transposed):
    config = dataclasses.replace(CONFIGS["pingpong"], cluster=(2, 1), pingpong=transposed)
    compare(implementation, 136, 200, 200, ways=2, transposed=transposed, config=config)


@on_kernels
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"), [(1, 200, 72, BF16), (77, 1, 96, BF16), (129, 72, 1, F16)]
)
def test_ragged_shapes(implementation, m, n, k, dtype):
    compare(implementation, m, n, k, dtype=dtype, transposed=m == 77)


@on_kernels
@pytest.mark.parametrize("name", CONFIGS)
def test_ragged_rows(implementation, name):
    m = 131 if implementation == "interpret" else 9003
    compare(implementation, m, 320, 128, transposed=name.endswith("m"), config=CONFIGS[name])


def test_an_odd_number_of_rows_is_not_copied():
    def gradient(x, w):
        def layer(x, w):
            h = coda.linear_swiglu(x, w, w, implementation="mosaic")
            return coda.linear_residual(h, w, x, implementation="mosaic").value

        return jax.vjp(layer, x, w)[1](x)

    text = lower_for_cuda(gradient, normal(2047, 256), weight(256, 256)).as_text()
    assert "mosaic_gpu" in text and "2048x256xbf16" not in text


@on_kernels
def test_ragged_operands_and_sums_for_each_strip(implementation):
    m, n, strips = 150, 72, np.arange(150) // 64
    problem = Problem(
        *(m, n, (64,), np.dtype(BF16)),
        columns_in=2,
        per_strip=(1,),
        tiles_out=(TileOut(np.dtype(F32)),),
        reductions=(Reduction("strip_sum", ROWS),),
    )

    def epilogue(fragment):
        y = fragment.accumulator(0) * fragment.column_vector(0) + fragment.column_vector(1)
        return [y], [y]

    def build(implementation):
        tiling = tiling_for(problem, GemmConfig(128, 64, 2), implementation)
        return functools.partial(kernel.launch, tiling=tiling, epilogue=epilogue, name="coda_strip")

    x, w, gain, shift = normal(m, 64), weight(64, n), normal(n, dtype=F32), normal(3, n, dtype=F32)
    found = run(build, implementation, kernel.Operands([x], [[w]], columns=[gain, shift]))
    y = reference(jnp.dot, x, w) * gain[None] + shift[strips]
    assert_close(found, ([y], [jax.ops.segment_sum(y, strips, 3)]), 1e-5)


def test_an_all_zero_output_fails_the_comparison():
    with pytest.raises(AssertionError):
        assert_close(jnp.zeros((4, 4)), normal(4, 4), 0.99)


def test_a_tile_too_large_gives_both_sizes():
    x, config = normal(256, 256), GemmConfig(128, 192, 6)
    with pytest.raises(ValueError, match=r"needs 279552 bytes of shared memory.* has 232448"):
        jax.eval_shape(lambda x: coda.gemm(x, x, implementation="mosaic", config=config), x)


@pytest.mark.parametrize(("name", "value"), [("tile_m", 100), ("cluster", (2, 2)), ("stages", 1)])
def test_a_bad_config_field_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        GemmConfig(**{name: value})


@pytest.mark.gpu
def test_more_than_two_billion_elements():
    keys = jax.random.split(jax.random.key(0))
    x, w = jax.random.normal(keys[0], (16_896, 64), BF16), jax.random.normal(keys[1], (64, 128_256))

    @jax.jit
    def last_rows(x, w):
        y, total = coda.gemm(x, w, lambda z: (z, z.sum(1)), implementation="mosaic")
        return y[-128:], total[-128:]

    (whole, whole_sums), (alone, sums) = last_rows(x, w), last_rows(x[-128:], w)
    np.testing.assert_array_equal(whole, alone)
    assert_close(whole_sums, sums, 1e-5)
    assert_close(alone, reference(jnp.dot, x[-128:], w.astype(BF16)), TOLERANCE[BF16] / 2)
