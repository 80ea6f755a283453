"""Ready, differentiable ops for a Transformer layer.

Each takes activations with any leading dimensions and weights of `[in, out]`, or `[out, in]` with
`transposed=True`. Call several inside one `coda.chain` to fuse their backward passes.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from coda_jax import checks, epilogues, stream
from coda_jax.chain import chain
from coda_jax.gemm import gemm
from coda_jax.operands import Operand, per_column, per_row, repeated, tile
from coda_jax.runtime.implementation import Implementation
from coda_jax.runtime.sharding import whole
from coda_jax.stream import Stream


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RMSNorm:
    """`x * rsqrt(mean(x²) + eps) * weight`, for an op to apply as part of its GEMM."""

    weight: jax.Array
    eps: float = dataclasses.field(default=1e-6, metadata={"static": True})


def _value(x: ArrayLike | Stream) -> Any:
    return x.value if isinstance(x, Stream) else x


def _norm_weight(name: str, norm: Any, size: int) -> jax.Array:
    if not isinstance(norm, RMSNorm):
        raise TypeError(f"{name} must be a coda.RMSNorm or None, got {type(norm).__name__}")
    if not isinstance(norm.eps, int | float) or not norm.eps >= 0:
        raise ValueError(f"{name}.eps must be a Python number, at least 0; got {norm.eps!r}")
    return whole(checks.shaped(f"{name}.weight", norm.weight, (size,))).astype(jnp.float32)


def _project(
    x: ArrayLike | Stream,
    weights: dict[str, ArrayLike],
    activation: Callable[..., Any],
    operands: Sequence[Operand],
    *,
    norm: RMSNorm | None,
    bias: ArrayLike | None,
    transposed: bool,
    implementation: Implementation | None,
    **options: Any,
) -> Any:
    """`activation(norm(x) @ w + bias, *operands)`, with the norm deferred past the GEMM."""
    value = checks.activation("x", _value(x))
    ws = [checks.weight(name, w, value, transposed) for name, w in weights.items()]
    before: list[Operand] = []
    if norm is not None:
        # γ rides on the cast of the master weight, and ordinary autodiff gives its gradient.
        gamma = _norm_weight("norm", norm, value.shape[-1])
        ws = [w.astype(jnp.float32) * (gamma[None] if transposed else gamma[:, None]) for w in ws]
        source = x if isinstance(x, Stream) else Stream(value)
        before.append(per_row(stream.mean_square(source, fused=implementation != "autodiff")))
    if bias is not None:
        before.append(per_column(checks.shaped("bias", bias, (checks.columns(ws[0], transposed),))))

    def epilogue(*args: jax.Array) -> Any:
        zs, rest = list(args[: len(ws)]), list(args[len(ws) :])
        if norm is not None:
            r = epilogues.row_scale(rest.pop(0), norm.eps)
            zs = [z * r for z in zs]
        if bias is not None:
            zs = [zs[0] + rest.pop(0)]
        return activation(*zs, *rest)

    w = ws[0] if len(ws) == 1 else (ws[0], ws[1])
    options |= {"transposed": transposed, "implementation": implementation}
    return gemm(value, w, epilogue, *before, *operands, **options)


@chain
def linear(
    x: ArrayLike | Stream,
    w: ArrayLike,
    *,
    norm: RMSNorm | None = None,
    bias: ArrayLike | None = None,
    transposed: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`norm(x) @ w + bias`."""
    options: Any = {"transposed": transposed, "implementation": implementation, "name": "linear"}
    return _project(x, {"w": w}, lambda z: z, (), norm=norm, bias=bias, **options)


