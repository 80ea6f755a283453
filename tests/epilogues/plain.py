"""What `coda.gemm` means, in plain JAX: one call of the epilogue for each column group."""

import functools
import math

import jax
import jax.numpy as jnp

import coda_jax as coda
from tests import harness


def _argument(operand, rows, span):
    match operand.constructor:
        case "row_index":
            return jnp.arange(rows)[:, None]
        case "column_index":
            return jnp.arange(span.start, span.stop)[None]
        case "scalar":
            return jnp.asarray(operand.array)
        case "per_column":
            return operand.array.reshape(1, -1)[:, span]
        case "tile":
            return operand.array.reshape(rows, -1)[:, span]
    return operand.array.reshape(rows, -1)


def plain_gemm(x, w, epilogue=None, *operands, group=None, add_to=None, transposed=False, **_):
    """Merges the leading dimensions. With a group, reductions must have `keepdims=True`."""
    rows = math.prod(x.shape[:-1])
    weights = [one.T if transposed else one for one in (w if isinstance(w, tuple) else (w,))]
    accumulators = [x.reshape(rows, -1) @ one for one in weights]
    columns = weights[0].shape[1]
    width = group or columns

    def call(start):
        span = slice(start, start + width)
        args = [z[:, span] for z in accumulators] + [_argument(o, rows, span) for o in operands]
        return epilogue(*args) if epilogue else args[0]

    results = call(0)
    if group:
        calls = [results, *map(call, range(width, columns, width))]
        results = jax.tree.map(lambda *ys: jnp.concatenate(ys, axis=1), *calls)
    leaves, tree = jax.tree.flatten(results)
    if add_to is not None:
        leaves[0] += add_to.reshape(rows, columns)
    return jax.tree.unflatten(tree, leaves)


def squeezed(tree):
    """Every array as a vector, so that results compare whichever dimensions of size 1 they keep."""
    return jax.tree.map(jnp.ravel, tree)


def check(program, implementation, *args, tolerance=None):
    """Compares the chain `program(coda.gemm, *args)` with `program(plain_gemm, *args)`."""

    def fused(implementation, *args):
        gemm = functools.partial(coda.gemm, implementation=implementation)
        return squeezed(coda.chain(program)(gemm, *args))

    def plain(*args):
        return squeezed(program(plain_gemm, *args))

    return harness.check(fused, plain, implementation, *args, tolerance=tolerance)
