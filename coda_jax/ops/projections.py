"""Ready, differentiable ops for a Transformer layer.

Each takes activations with any leading dimensions and weights of `[in, out]`, or `[out, in]` with
`transposed=True`. Call several inside one `coda.chain` to fuse their backward passes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from coda_jax import checks, epilogues, stream, weights
from coda_jax.chain import chain
from coda_jax.gemm import gemm
from coda_jax.norm import RMSNorm, checked_gain
from coda_jax.operands import Operand, per_column, repeated, tile
from coda_jax.runtime.implementation import Implementation, Precision
from coda_jax.runtime.sharding import whole
from coda_jax.stream import Stream
from coda_jax.weights import WeightLike


def _project(
    x: ArrayLike | Stream,
    named_weights: dict[str, WeightLike],
    activation: Callable[..., Any],
    operands: Sequence[Operand],
    *,
    bias: ArrayLike | None,
    transposed: bool,
    **options: Any,
) -> Any:
    """`gemm` with the epilogue `activation(z + bias, *operands)`. Errors use the weights' names."""
    value = checks.activation("x", stream.value_of(x))
    counts = [weights.columns(name, w, value, transposed) for name, w in named_weights.items()]
    epilogue = activation
    if bias is not None:
        operands = [per_column(checks.shaped("bias", bias, (counts[0],))), *operands]

        def epilogue(z: jax.Array, bias: jax.Array, *rest: jax.Array) -> Any:
            return activation(z + bias, *rest)

    ws = tuple(named_weights.values())
    w = ws[0] if len(ws) == 1 else (ws[0], ws[1])
    return gemm(x, w, epilogue, *operands, transposed=transposed, **options)