@chain
def linear_swiglu(
    x: ArrayLike | Stream,
    w_gate: ArrayLike,
    w_up: ArrayLike,
    *,
    norm: RMSNorm | None = None,
    recompute: bool = False,
    transposed: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`silu(norm(x) @ w_gate) * (norm(x) @ w_up)`.

    With `recompute`, a chain rebuilds the result in backward, and does not save it.

    >>> import jax.numpy as jnp, coda_jax as coda
    >>> one = jnp.ones((1, 1))
    >>> print(f"{coda.linear_swiglu(one, one, 2 * one, implementation='xla')[0, 0]:.6f}")
    1.462117
    """
    if jnp.shape(w_gate) != jnp.shape(w_up):
        shapes = f"{jnp.shape(w_gate)} and {jnp.shape(w_up)}"
        raise ValueError(f"w_gate and w_up must have one shape, got {shapes}")
    options: Any = {"transposed": transposed, "implementation": implementation, "name": "swiglu"}
    weights = {"w_gate": w_gate, "w_up": w_up}
    return _project(
        x, weights, epilogues.swiglu, (), norm=norm, bias=None, recompute=recompute, **options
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
    w: ArrayLike,
    table: ArrayLike,
    *,
    norm: RMSNorm | None = None,
    bias: ArrayLike | None = None,
    head_norm: RMSNorm | None = None,
    transposed: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`rope(head_norm(norm(x) @ w + bias))`, as `[..., heads * head_size]`.

    `table` comes from `rope_table` and gives the head size. Column `i` of a head is paired with
    column `i + head_size / 2`, as in Hugging Face's Llama. `head_norm` is QK-norm.
    """
    value, table = checks.activation("x", _value(x)), checks.activation("table", table)
    size, columns = (
        table.shape[-1],
        checks.columns(checks.weight("w", w, value, transposed), transposed),
    )
    if table.shape[:-1] != value.shape[:-1] or size % 2 or columns % size:
        raise ValueError(
            f"table must have shape {(*value.shape[:-1], 'head_size')}, with an even head size "
            f"that divides w's {columns} columns; got {table.shape}"
        )
    operands = [repeated(table)]
    if head_norm is not None:
        weight = _norm_weight("head_norm", head_norm, size)
        operands.append(per_column(jnp.tile(weight, columns // size)))

    def rotate(z: jax.Array, table: jax.Array, *weight: jax.Array) -> jax.Array:
        z = z if head_norm is None else epilogues.head_norm(z, weight[0], head_norm.eps)
        return epilogues.rope(z, table)

    options: Any = {"transposed": transposed, "implementation": implementation, "name": "rope"}
    return _project(x, {"w": w}, rotate, operands, norm=norm, bias=bias, group=size, **options)


@chain
def linear_residual(
    x: ArrayLike,
    w: ArrayLike,
    residual: ArrayLike | Stream,
    *,
    bias: ArrayLike | None = None,
    transposed: bool = False,
    implementation: Implementation | None = None,
) -> Stream:
    """`x @ w + bias + residual`, in the residual's dtype, with its mean square for a later norm."""
    x = checks.activation("x", x)
    columns = checks.columns(checks.weight("w", w, x, transposed), transposed)
    added = checks.shaped("residual", _value(residual), (*x.shape[:-1], columns))
    options: Any = {"transposed": transposed, "implementation": implementation, "name": "residual"}
    options |= {"norm": None, "bias": bias, "out_dtype": added.dtype}
    return stream.with_statistic(
        *_project(x, {"w": w}, epilogues.residual, [tile(added)], **options)
    )


@chain
def linear_residual_norm_linear(
    x: ArrayLike,
    w_in: ArrayLike,
    residual: ArrayLike | Stream,
    norm: RMSNorm,
    w_out: ArrayLike,
    *,
    transposed: bool = False,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, Stream]:
    """With `h = x @ w_in + residual`, returns `norm(h) @ w_out` and `h`, in two kernels."""
    options: Any = {"transposed": transposed, "implementation": implementation}
    h = linear_residual(
        x, checks.weight("w_in", w_in, checks.activation("x", x), transposed), residual, **options
    )
    return linear(h, checks.weight("w_out", w_out, h.value, transposed), norm=norm, **options), h
