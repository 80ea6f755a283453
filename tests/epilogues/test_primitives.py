"""Each class of primitive, forward and as the epilogue of a backward GEMM, on ragged shapes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import coda_jax as coda
from tests.epilogues.plain import check, plain_gemm
from tests.harness import (
    BF16,
    F16,
    F32,
    IMPLEMENTATIONS,
    TOLERANCE,
    compile_kernels,
    compiled,
    lower_for_cuda,
    normal,
    reference,
    run,
    weight,
    with_gradients,
)
from tests.numerics import assert_close

M, K = 77, 40
everywhere = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)


def all_ungrouped(gemm, x, w_gate, w_up, w_next, scale, row, column, tile):
    def epilogue(gate, up, scale, row, column, tile, i, j):
        y = jnp.where(j <= 2 * i, jnp.sin(gate * row + column), 1.0) * up + scale * tile
        sums = [jnp.square(y).sum(axis, keepdims=True) for axis in (0, 1, None)]
        return y, [total / y.size for total in sums], (gate + 9).min(0), coda.row_logsumexp(up)

    operands = coda.scalar(scale), coda.per_row(row), coda.per_column(column), coda.tile(tile)
    indices = coda.row_index(), coda.column_index()
    y, *reductions = gemm(x, (w_gate, w_up), epilogue, *operands, *indices)
    return gemm(y, w_next), reductions


def ungrouped_inputs(dtype):
    weights = weight(K, 72, dtype), weight(K, 72, dtype), weight(72, K, dtype)
    vectors = jnp.float32(0.7), normal(M, dtype=F32, scale=0.5), normal(72, dtype=dtype)
    return normal(M, K, dtype=dtype), *weights, *vectors, normal(M, 72, dtype=F32)


def all_grouped(gemm, x, w, w_next, row, column, table):
    def epilogue(z, row, column, table, j):
        z = z * jax.lax.rsqrt(jnp.square(z).mean(1, keepdims=True) + row * row)
        a, b = jnp.split(z * column, [8], axis=1)
        y = jnp.concatenate([b, -a], axis=1) * table + column.mean() + j / 128
        return y, [f(z, axis, keepdims=True) for f, axis in zip(REDUCE, (1, 0, None), strict=True)]

    operands = coda.per_row(row), coda.per_column(column), coda.repeated(table)
    y, reductions = gemm(x, w, epilogue, *operands, coda.column_index(), group=table.shape[1])
    return gemm(y, w_next), reductions


REDUCE = (jnp.max, jnp.mean, jnp.min)


def grouped_inputs(group):
    n = 3 * group
    vectors = normal(M, dtype=F32), normal(n, dtype=F32)
    return normal(M, K), weight(K, n), weight(n, K), *vectors, normal(M, group, dtype=F32)


@everywhere
def test_vectors_tiles_pairs_indices_and_reductions_in_float16(implementation):
    check(all_ungrouped, implementation, *ungrouped_inputs(F16))


@everywhere
def test_groups_and_the_gradient_of_a_table(implementation):
    check(all_grouped, implementation, *grouped_inputs(32))


def gradients_on_the_kernel(program):
    def gemm(*args, **options):
        return coda.gemm(*args, **options, implementation="mosaic")

    return with_gradients(lambda *args: coda.chain(program)(gemm, *args))


@pytest.mark.parametrize("group", [16, 48])
def test_other_groups_lower(group):
    lowered = lower_for_cuda(gradients_on_the_kernel(all_grouped), *grouped_inputs(group))
    assert "mosaic_gpu" in lowered.as_text()


@pytest.mark.parametrize(
    ("program", "inputs"),
    [(all_ungrouped, lambda: ungrouped_inputs(F16)), (all_grouped, lambda: grouped_inputs(32))],
    ids=["ungrouped", "grouped"],
)
def test_they_compile(program, inputs, smallest_tile, capfd):
    assert len(compile_kernels(capfd, gradients_on_the_kernel(program), *inputs())) >= 3


@everywhere
def test_operands_and_results_of_every_dtype(implementation):
    def epilogue(z, half, mask, counts, keep, shift):
        y = jnp.where(mask | keep, z + half, counts + shift)
        return y, y.astype(BF16), y, counts * shift + mask, y.argmax(1), y.max(1) > 2.5

    def program(gemm, x, w, half, mask, counts, keep, shift):
        tiles = map(coda.tile, (half, mask, counts))
        dtypes = (F32, None, F16, None, None, None)
        return gemm(
            x, w, epilogue, *tiles, coda.per_row(keep), coda.per_column(shift), out_dtype=dtypes
        )

    def build(implementation):
        return lambda *args: program(
            lambda *a, **options: coda.gemm(*a, **options, implementation=implementation), *args
        )

    counts, shift = normal(M, 72, scale=2).astype(jnp.int32), normal(72).astype(jnp.int8)
    args = normal(M, K), weight(K, 72), normal(M, 72, dtype=F16), normal(M, 72) > 0, counts
    args += (normal(M) > 0, shift)
    found = run(build, implementation, *args)
    expected = reference(lambda *args: program(plain_gemm, *args), *args)
    assert [y.dtype for y in found] == [F32, BF16, F16, jnp.int32, jnp.int32, bool]
    for a, b, limit in zip(found, expected, (TOLERANCE[F32], 2.5e-3, 3e-4, 0, 0, 0), strict=True):
        assert_close(a, b, limit)


@everywhere
def test_one_row_and_one_column(implementation):
    def program(gemm, x, w, bias):
        def epilogue(z, b):
            return jnp.tanh(z + b), z.mean(0), z.mean(1), b + z.shape[0]

        return gemm(x, w, epilogue, coda.per_column(bias))

    check(program, implementation, normal(1, K), weight(K, 1), normal(1, dtype=F32))


@pytest.mark.parametrize("rows", [1, 5])
def test_indexing_by_columns(rows):
    def program(gemm, x, w, row):
        def epilogue(z, row):
            swapped = jnp.concatenate([z[:, -8:], jnp.pad(z[..., 8:16], ((0, 0), (16, 0)))], axis=1)
            return swapped * jnp.sin(row[:, 0])[:, None]

        return gemm(x, w, epilogue, coda.per_row(row), group=32)

    check(program, "xla", normal(rows, K, dtype=F32), weight(K, 64, F32), normal(rows, dtype=F32))


@pytest.mark.parametrize("group", [None, 16])
def test_the_shapes_of_results(group):
    def epilogue(z):
        return {
            "tile": z,
            "rows": [z.sum(1), z.sum(1, keepdims=True)],
            "others": (z.sum(0), z.sum()),
        }

    found = jax.eval_shape(lambda: coda.gemm(normal(2, 3, K), weight(K, 64), epilogue, group=group))
    assert jax.tree.map(lambda y: y.shape, found) == {
        "tile": (2, 3, 64),
        "rows": [(2, 3, 4), (2, 3, 4)] if group else [(2, 3), (2, 3, 1)],
        "others": ((64,), (4,) if group else ()),
    }


def accumulate(implementation):
    return lambda x, w, total: coda.gemm(x, w, add_to=total, implementation=implementation)


@everywhere
def test_add_to_keeps_float32(implementation):
    args = normal(M, K), weight(K, 72), normal(M, 72, dtype=F32)
    found = run(accumulate, implementation, *args)
    assert_close(found, reference(lambda x, w, total: total + x @ w, *args), TOLERANCE[F32])


def test_add_to_aliases_its_buffer():
    args = normal(128, 64), weight(64, 256), normal(128, 256, dtype=F32)
    text = lower_for_cuda(accumulate("mosaic"), *args).as_text()
    (call,) = [line for line in text.splitlines() if "custom_call @mosaic_gpu" in line]
    (index,) = re.findall(r"operand_index = (\d+)", call)
    operands, results = call.rsplit(" : (", 1)[1].split(") -> ")
    assert operands.split(", ")[int(index)] == results == "tensor<128x256xf32>"


@compiled
def test_add_to_leaves_a_buffer_that_is_not_donated(implementation):
    x, w, total = normal(M, K), weight(K, 72), normal(M, 72, dtype=F32)
    before = np.array(total)
    first = jax.jit(accumulate(implementation))(x, w, total)
    np.testing.assert_array_equal(total, before)
    second = jax.jit(accumulate(implementation), donate_argnums=2)(x, w, jnp.array(before))
    np.testing.assert_array_equal(first, second)