@chain
def linear(
    x: ArrayLike | Stream,
    w: WeightLike,
    *,
    norm: RMSNorm | None = None,
    bias: ArrayLike | None = None,
    transposed: bool = False,
    precision: Precision | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`norm(x) @ w + bias`."""
    options: Any = {
        "transposed": transposed,
        "precision": precision,
        "implementation": implementation,
        "name": "linear",
    }
    return _project(x, {"w": w}, lambda z: z, (), norm=norm, bias=bias, **options)


@chain
def linear_swiglu(
    x: ArrayLike | Stream,
    w_gate: WeightLike,
    w_up: WeightLike,
    *,
    norm: RMSNorm | None = None,
    recompute: bool = False,
    transposed: bool = False,
    precision: Precision | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`silu(norm(x) @ w_gate) * (norm(x) @ w_up)`.

    With `recompute`, a chain rebuilds the result in backward, and does not save it.

    >>> import jax.numpy as jnp, coda_jax as coda
    >>> one = jnp.ones((1, 1))
    >>> print(f"{coda.linear_swiglu(one, one, 2 * one, implementation='xla')[0, 0]:.6f}")
    1.462117
    """
    if np.shape(w_gate) != np.shape(w_up):
        shapes = f"{np.shape(w_gate)} and {np.shape(w_up)}"
        raise ValueError(f"w_gate and w_up must have one shape, got {shapes}")
    options: Any = {
        "transposed": transposed,
        "precision": precision,
        "implementation": implementation,
        "name": "swiglu",
    }
    pair = {"w_gate": w_gate, "w_up": w_up}
    return _project(
        x, pair, epilogues.swiglu, (), norm=norm, bias=None, recompute=recompute, **options
    )


def rope_table(
    positions: ArrayLike,
    inverse_frequencies: ArrayLike,
    *,
    scale: float = 1.0,
    dtype: Any = jnp.float32,
) -> jax.Array:
    """The `[..., head_size]` table for `linear_rope`: cosines, then sines, times `scale`.

    Phases are always float32. Under 16-bit compute, `dtype=jnp.float16` halves what the kernel
    loads, and still has 8 times the precision of bfloat16.
    """
    positions, frequencies = jnp.asarray(positions), jnp.asarray(inverse_frequencies)
    if positions.dtype in (jnp.bfloat16, jnp.float16):
        raise TypeError(f"positions must be integers or float32, got {positions.dtype}")
    if frequencies.ndim != 1 or frequencies.dtype.itemsize < 4:
        found = f"{frequencies.dtype}{list(frequencies.shape)}"
        raise ValueError(f"inverse_frequencies must be float32[head_size / 2], got {found}")
    frequencies = jnp.expand_dims(frequencies.astype(jnp.float32), tuple(range(positions.ndim)))
    phases = positions.astype(jnp.float32)[..., None] * frequencies
    return (scale * jnp.concatenate([jnp.cos(phases), jnp.sin(phases)], axis=-1)).astype(dtype)


@chain
def linear_rope(
    x: ArrayLike | Stream,
    w: WeightLike,
    table: ArrayLike,
    *,
    norm: RMSNorm | None = None,
    bias: ArrayLike | None = None,
    head_norm: RMSNorm | None = None,
    transposed: bool = False,
    precision: Precision | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`rope(head_norm(norm(x) @ w + bias))`, as `[..., heads * head_size]`.

    `table` comes from `rope_table` and gives the head size. Column `i` of a head is paired with
    column `i + head_size / 2`, as in Hugging Face's Llama. `head_norm` is QK-norm.
    """
    value, table = checks.activation("x", stream.value_of(x)), checks.activation("table", table)
    size, columns = (
        table.shape[-1],
        weights.columns("w", w, value, transposed),
    )
    if table.shape[:-1] != value.shape[:-1] or size % 2 or columns % size:
        raise ValueError(
            f"table must have shape {(*value.shape[:-1], 'head_size')}, with an even head size "
            f"that divides w's {columns} columns; got {table.shape}"
        )
    operands = [repeated(table)]
    if head_norm is not None:
        weight = whole(checked_gain("head_norm", head_norm, size)).astype(jnp.float32)
        operands.append(per_column(jnp.tile(weight, columns // size)))

    def rotate(z: jax.Array, table: jax.Array, *weight: jax.Array) -> jax.Array:
        z = z if head_norm is None else epilogues.head_norm(z, weight[0], head_norm.eps)
        return epilogues.rope(z, table)

    options: Any = {
        "transposed": transposed,
        "precision": precision,
        "implementation": implementation,
        "name": "rope",
    }
    return _project(x, {"w": w}, rotate, operands, norm=norm, bias=bias, group=size, **options)


@chain
def linear_residual(
    x: ArrayLike,
    w: WeightLike,
    residual: ArrayLike | Stream,
    *,
    bias: ArrayLike | None = None,
    transposed: bool = False,
    precision: Precision | None = None,
    implementation: Implementation | None = None,
) -> Stream:
    """`x @ w + bias + residual`, in the residual's dtype, with its mean square for a later norm."""
    x = checks.activation("x", x)
    columns = weights.columns("w", w, x, transposed)
    added = checks.shaped("residual", stream.value_of(residual), (*x.shape[:-1], columns))
    options: Any = {
        "transposed": transposed,
        "precision": precision,
        "implementation": implementation,
        "name": "residual",
    }
    options |= {"norm": None, "bias": bias, "out_dtype": added.dtype}
    return stream.with_statistic(
        *_project(x, {"w": w}, epilogues.residual, [tile(added)], **options)
    )


@chain
def linear_residual_norm_linear(
    x: ArrayLike,
    w_in: WeightLike,
    residual: ArrayLike | Stream,
    norm: RMSNorm,
    w_out: WeightLike,
    *,
    transposed: bool = False,
    precision: Precision | None = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, Stream]:
    """With `h = x @ w_in + residual`, returns `norm(h) @ w_out` and `h`, in two kernels."""
    options: Any = {
        "transposed": transposed,
        "precision": precision,
        "implementation": implementation,
    }
    weights.columns("w_in", w_in, checks.activation("x", x), transposed)
    h = linear_residual(x, w_in, residual, **options)
    weights.columns("w_out", w_out, h.value, transposed)
    return linear(h, w_out, norm=norm, **options), h
