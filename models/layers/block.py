"""One Transformer block, as a single chain of fused GEMMs around attention."""

import functools
from typing import Any, NamedTuple, overload

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

import coda_jax as coda
from coda_jax import Implementation, Precision
from coda_jax.models import checks, layers
from coda_jax.models.config import LlamaConfig
from coda_jax.models.layers import Norm, Params, Projection
from coda_jax.models.layers.context import Context


class _Settings(NamedTuple):
    head_dim: int
    eps: float
    implementation: Implementation | None
    precision: Precision | None
    recompute_swiglu: bool


def _block(settings: _Settings, params: Params, x: coda.Stream, context: Context) -> coda.Stream:
    attn, mlp = params["self_attn"], params["mlp"]
    options: dict[str, Any] = {"transposed": True, "implementation": settings.implementation}
    options["precision"] = settings.precision

    def norm(holder: Params | None) -> coda.RMSNorm | None:
        return None if holder is None else coda.RMSNorm(holder["weight"], settings.eps)

    def rotated(proj: Params, head_norm: Params | None) -> jax.Array:
        extras: dict[str, Any] = options | {"bias": proj.get("bias"), "head_norm": norm(head_norm)}
        return coda.linear_rope(x, proj["weight"], context.rope_table, norm=input_norm, **extras)

    input_norm, v_proj, o_proj = norm(params["input_layernorm"]), attn["v_proj"], attn["o_proj"]
    q = rotated(attn["q_proj"], attn.get("q_norm"))
    k = rotated(attn["k_proj"], attn.get("k_norm"))
    v = coda.linear(x, v_proj["weight"], norm=input_norm, bias=v_proj.get("bias"), **options)
    attended = context.attention(q, k, v, settings.head_dim)
    x = coda.linear_residual(attended, o_proj["weight"], x, bias=o_proj.get("bias"), **options)

    gate, up, down = (mlp[name]["weight"] for name in ("gate_proj", "up_proj", "down_proj"))
    mlp_norm, recompute = norm(params["post_attention_layernorm"]), settings.recompute_swiglu
    h = coda.linear_swiglu(x, gate, up, norm=mlp_norm, recompute=recompute, **options)
    return coda.linear_residual(h, down, x, **options)


# Under one `jit`, so that all the layers of a model share one trace and one lowering.
@functools.partial(jax.jit, static_argnames=("settings", "remat"))
def llama_block(
    settings: _Settings, params: Params, x: coda.Stream, context: Context, remat: bool
) -> coda.Stream:
    fused = coda.chain(functools.partial(_block, settings))
    return (jax.checkpoint(fused) if remat else fused)(params, x, context)


class LlamaBlock(nnx.Module):
    """A pre-norm block of causal self-attention and a SwiGLU MLP.

    Args:
        config: The architecture.
        dtype: The dtype of activations, and of the GEMMs' operands.
        param_dtype: The dtype in which parameters are stored.
        implementation: "mosaic", "interpret", "xla", or None for the kernels where they can run.
        precision: "fp8" runs all three GEMMs of each projection in FP8. Attention keeps `dtype`.
        recompute_swiglu: Whether the backward kernel rebuilds SwiGLU's output, which is then not
            saved. That is a third of what the MLP keeps, and costs no extra GEMM.
        rngs: The source of the initial weights.
    """

    def __init__(
        self,
        config: LlamaConfig,
        *,
        dtype: DTypeLike = jnp.bfloat16,
        param_dtype: DTypeLike = jnp.float32,
        implementation: Implementation | None = None,
        precision: Precision | None = None,
        recompute_swiglu: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        if not isinstance(config, LlamaConfig):
            raise TypeError(f"config must be a coda_jax.models.LlamaConfig, got {type(config)}")
        self.config = config
        self.dtype = checks.float_dtype("dtype", dtype)
        self.implementation = implementation
        self.precision = checks.precision(precision)
        self.recompute_swiglu = checks.boolean("recompute_swiglu", recompute_swiglu)
        param_dtype = checks.float_dtype("param_dtype", param_dtype)

        width, mlp_width = config.hidden_size, config.intermediate_size
        q_width = config.num_attention_heads * config.head_dim
        kv_width = config.num_key_value_heads * config.head_dim
        qkv_bias = config.attention_bias or config.model_type == "qwen2"
        projection = functools.partial(
            Projection, stddev=config.initializer_range, dtype=param_dtype, rngs=rngs
        )
        self.input_layernorm = Norm(width, param_dtype)
        self.self_attn = nnx.Dict(
            q_proj=projection(width, q_width, bias=qkv_bias),
            k_proj=projection(width, kv_width, bias=qkv_bias),
            v_proj=projection(width, kv_width, bias=qkv_bias),
            o_proj=projection(q_width, width, bias=config.attention_bias),
        )
        if config.model_type == "qwen3":
            self.self_attn["q_norm"] = Norm(config.head_dim, param_dtype)
            self.self_attn["k_norm"] = Norm(config.head_dim, param_dtype)
        self.post_attention_layernorm = Norm(width, param_dtype)
        self.mlp = nnx.Dict(
            gate_proj=projection(width, mlp_width),
            up_proj=projection(width, mlp_width),
            down_proj=projection(mlp_width, width),
        )
        self._names = frozenset(layers.names(layers.parameters(self)))

    @overload
    def __call__(
        self,
        x: coda.Stream,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        *,
        max_documents: int | None = None,
    ) -> coda.Stream: ...

    @overload
    def __call__(
        self,
        x: jax.Array,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        *,
        max_documents: int | None = None,
    ) -> jax.Array: ...

    def __call__(
        self,
        x: jax.Array | coda.Stream,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        *,
        max_documents: int | None = None,
    ) -> jax.Array | coda.Stream:
        """Applies the block to `x` of shape [batch, length, hidden_size].

        Returns an array for an array and a `Stream` for a `Stream`, in the block's dtype. A
        `Stream` carries the next norm's statistic, so a stack of blocks should pass one along.
        The other arguments are those of `Llama.__call__`.
        """
        value = x.value if isinstance(x, coda.Stream) else jnp.asarray(x)
        checks.float_dtype("the dtype of x", value.dtype)
        if value.ndim != 3 or value.shape[2] != self.config.hidden_size or not value.size:
            expected = f"[batch, length, {self.config.hidden_size}]"
            raise ValueError(f"x must have shape {expected} and not be empty, got {value.shape}")
        context = Context.prepare(
            self.config,
            self.dtype,
            self.implementation,
            value.shape[:2],
            positions,
            segment_ids,
            max_documents,
        )
        if isinstance(x, coda.Stream) and value.dtype == self.dtype:
            return self._apply(x, context)
        out = self._apply(coda.Stream(value.astype(self.dtype)), context)
        return out if isinstance(x, coda.Stream) else out.value

    def _apply(self, x: coda.Stream, context: Context, remat: bool = False) -> coda.Stream:
        params = layers.parameters(self)
        if changed := sorted(self._names.symmetric_difference(layers.names(params))):
            raise ValueError(
                f"the block's parameters {changed} were added or removed. It reads its weights "
                "and calls no submodule, so add an adapter's product to the weight itself"
            )
        sizes = self.config.head_dim, self.config.rms_norm_eps
        settings = _Settings(*sizes, self.implementation, self.precision, self.recompute_swiglu)
        return llama_block(settings, params, x, context, remat)
